"""Dividing the fleet's budget among its sites."""

from collections.abc import Sequence

from siftline_common.budget import MIN_RATE_BYTES_PER_S

_DRIFTING_PARTS = 4


def parts(total: float, most: float, drifting: Sequence[bool]) -> list[float]:
    """Rates, each at most `most`. What a drifting site may not take goes back to the others.

    >>> parts(70, 100, [True, False, False, False]), parts(70, 25, [True, False, False, False])
    ([40.0, 10.0, 10.0, 10.0], [25, 15.0, 15.0, 15.0])
    """
    loud = sum(drifting)
    quiet = len(drifting) - loud
    least = min(most, 1.001 * MIN_RATE_BYTES_PER_S)  # or a site could not stay in touch
    if not drifting:
        return []
    high = _DRIFTING_PARTS * total / (_DRIFTING_PARTS * loud + quiet)
    high = max(least, min(most, high, (total - quiet * least) / max(loud, 1)))
    low = max(least, min(most, (total - loud * high) / max(quiet, 1)))
    return [high if each else low for each in drifting]
