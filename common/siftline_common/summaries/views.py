"""Views: a few numbers for each sample, whose histograms show when a site's inputs move.

Where a sample has few `features`, each is a view. Where it has many, they are standardised and
summed in groups. Nothing here depends on a model, so counts from before and after a release can be
compared.
"""

import functools
import itertools
import math

import msgspec
import numpy as np

from siftline_common.schema import Array, Layout, Sequences, Table
from siftline_common.summaries.features import feature_names, features_of

BINS = 4
MAX_VIEWS = 12

_QUANTILES = (0.15, 0.5, 0.85)  # thin outer bins also show a change of spread
_MIXES = MAX_VIEWS - 3
_LIMIT = 4.0  # in standard units, so that one wild cell cannot carry a mix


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
    features, missing = features_of(layout, inputs)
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
    values = _values(views, *features_of(layout, inputs))
    above = np.zeros((BINS + 1, len(views)), np.int64)
    above[0] = len(inputs)
    above[1:-1] = (values > _edge_array(views)).sum(axis=2)
    return (above[:-1] - above[1:]).T


def view_names(views: Views, layout: Layout) -> list[str]:
    """What each view shows, in words that fit before "rose", "fell" or "changed"."""
    names, short = feature_names(layout)
    if not isinstance(layout, Table | Sequences):
        return names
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
