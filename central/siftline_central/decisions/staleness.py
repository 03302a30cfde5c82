"""Estimates from a staleness matrix that is noisy and mostly unknown."""

import numpy as np

from siftline_common.schema import Array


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
    known = below & np.isfinite(staleness)
    drift = np.zeros(periods)
    for t in np.flatnonzero(known.any(axis=1)):
        newest = np.flatnonzero(known[t])[-1]
        drift[t:] = drift[newest] + staleness[t, newest]
    drift = np.maximum(0, _rising(drift))
    return np.where(known, staleness, np.where(below, drift[:, None] - drift, 0.0))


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
