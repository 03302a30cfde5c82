"""One machine's clocks, which a scenario may make jump."""

from collections.abc import Callable

from siftline_common.steady import SteadyClock
from siftline_sim.clock import Alarm, Clock
from siftline_sim.scenario import Jump

_ROUNDING_S = 1e-6  # or a process could wake an instant early, for ever


class Machine:
    """`wake` is called when the process on it has asked to be woken."""

    def __init__(self, clock: Clock, wake: Callable[[], None]) -> None:
        self._clock = clock
        self._alarm = Alarm(clock, wake)
        self._ahead_s = {"wall": 0.0, "monotonic": 0.0}
        self.boot()

    def boot(self) -> None:
        self.steady = SteadyClock(self._monotonic, self.wall)
        self._alarm.set(self._clock.now)

    def wall(self) -> float:
        return self._clock.now + self._ahead_s["wall"]

    def jump(self, jump: Jump) -> None:
        self._ahead_s[jump.clock] += jump.by_s

    def wake_at(self, steady_s: float) -> None:
        behind_s = self._clock.now - self.steady()
        self._alarm.set(steady_s + (behind_s and behind_s + _ROUNDING_S))

    def _monotonic(self) -> float:
        return self._clock.now + self._ahead_s["monotonic"]
