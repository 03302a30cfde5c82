"""Views: a few numbers for each sample, whose histograms show when a site's inputs move.

A sample gives *features*: the brightness of an image, the average of a channel, a column. Where
there are few, each is a view. Where there are many, they are standardised and summed in groups.
Nothing here depends on a model, so counts from before and after a release can be compared.
"""

import functools
import itertools
import math

import msgspec
import numpy as np

from siftline_common.samples.sparse import Entries
from siftline_common.schema import Array, Clips, Images, Layout, Sequences, Sparse, Table
from siftline_common.summaries.points import product

BINS = 4
MAX_VIEWS = 12
MAX_FEATURES = 180  # each adds about two bytes to a compressed manifest

_QUANTILES = (0.15, 0.5, 0.85)  # thin outer bins also show a change of spread
_GRID = 10  # points along each side of an image
_STEPS = 32  # of a sequence
_MIXES = MAX_VIEWS - 3
_LIMIT = 4.0  # in standard units, so that one wild cell cannot carry a mix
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


class Views(msgspec.Struct, frozen=True, omit_defaults=True):
    """`edges` has the BINS − 1 edges of each view. A value on an edge counts in the lower bin.

    Where features are mixed, each is standardised as x / 2 ** exponent − centre, and `signs` has a
    "+" or "-" for each. Whole numbers keep the manifest small.
    """

    edges: tuple[tuple[float, ...], ...]
    exponents: tuple[int, ...] = ()
    centres: tuple[int, ...] = ()
    signs: str = ""

    def __len__(self) -> int:
        return len(self.edges)


def fit_views(layout: Layout, inputs: Array) -> Views:
    """Views whose bins each hold a fair share of these prepared samples."""
    features, missing = _features(layout, inputs)
    views = Views(()) if len(features) < MAX_VIEWS else _fit_mixes(features)
    edges = [_edges(row) for row in _values(views, features, missing)]
    return msgspec.structs.replace(views, edges=tuple(edges))


def count_inputs(views: Views, layout: Layout, inputs: Array) -> Array:
    """len(views) × BINS counts. Each view counts every sample, and an empty cell in its first bin.

    >>> from siftline_common.schema import Column
    >>> layout = Table((Column("x"),))
    >>> views = fit_views(layout, np.arange(100, dtype=np.float32)[:, None])
    >>> count_inputs(views, layout, np.array([[1], [60], [70], [1e9]], np.float32)).tolist()
    [[1, 0, 2, 1], [0, 4, 0, 0]]
    """
    values = _values(views, *_features(layout, inputs))
    above = np.zeros((BINS + 1, len(views)), np.int64)
    above[0] = len(inputs)
    above[1:-1] = (values > _edge_array(views)).sum(axis=2)
    return (above[:-1] - above[1:]).T


