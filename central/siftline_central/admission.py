"""Holding a site to its budget at the centre, in case its own agent does not.

An honest agent never meets these limits: it keeps the same budget, and `leeway_s` covers what a
broker may hold back and deliver at once. What is over a limit is not answered, so a site keeps it.
"""

from collections import deque

from siftline_common.budget import TokenBucket
from siftline_common.protocol.messages import MAX_PARCEL_BYTES, Fetch, Piece, Uplink
from siftline_common.site_settings import SiteSettings

_CLOCK_TOLERANCE = 1.01
_REQUESTS_PER_S, _SPARE_REQUESTS = 1.0, 60
_MOST_INFLATION = 1000  # coarse photos are about a hundredth of their pixels
_REMEMBERED_PIECES = 16  # more than a site has in flight
_SPARE_DOWNLOADS, _DOWNLOAD_EVERY_S = 4, 3600  # for lost chunks, and for a wiped disk


class Admission:
    def __init__(self, leeway_s: float) -> None:
        self._leeway_s = leeway_s
        self._buckets: dict[str, TokenBucket] = {}
        self._stored: deque[int] = deque(maxlen=_REMEMBERED_PIECES)

    def admits(
        self, message: Uplink, size_bytes: int, settings: SiteSettings, model_bytes: int, now: float
    ) -> bool:
        """A repeated piece can store nothing, so whoever replays one uses up no budget."""
        if isinstance(message, Fetch):
            rate = max(settings.downlink_bytes_per_s, model_bytes / _DOWNLOAD_EVERY_S)
            burst = settings.downlink_burst_bytes + _SPARE_DOWNLOADS * model_bytes
            return self._take("downloads", size_bytes, rate, burst, now)
        if not isinstance(message, Piece) or (mark := hash(message)) in self._stored:
            return self._take("requests", 1, _REQUESTS_PER_S, _SPARE_REQUESTS, now)
        rate, burst = settings.rate_bytes_per_s, settings.burst_bytes
        room = _MOST_INFLATION * rate, _MOST_INFLATION * burst + 2 * MAX_PARCEL_BYTES
        if self._take("store", 0, *room, now) and self._take(
            "pieces", size_bytes, rate, burst, now
        ):
            self._stored.append(mark)
            return True
        return False

    def note_stored(self, size_bytes: int) -> None:
        """What an admitted Piece added to the store, once decoded."""
        self._buckets["store"].spend(size_bytes)

    def note_download(self, size_bytes: int) -> None:
        """What an admitted Fetch was answered with."""
        self._buckets["downloads"].spend(size_bytes)

    def _take(self, name: str, amount: float, rate: float, burst: float, now: float) -> bool:
        capacity = burst + rate * self._leeway_s
        bucket = self._buckets.setdefault(name, TokenBucket(rate, capacity, capacity, now))
        bucket.rate_bytes_per_s, bucket.capacity = rate * _CLOCK_TOLERANCE, capacity
        bucket.advance(now)
        if bucket.wait_s(amount):
            return False
        bucket.spend(amount)
        return True
