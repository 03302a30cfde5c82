"""The token bucket: over any interval, its owner spends at most rate × length + capacity."""

RESERVE_BYTES = 500  # samples leave this much of the uplink's bucket for control traffic
MIN_BURST_BYTES = 2000
MIN_RATE_BYTES_PER_S = 2000 / 86_400
_ROUNDING_BYTES = 1e-3
_SHORTEST_WAIT_S = 1e-3  # at a vast rate, the exact moment could round to now


class TokenBucket:
    """Time must be monotonic. The owner stores `tokens`, so time spent switched off earns nothing.

    >>> bucket = TokenBucket(rate_bytes_per_s=10, capacity=2000, tokens=100, now=0)
    >>> bucket.wait_s(100), bucket.wait_s(150)
    (0, 5.0)
    """

    def __init__(self, rate_bytes_per_s: float, capacity: float, tokens: float, now: float) -> None:
        self.rate_bytes_per_s = rate_bytes_per_s
        self.capacity = capacity
        self.tokens = min(tokens, capacity)
        self._now = now

    def advance(self, now: float) -> None:
        earned = (now - self._now) * self.rate_bytes_per_s
        self.tokens = min(self.tokens + earned, self.capacity)
        self._now = now

    def wait_s(self, size_bytes: float) -> float:
        if self.tokens + _ROUNDING_BYTES >= size_bytes:
            return 0
        return max((size_bytes - self.tokens) / self.rate_bytes_per_s, _SHORTEST_WAIT_S)

    def spend(self, size_bytes: float) -> None:
        self.tokens -= size_bytes
