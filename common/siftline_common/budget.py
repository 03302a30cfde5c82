"""The hard byte budget.

The promise: over any interval, a site sends at most rate × length + burst. Two kinds of packet
leave at moments that the MQTT client chooses, so the bucket sets their bytes aside beforehand:

- pings, at most one each keepalive, come off the rate;
- one handshake, ping and disconnect, which may leave later than they were paid for, come off the
  burst.
"""

from siftline_common.protocol.framing import KEEPALIVE_S, PING_BYTES

RESERVE_BYTES = 500  # samples leave this much in the bucket for control traffic
MIN_BURST_BYTES = 2000
MIN_RATE_BYTES_PER_S = 2000 / 86_400
_ROUNDING_BYTES = 1e-3


class TokenBucket:
    """Time must be monotonic. The owner stores `tokens`, so time spent switched off earns nothing.

    >>> bucket = TokenBucket(rate_bytes_per_s=10, burst_bytes=2000, tokens=100, now=0)
    >>> bucket.affords(150), round(bucket.affordable_at(150))
    (False, 5)
    """

    def __init__(
        self,
        rate_bytes_per_s: float,
        burst_bytes: float,
        tokens: float,
        now: float,
        handshake_bytes: int = 0,
    ) -> None:
        self.rate_bytes_per_s = rate_bytes_per_s - PING_BYTES / KEEPALIVE_S
        self.capacity = burst_bytes - handshake_bytes - PING_BYTES
        self.tokens = min(tokens, self.capacity)
        self._now = now

    def advance(self, now: float) -> None:
        earned = (now - self._now) * self.rate_bytes_per_s
        self.tokens = min(self.tokens + earned, self.capacity)
        self._now = now

    def affords(self, size_bytes: float) -> bool:
        return self.tokens + _ROUNDING_BYTES >= size_bytes

    def affordable_at(self, size_bytes: float) -> float:
        return self._now + max(0.0, size_bytes - self.tokens) / self.rate_bytes_per_s

    def spend(self, size_bytes: int) -> None:
        self.tokens -= size_bytes
