"""Features: cheap numbers from a sample, such as an image's brightness or a channel's average."""

import functools
import math

import numpy as np

from siftline_common.samples.sparse import Entries
from siftline_common.schema import Array, Clips, Images, Layout, Sequences, Sparse, Table
from siftline_common.summaries.points import product

_MOST_FEATURES = 180  # each adds about two bytes to a compressed manifest
_GRID = 10  # points along each side of an image
_STEPS = 32  # of a sequence
_HUGE = 1e30
_OF_GREY = (
    "brightness",
    "contrast",
    "sharpness",
    "the share of upright edges",
    "the slant of edges",
    "brightness on the right",
    "brightness at the bottom",
    "brightness in the middle",
)
_OF_COLOUR = ("red against blue", "green against the other colours")
_OF_SPARSE = ("the number of features in a row", "the size of values", "the average index")
_SPARSE_MIXES = 8


def features_of(layout: Layout, inputs: Array) -> tuple[Array, Array | None]:
    """Features × N, and the number of missing values in each sample where there can be any."""
    if isinstance(layout, Sparse):
        return _of_sparse(Entries.of(inputs)), None
    flat = inputs.reshape(len(inputs), math.prod(layout.shape))
    if isinstance(layout, Images):
        return _of_images(layout, flat), None
    if isinstance(layout, Clips):
        return _of_clips(layout, flat), None
    if isinstance(layout, Sequences):
        return _of_sequences(layout, flat)
    cells = flat.T[_spaced(flat.shape[1], _MOST_FEATURES)].astype(float)
    return np.minimum(np.maximum(cells, -_HUGE), _HUGE), np.isnan(flat).sum(axis=1)


def feature_names(layout: Layout) -> tuple[list[str], list[str]]:
    """What each feature is, in words; and the same in short, for a list of several."""
    if isinstance(layout, Table):
        columns = [layout.columns[i] for i in _spaced(len(layout.columns), _MOST_FEATURES)]
        names = [
            f"the column {c.name}" if c.categories is None else f"the mix of categories in {c.name}"
            for c in columns
        ]
        return names, [column.name for column in columns]
    if isinstance(layout, Images):
        names = [*_OF_GREY, *(_OF_COLOUR if _is_colour(layout) else ())]
    elif isinstance(layout, Clips):
        names = [*feature_names(layout.frame)[0], "movement"]
    elif isinstance(layout, Sparse):
        names = [*_OF_SPARSE, *["a mix of features"] * _SPARSE_MIXES]
    else:
        channels = _spaced(math.prod(layout.shape[1:]), _MOST_FEATURES // 2) + 1
        names = [
            f"the {feature} of channel {channel}"
            for feature in ("average", "movement")
            for channel in channels
        ]
    return names, names


def _of_sparse(entries: Entries) -> Array:
    """A mix counts half of all features up and the others down, so it shows which ones occur."""
    counts = np.maximum(entries.counts, 1)
    hashes = entries.indexes * 0x9E3779B1 >> 24
    rows = [
        entries.counts,
        entries.sums(np.abs(entries.values)) / counts,
        entries.sums(entries.indexes) / counts,
        *(
            entries.sums((hashes >> bit & 1) - 0.5) / np.sqrt(counts)
            for bit in range(_SPARSE_MIXES)
        ),
    ]
    return np.array(rows, float)


def _of_images(layout: Images, flat: Array) -> Array:
    positions, weights = _probes(layout)
    # Whole numbers, small enough to add exactly: a sample counts the same in any batch.
    pixels = flat.take(positions, axis=1).astype(np.float32)  # N × channels × 3 × points
    grey = pixels[:, 0] if pixels.shape[1] == 1 else np.rint(pixels.sum(axis=1) / 3)
    here = grey[:, 0]
    grey[:, 1:] -= grey[:, :1]  # now the steps to the right and downwards
    products = np.vecdot(grey, grey).T.astype(float)
    sums = product(here, weights).T.astype(float)
    points = here.shape[1]
    spread = products[0] - sums[0] ** 2 / points + 1
    steps = products[1] + products[2] + 1
    rows = [
        sums[0] / points,
        np.sqrt(spread / points),
        steps / spread,
        products[1] / steps,
        np.vecdot(grey[:, 1], grey[:, 2]) / steps,
        *(sums[1:] / (sums[0] + 1)),
    ]
    if _is_colour(layout):
        red, green, blue = pixels[:, :, 0].sum(axis=2).T.astype(float) / points
        rows += [red - blue, 2 * green - red - blue]
    return np.array(rows)


@functools.lru_cache(maxsize=8)
def _probes(layout: Images) -> tuple[Array, Array]:
    """Where a grid of pixels and two neighbours of each lie, and the weights of four sums."""
    height, width, depth = (*layout.shape, 1)[:3]
    row, column = np.divmod(np.arange(_GRID**2), _GRID)
    # The grid is sheared, so that stripes and a codec's blocks cannot fall between its points.
    y = ((row + (column * 3 % _GRID + 0.5) / _GRID) / _GRID * (height - 1)).astype(int)
    x = ((column + (row * 7 % _GRID + 0.5) / _GRID) / _GRID * (width - 1)).astype(int)
    right, below = np.minimum(x + 1, width - 1), np.minimum(y + 1, height - 1)
    pixels = np.array([y * width + x, y * width + right, below * width + x])
    channels = np.arange(3 if _is_colour(layout) else 1)[:, None, None]
    across, down = 2 * column - _GRID + 1, 2 * row - _GRID + 1
    weights = [np.ones(_GRID**2), across, down, -(across**2 + down**2)]
    return pixels * depth + channels, np.array(weights, np.float32).T.copy()


def _is_colour(layout: Images) -> bool:
    return len(layout.shape) == 3 and layout.shape[2] >= 3


def _of_clips(layout: Clips, flat: Array) -> Array:
    """Those of the middle frame, and the change from frame to frame at the same points."""
    frame, length = layout.frame, layout.shape[0]
    frames = flat.reshape(len(flat), length, math.prod(frame.shape))
    points = frames.take(_probes(frame)[0][:, 0].ravel(), axis=2).astype(np.int16)
    movement = np.abs(np.diff(points, axis=1)).sum(axis=(1, 2)) / (length * points.shape[2])
    return np.concatenate([_of_images(frame, frames[:, length // 2]), movement[None]])


def _of_sequences(layout: Sequences, flat: Array) -> tuple[Array, Array]:
    length, channels = layout.shape[0], math.prod(layout.shape[1:])
    steps = flat.reshape(len(flat), length, channels).take(_spaced(length, _STEPS), axis=1)
    steps = steps.T[_spaced(channels, _MOST_FEATURES // 2)].astype(float)  # channels × steps × N
    known = np.isfinite(steps)
    steps[~known] = 0
    count = known.sum(axis=1)
    divisor = np.where(count, count, np.nan)
    average = steps.sum(axis=1) / divisor
    moves = np.abs(steps[:, 1:] - steps[:, :-1]) * (known[:, 1:] & known[:, :-1])
    missing = (steps.shape[1] - count).sum(axis=0)
    return np.concatenate([average, moves.sum(axis=1) / divisor]), missing


@functools.lru_cache(maxsize=16)
def _spaced(count: int, most: int) -> Array:
    """Up to `most` positions, spread evenly among `count`."""
    kept = min(count, most)
    return np.arange(kept) * count // kept