def view_names(views: Views, layout: Layout) -> list[str]:
    """What each view shows, in words that fit before "rose", "fell" or "changed"."""
    if isinstance(layout, Images):
        return [*_OF_GREY, *(_OF_COLOUR if _is_colour(layout) else ())]
    if isinstance(layout, Clips):
        return [*view_names(views, layout.frame), "movement"]
    if isinstance(layout, Sparse):
        return [*_OF_SPARSE, *["a mix of features"] * _SPARSE_MIXES]
    if isinstance(layout, Table):
        columns = [layout.columns[i] for i in _spaced(len(layout.columns), MAX_FEATURES)]
        short = [column.name for column in columns]
        names = [
            f"the column {c.name}" if c.categories is None else f"the mix of categories in {c.name}"
            for c in columns
        ]
    else:
        channels = _spaced(math.prod(layout.shape[1:]), MAX_FEATURES // 2) + 1
        names = short = [
            f"the {feature} of channel {channel}"
            for feature in ("average", "movement")
            for channel in channels
        ]
    if views.signs:
        names = [
            names[start] if stop == start + 1 else _mix_name(short[start:stop])
            for start, stop in itertools.pairwise(_groups(len(names)))
        ]
        names += ["the overall level", "the distance from usual values"]
    return [*names, "missing values"]


def has_direction(name: str) -> bool:
    """Whether it means anything to say that the view of this name rose or fell."""
    return not name.startswith(("a mix of ", "the mix of "))


def _mix_name(names: list[str]) -> str:
    if len(names) == 2:
        return f"a mix of {names[0]} and {names[1]}"
    return f"a mix of {names[0]}, {names[1]} and others"


def _features(layout: Layout, inputs: Array) -> tuple[Array, Array | None]:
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
    cells = flat.T[_spaced(flat.shape[1], MAX_FEATURES)].astype(float)
    return np.minimum(np.maximum(cells, -_HUGE), _HUGE), np.isnan(flat).sum(axis=1)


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
    steps = steps.T[_spaced(channels, MAX_FEATURES // 2)].astype(float)  # channels × steps × N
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


def _values(views: Views, features: Array, missing: Array | None) -> Array:
    """Views × N."""
    if missing is None:
        return features
    if not views.signs:
        return np.concatenate([features, missing[None]])
    scales, centres, signs, starts = _mixing(views)
    standard = _standardise(features, scales, centres)
    mixes = np.add.reduceat(standard * signs, starts)
    return np.concatenate([mixes, [standard.sum(axis=0), np.abs(standard).sum(axis=0), missing]])


def _standardise(features: Array, scales: Array, centres: Array) -> Array:
    standard: Array = np.minimum(np.maximum(features / scales - centres, -_LIMIT), _LIMIT)
    standard[np.isnan(standard)] = 0
    return standard


def _groups(features: int) -> list[int]:
    return [i * features // _MIXES for i in range(_MIXES + 1)]


@functools.lru_cache(maxsize=8)
def _mixing(views: Views) -> tuple[Array, Array, Array, Array]:
    return (
        2.0 ** np.array(views.exponents)[:, None],
        np.array(views.centres, float)[:, None],
        np.array([[1.0 if sign == "+" else -1.0] for sign in views.signs]),
        np.array(_groups(len(views.signs))[:-1]),
    )


@functools.lru_cache(maxsize=8)
def _edge_array(views: Views) -> Array:
    return np.array(views.edges).T[:, :, None]


def _fit_mixes(features: Array) -> Views:
    exponents, centres, signs = [], [], ""
    starts = _groups(len(features))
    mix = np.zeros(features.shape[1])
    for position, row in enumerate(features):
        known = row[~np.isnan(row)]
        low, middle, high = np.quantile(known, _QUANTILES) if len(known) else np.zeros(3)
        spread = (high - low) / 2 or np.ptp(np.append(known, middle)) / 2 or abs(middle) or 1
        exponents.append(round(math.log2(spread)))
        centres.append(round(middle / 2.0 ** exponents[-1]))
        # Signs cancel what neighbours share. In a quiet mix, a change of one feature stands out.
        standard = _standardise(row, np.exp2(exponents[-1]), np.array(centres[-1], float))
        standard -= standard.sum() / max(len(standard), 1)
        mix *= position not in starts
        signs += "+" if (mix * standard).sum() <= 0 else "-"
        mix += standard if signs[-1] == "+" else -standard
    return Views((), tuple(exponents), tuple(centres), signs)


def _edges(values: Array) -> tuple[float, ...]:
    """Edges lie between observed values, so that a common value never sits on one."""
    known = values[~np.isnan(values)]
    distinct, counts = np.unique(known if len(known) else [0.0], return_counts=True)
    between = (distinct[:-1] + distinct[1:]) / 2
    below = np.cumsum(counts)[:-1] / counts.sum()
    edges = []
    for quantile in _QUANTILES[: len(between)]:
        nearest = np.abs(below - quantile).argmin()
        below[nearest] = np.inf
        edges.append(_shortest(between[nearest], (distinct[nearest + 1] - distinct[nearest]) / 2))
    # With few distinct values, the spare edges catch what lies beyond all of them.
    margin = np.ptp(distinct) / 2 or abs(distinct[0]) / 100 or 0.5
    beyond = [distinct[-1] + margin, distinct[-1] + 8 * margin]
    beyond.insert(1, distinct[0] - margin)
    edges += [_shortest(edge, margin) for edge in beyond]
    return tuple(sorted(edges[: BINS - 1]))


def _shortest(value: float, room: float) -> float:
    """`value` with few digits, and moved by at most half of `room`."""
    return round(float(value), -math.floor(math.log10(max(room, 1e-300))))
