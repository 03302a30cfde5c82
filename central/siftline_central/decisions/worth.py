"""Whether a release is worth its bytes now."""

from siftline_common.units import format_duration, format_size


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
