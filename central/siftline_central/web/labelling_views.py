"""Samples in the forms in which a page shows them. Each has a bound, whatever the sample's size."""

import base64
import io
import math

import numpy as np
from PIL import Image

from siftline_central.labelling.teachers import cell_of
from siftline_common.schema import Array, Clips, Layout, Table

_STRIP_FRAMES, _ANIMATED_FRAMES, _ANIMATED_SIDE = 6, 64, 256
_FRAME_MS = 120
_THUMBNAIL_SIDE, _THUMBNAIL_FRAME_SIDE, _EXACT_PIXELS = 256, 128, 64 * 64


def columns_of(layout: Layout, most: int) -> list[str]:
    return [column.name for column in layout.columns[:most]] if isinstance(layout, Table) else []


def cells(layout: Table, row: Array, most: int, names: dict[int, str]) -> list[float | str | None]:
    return [
        cell_of(*pair, names) for pair in zip(layout.columns, row[:most].tolist(), strict=False)
    ]


def series(sample: Array, channels: int, points: int) -> list[list[float | None]]:
    """A long channel keeps the lowest and highest value of each stretch, so no spike is lost."""
    values = sample.reshape(len(sample), -1)[:, :channels].T.astype(float)
    values[~np.isfinite(values)] = np.nan
    if len(sample) > points:
        starts = np.linspace(0, len(sample), points // 2, endpoint=False).astype(int)
        extremes = [extreme.reduceat(values, starts, axis=1) for extreme in (np.fmin, np.fmax)]
        values = np.stack(extremes, axis=2).reshape(len(values), -1)
    return [[None if math.isnan(x) else float(f"{x:.5g}") for x in row] for row in values.tolist()]


def entries(row: Array, most: int) -> list[tuple[int, float]]:
    """Those of a sparse row that are largest."""
    largest = np.argsort(-np.abs(row[:-1, 1]), kind="stable")[:most]
    return [(int(index), float(f"{value:.5g}")) for index, value in row[largest].tolist()]


def still(layout: Layout, sample: Array, side: int) -> bytes:
    """A PNG file."""
    _spread_out(layout, sample, side).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def thumbnail(layout: Layout, sample: Array) -> str:
    """A `data:` URL. A request for each sample of a page would take longer than all the rest."""
    side = _THUMBNAIL_FRAME_SIDE if isinstance(layout, Clips) else _THUMBNAIL_SIDE
    picture = _spread_out(layout, sample, side)
    kind = "png" if picture.width * picture.height <= _EXACT_PIXELS else "jpeg"
    picture.save(file := io.BytesIO(), kind, compress_level=1, quality=90)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def _spread_out(layout: Layout, sample: Array, side: int) -> Image.Image:
    """A clip gives some of its frames, from the first to the last, side by side."""
    frames = _frames(sample, _STRIP_FRAMES, side) if isinstance(layout, Clips) else []
    picture = frames[0] if frames else _picture(sample, side)
    if frames:
        width = picture.width + 1
        picture = Image.new(picture.mode, (width * len(frames) - 1, picture.height), "white")
        for place, frame in enumerate(frames):
            picture.paste(frame, (place * width, 0))
    return picture


def animation(clip: Array) -> bytes:
    """An animated PNG file."""
    first, *rest = _frames(clip, _ANIMATED_FRAMES, _ANIMATED_SIDE)
    file = io.BytesIO()
    first.save(file, "PNG", compress_level=1, save_all=True, append_images=rest, duration=_FRAME_MS)
    return file.getvalue()


def _frames(clip: Array, most: int, side: int) -> list[Image.Image]:
    chosen = np.linspace(0, len(clip) - 1, min(most, len(clip))).round().astype(int)
    return [_picture(clip[place], side) for place in chosen]


def _picture(pixels: Array, side: int) -> Image.Image:
    pixels = pixels.reshape(*pixels.shape[:2], -1)
    picture = Image.fromarray(pixels[..., 0] if pixels.shape[2] < 3 else pixels[..., :3])
    picture.thumbnail((side, side))
    return picture
