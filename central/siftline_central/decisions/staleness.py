"""Estimates from a staleness matrix that is noisy and mostly unknown."""

import numpy as np

from siftline_common.schema import Array


def measured(staleness: Array) -> Array:
    """True at the known entries below the diagonal."""
    known: Array = np.tri(len(staleness), k=-1, dtype=bool) & np.isfinite(staleness)
    return known


def noise(staleness: Array, retrain_cost: float) -> float:
    """The standard deviation of one entry's error.

    Negative entries show it, as a fresh model is seldom really worse. So do the steps down a
    column. An offset inflates the first estimate and drift the second, so the smaller counts.
    """
    known = measured(staleness)
    entries = staleness[known]
    steps = np.diff(np.where(known, staleness, 0), axis=0)[known[1:] & known[:-1]]
    estimate = _root_mean_square(entries[entries < 0])
    if len(steps):
        estimate = min(estimate, _root_mean_square(steps) / 2**0.5)
    # The first few entries may hide any noise, so they are not taken at their word.
    return max(estimate, retrain_cost / max(1, len(entries)))


def completed(staleness: Array) -> Array:
    """A copy with every unknown entry estimated, and zeros on and above the diagonal.

    Drift is taken to add up: a model's staleness is the drift between its period and the present
    one. Each period's drift is the rise in the staleness of the newest model measured in it.

    >>> nan = np.nan
    >>> completed(np.array([[0, nan, nan], [2, nan, nan], [5, nan, nan]]))[2]
    array([5., 3., 0.])
    """
    periods = len(staleness)
    below = np.tri(periods, k=-1, dtype=bool)
    known = measured(staleness)
    drift = np.zeros(periods)
    for t in np.flatnonzero(known.any(axis=1)):
        newest = np.flatnonzero(known[t])[-1]
        drift[t:] = drift[newest] + staleness[t, newest]
    drift = np.maximum(0, _rising(drift))
    return np.where(known, staleness, np.where(below, drift[:, None] - drift, 0.0))


def _root_mean_square(values: Array) -> float:
    return float(np.sqrt(np.mean(values**2))) if len(values) else 0.0


def _rising(values: Array) -> Array:
    """The nearest sequence that never falls, by pooling adjacent violators."""
    sums: list[float] = []
    counts: list[int] = []
    for total in values.tolist():
        count = 1
        while sums and sums[-1] * count > total * counts[-1]:
            total, count = total + sums.pop(), count + counts.pop()
        sums.append(total)
        counts.append(count)
    return np.repeat(np.divide(sums, counts), counts)
