"""Time for the cores' timers and budgets, which a clock that jumps must not move."""

from collections.abc import Callable

_TOLERANCE_S = 1.0  # the two clocks are not read at one instant, and NTP slews them


class SteadyClock:
    """The monotonic clock without its jumps, which a virtual machine that is moved can cause.

    Where the calendar says that less time has passed, the calendar is believed. So a jump of either
    clock earns nothing, and costs at most the time since the last reading. One thread may read it.

    >>> monotonic, wall = iter([0, 10, 5000, 5010, 20, 30]), iter([0, 10, 20, -900, -890, 7000])
    >>> clock = SteadyClock(monotonic.__next__, wall.__next__)
    >>> [clock() for _ in range(5)]
    [10.0, 20.0, 20.0, 20.0, 30.0]
    """

    def __init__(self, monotonic: Callable[[], float], wall: Callable[[], float]) -> None:
        self._monotonic = monotonic
        self._wall = wall
        self._last = monotonic(), wall()
        self._jumped_s = 0.0

    def __call__(self) -> float:
        before, self._last = self._last, (self._monotonic(), self._wall())
        passed_s, calendar_s = self._last[0] - before[0], self._last[1] - before[1]
        if not 0 <= passed_s <= calendar_s + _TOLERANCE_S:
            self._jumped_s += passed_s - max(0, min(passed_s, calendar_s))
        return self._last[0] - self._jumped_s
