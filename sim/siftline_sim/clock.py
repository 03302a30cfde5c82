"""The virtual clock."""

import heapq
import itertools
import math
from collections.abc import Callable


class Clock:
    """Calls things in order of time, and of asking where times are equal."""

    def __init__(self) -> None:
        self.now = 0.0
        self._order = itertools.count()
        self._due: list[tuple[float, int, Callable[[], None]]] = []

    def at(self, moment: float, call: Callable[[], None]) -> None:
        if moment < math.inf:
            heapq.heappush(self._due, (max(moment, self.now), next(self._order), call))

    def run(self, until: float, done: Callable[[], bool] = lambda: False) -> bool:
        """Go on to the time `until`, or stop sooner and return True once `done()`."""
        while not done():
            if not self._due or self._due[0][0] > until:
                self.now = max(self.now, until)
                return False
            self.now, _, call = heapq.heappop(self._due)
            call()
        return True


class Alarm:
    """One pending call, which may be moved. A call that comes early must be harmless."""

    def __init__(self, clock: Clock, call: Callable[[], None]) -> None:
        self._clock = clock
        self._call = call
        self._moment = math.inf

    def set(self, moment: float) -> None:
        if moment < self._moment:
            self._moment = moment
            self._clock.at(moment, lambda: self._ring(moment))

    def _ring(self, moment: float) -> None:
        if moment == self._moment:
            self._moment = math.inf
            self._call()
