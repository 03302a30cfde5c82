"""Sent samples as a person can look at them, each with the reason that it was sent."""

import base64
import io
import math
from dataclasses import dataclass

import numpy as np
from PIL import Image

from siftline_common.samples.clips import evenly
from siftline_common.samples.open_categories import category_name
from siftline_common.schema import Array, Clips, Column, Images, Layout, Sparse, Table
from siftline_sim.results import Exhibit

_THUMBNAIL_PX = 128
_MOST_FRAMES = 5
_MOST_COLUMNS = 8
_MOST_CHANNELS = 6
_MOST_STEPS = 200
# The top two classes are a close call when their probabilities differ by less than this.
_TORN_MARGIN = 0.5


@dataclass(frozen=True)
class Picture:
    uri: str
    pixelated: bool


@dataclass(frozen=True)
class Film:
    """Some frames of a clip, each with its number, counted from 1."""

    frames: list[tuple[int, Picture]]
    length: int


@dataclass(frozen=True)
class Row:
    cells: list[tuple[str, str]]
    columns_left_out: int


@dataclass(frozen=True)
class Plot:
    """An SVG path for each channel, in a box of 100 by 100."""

    paths: list[str]
    channels_left_out: int


@dataclass(frozen=True)
class Reason:
    heading: str
    detail: str


@dataclass(frozen=True)
class Card:
    """Exactly one of `picture`, `film`, `row` and `plot` is set."""

    exhibit: Exhibit
    reason: Reason
    picture: Picture | None = None
    film: Film | None = None
    row: Row | None = None
    plot: Plot | None = None


def card(exhibit: Exhibit, layout: Layout, selector: str) -> Card:
    why = reason(exhibit, selector)
    if isinstance(layout, Images):
        return Card(exhibit, why, picture=_picture(exhibit.sample))
    if isinstance(layout, Clips):
        return Card(exhibit, why, film=_film(exhibit.sample))
    if isinstance(layout, Table):
        return Card(exhibit, why, row=_row(exhibit.sample, layout))
    if isinstance(layout, Sparse):
        return Card(exhibit, why, row=_sparse_row(exhibit.sample[:-1]))
    return Card(exhibit, why, plot=_plot(exhibit.sample))


def reason(exhibit: Exhibit, selector: str) -> Reason:
    """Why a sample was sent. Chance comes first: such a sample would have gone whatever it was."""
    label, truth = exhibit.label, exhibit.true_label
    mislabelled = label is not None and truth is not None and label != truth
    torn = exhibit.confidence - exhibit.runner_up_confidence < _TORN_MARGIN
    first = f"“{exhibit.predicted}” ({_chance(exhibit.confidence)})"
    second = f"“{exhibit.runner_up}” ({_chance(exhibit.runner_up_confidence)})"

    detail = f"Torn between {first} and {second}." if torn else f"Answered {first}."
    if label is None:
        detail += " Sent without a label."
    elif mislabelled:
        detail += f" Labelled “{label}”, but really “{truth}”."
    else:
        detail += f" Labelled “{label}”."

    if exhibit.audit_rate:
        one_in = 1 / exhibit.audit_rate
        heading = "Audit draw, 1 in " + (f"{one_in:,.0f}" if one_in >= 10 else f"{one_in:.2g}")
    elif selector == "all":
        heading = "Everything was sent"
    elif selector == "random":
        heading = "Drawn at random"
    elif label is None:
        heading = "Unlabelled"
    elif mislabelled:
        heading = "The label was wrong"
    elif label != exhibit.predicted:
        heading = "A mistake"
    elif torn:
        heading = "A close call"
    else:
        heading = "Right, but scored high"
    return Reason(heading, detail)


def _chance(probability: float) -> str:
    """Rounding must not turn a doubt into a certainty."""
    return "over 99%" if probability >= 0.995 else f"{probability:.0%}"


def _picture(pixels: Array) -> Picture:
    if pixels.ndim == 3:
        pixels = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0]
    image = Image.fromarray(np.ascontiguousarray(pixels))
    image.thumbnail((_THUMBNAIL_PX, _THUMBNAIL_PX))
    png = io.BytesIO()
    image.save(png, "PNG")
    return Picture(
        "data:image/png;base64," + base64.b64encode(png.getvalue()).decode(),
        pixelated=max(image.size) <= _THUMBNAIL_PX // 2,
    )


def _film(clip: Array) -> Film:
    shown = evenly(len(clip), min(len(clip), _MOST_FRAMES)).tolist()
    return Film([(place + 1, _picture(clip[place])) for place in shown], len(clip))


def _row(values: Array, table: Table) -> Row:
    shown = table.columns[:_MOST_COLUMNS]
    cells = [(column.name, _cell(column, values[index])) for index, column in enumerate(shown)]
    return Row(cells, len(table.columns) - len(shown))


def _sparse_row(pairs: Array) -> Row:
    """Its largest values."""
    shown = pairs[np.argsort(-np.abs(pairs[:, 1]), kind="stable")[:_MOST_COLUMNS]]
    cells = [(f"feature {index:.0f}", f"{value:.7g}") for index, value in shown]
    return Row(cells, len(pairs) - len(shown))


def _cell(column: Column, value: float) -> str:
    if column.categories is not None:
        return category_name(column, value, {})
    return "" if math.isnan(value) else f"{value:.7g}"  # seven digits are all that float32 holds


def _plot(steps: Array) -> Plot:
    channels = steps.reshape(len(steps), -1).T.astype(np.float64)
    shown = channels[:_MOST_CHANNELS]
    return Plot([_path(channel) for channel in shown], len(channels) - len(shown))


def _path(values: Array) -> str:
    """One channel on its own scale, since channels differ in units. Missing values leave gaps."""
    present = np.isfinite(values)
    if not present.any():
        return ""
    low, high = values[present].min(), values[present].max()
    x = np.linspace(0, 100, len(values))
    y = 100 * (high - values) / (high - low) if high > low else np.full(len(values), 50.0)
    path, drawing = [], False
    for step in _telling_steps(values):
        if present[step]:
            point = f"{x[step]:.1f} {y[step]:.1f}"
            # A stroke of no length makes a value between two gaps show as a dot.
            path.append(f"L{point}" if drawing else f"M{point}h0")
        drawing = present[step]
    return "".join(path)


def _telling_steps(values: Array) -> list[int]:
    """The lowest and highest step of each stretch, so that thinning loses no spike."""
    kept: set[int] = set()
    for stretch in np.array_split(np.arange(len(values)), min(len(values), _MOST_STEPS // 2)):
        present = stretch[np.isfinite(values[stretch])]
        if len(present):
            kept.update(present[[values[present].argmin(), values[present].argmax()]].tolist())
        else:
            kept.add(int(stretch[0]))
    return sorted(kept)
