"""Whether a release is worth its bytes now."""

import math

from siftline_common.schema import Array
from siftline_common.units import format_duration, format_size


def hoped_gain(served_right: Array, new_right: Array, weights: Array) -> float:
    """The accuracy that the new model gains on audit samples, plus one standard error.

    With little evidence this is large, so a release waits only when there is cause.

    >>> import numpy as np
    >>> right = np.ones(100, bool)
    >>> hoped_gain(right, right, np.ones(100)), hoped_gain(right[:0], right[:0], np.ones(0))
    (0.01, 1.0)
    """
    if not len(weights):
        return 1.0
    gains = weights * (new_right.astype(int) - served_right)
    # One disagreement is assumed, or a few samples that all agree would seem to prove no gain.
    error = math.sqrt((gains**2).sum() + weights.mean() ** 2)
    return float((gains.sum() + error) / weights.sum())


def reason_to_wait(
    *,
    gain: float,
    size_bytes: int,
    seen_each: float,
    age_s: float,
    min_gain_per_kb: float,
    downlink_bytes_per_s: float,
) -> str:
    """Empty if the release should go. A release is expected to serve as long as the last one has.

    `seen_each` is what an average site has answered in the `age_s` since the last release.
    """
    size = format_size(size_bytes)
    if size_bytes > downlink_bytes_per_s * age_s:
        earned_in = format_duration(size_bytes / downlink_bytes_per_s)
        return f"its {size} take the downlink budget {earned_in} to earn"
    saved = max(0.0, gain * seen_each)
    if saved < min_gain_per_kb * size_bytes / 1000:
        return f"its {size} would save each site about {saved:.2g} mistakes, at best"
    return ""
