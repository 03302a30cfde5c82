"""Codecs for batches of images. They see pixels only, so no camera metadata can leave a site."""

import io
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from siftline_common.entropy import ONE, Coder, Decoder, Encoder
from siftline_common.errors import ProtocolError
from siftline_common.schema import Array, Images, Layout

_LONGEST_SIDE = 4096  # of one image; WebP allows a sheet 16,383
_LEVELS_VALUES = 400_000  # the coder runs in Python, at about a million values a second
_SHADES = 4  # neighbours are told apart this finely


def _channels(layout: Layout) -> int:
    return math.prod(layout.shape[2:])


@dataclass(frozen=True)
class Sheet:
    """The batch as one contact sheet, which pays for one header and shares its statistics.

    Without a `quality` it is lossless WebP, and with one AVIF.
    """

    quality: int | None = None

    def most(self, layout: Layout) -> int:
        if not isinstance(layout, Images) or _channels(layout) not in (1, 3):
            return 0
        return (_LONGEST_SIDE // max(layout.shape[:2])) ** 2

    def encode(self, inputs: Array, layout: Layout) -> bytes:
        options: dict[str, Any] = {"lossless": True, "method": 1, "quality": 25}
        if self.quality is not None:
            options = {"quality": self.quality, "max_threads": 1}
        file = io.BytesIO()
        to_sheet(inputs, layout).save(file, self._format, **options)
        return file.getvalue()

    def decode(self, data: bytes, layout: Layout, count: int) -> Array:
        try:
            return from_sheet(Image.open(io.BytesIO(data), formats=[self._format]), layout, count)
        except Exception as error:  # Pillow's decoders raise many kinds
            raise ProtocolError(f"a sheet of images is damaged: {error}") from error

    @property
    def _format(self) -> str:
        return "WEBP" if self.quality is None else "AVIF"


def to_sheet(inputs: Array, layout: Layout) -> Image.Image:
    rows, columns = _grid(len(inputs))
    height, width = layout.shape[:2]
    tiles = np.zeros((rows * columns, height, width, _channels(layout)), np.uint8)
    tiles[: len(inputs)] = inputs.reshape(-1, *tiles.shape[1:])
    pixels = tiles.reshape(rows, columns, height, width, -1).swapaxes(1, 2)
    pixels = pixels.reshape(rows * height, columns * width, -1)
    return Image.fromarray(pixels[..., 0] if _channels(layout) == 1 else pixels)


def from_sheet(sheet: Image.Image, layout: Layout, count: int) -> Array:
    """A ValueError, before any pixel is decoded, if it is not the size of `count` images."""
    rows, columns = _grid(count)
    height, width = layout.shape[:2]
    if sheet.size != (columns * width, rows * height):
        raise ValueError(f"it measures {sheet.size}")
    pixels = np.asarray(sheet.convert("L" if _channels(layout) == 1 else "RGB"))
    tiles = pixels.reshape(rows, height, columns, width, -1).swapaxes(1, 2)
    return tiles.reshape(rows * columns, *layout.shape)[:count]


def _grid(count: int) -> tuple[int, int]:
    columns = math.isqrt(count - 1) + 1
    return -(-count // columns), columns


@dataclass(frozen=True)
class Levels:
    """Each pixel rounded to one of a few levels, and coded given four neighbours above and left.

    It suits writing, drawings and masks, which transform codecs blur at great cost.
    """

    levels: int

    def most(self, layout: Layout) -> int:
        return _LEVELS_VALUES // math.prod(layout.shape) if isinstance(layout, Images) else 0

    def encode(self, inputs: Array, layout: Layout) -> bytes:
        planes = inputs.reshape(len(inputs), *layout.shape[:2], -1).transpose(1, 2, 0, 3)
        rounded = (planes.astype(np.int64) * (self.levels - 1) + 127) // 255
        encoder = Encoder()
        self._code(encoder, rounded.reshape(*layout.shape[:2], -1))
        return encoder.finish()

    def decode(self, data: bytes, layout: Layout, count: int) -> Array:
        decoder = Decoder(data)
        rounded = self._code(
            decoder, np.zeros((*layout.shape[:2], count * _channels(layout)), np.int64)
        )
        decoder.finish()
        planes = (rounded * 255 // (self.levels - 1)).reshape(*layout.shape[:2], count, -1)
        return np.asarray(planes.transpose(2, 0, 1, 3).reshape(count, *layout.shape), np.uint8)

    def _code(self, coder: Coder, planes: Array) -> Array:
        """H×W×planes. A wave is a slanted line, whose neighbours are all in earlier waves."""
        height, width = planes.shape[:2]
        shades = min(self.levels, _SHADES)
        shade_of = (2 * np.arange(self.levels) * (shades - 1) + self.levels - 1) // (
            2 * self.levels - 2
        )
        known = np.zeros((height + 1, width + 2, planes.shape[2]), np.int64)  # shades, in a border
        counts = np.full((shades**4, self.levels), ONE // 4)
        for wave in range(width + 2 * height - 2):
            y = np.arange(max(0, (wave - width + 2) // 2), min(height - 1, wave // 2) + 1)
            x = wave - 2 * y
            contexts = known[y + 1, x]
            for shift in range(3):
                contexts = contexts * shades + known[y, x + shift]
            symbols = coder.symbols(counts, contexts.ravel(), planes[y, x].ravel())
            planes[y, x] = symbols.reshape(contexts.shape)
            known[y + 1, x + 1] = shade_of[planes[y, x]]
        return planes
