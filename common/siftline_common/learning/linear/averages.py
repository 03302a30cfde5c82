"""Which earlier weight vectors are kept, and how they make the one that answers.

The reservoir is that of Wu, Lu, Raff and Holt (arXiv 2410.23601). They keep the largest keys
u^(1/weight), which round to 1. Log weight plus Gumbel noise ranks alike, and does not. Ageing
raises each newcomer's weight, which is the same as lowering all the others'.
"""

import math

import numpy as np

from siftline_common.learning.linear.settings import LinearSettings
from siftline_common.learning.linear.snapshots import Snapshot, blend
from siftline_common.schema import Array

_SPANS = 8  # an exponential average is cut off where its terms are below float32's precision


class Average:
    def __init__(
        self, settings: LinearSettings, rng: np.random.Generator, snapshots: list[Snapshot]
    ) -> None:
        """`snapshots` are those kept so far, the oldest first."""
        self.rng = rng
        self.snapshots = snapshots
        self._settings = settings
        size = settings.size
        sizes = {"reservoir": size, "moving": size - 1, "exponential": _SPANS * size, "none": 0}
        self._capacity = sizes[settings.average]
        self._ageing = math.log(2) / settings.half_life if settings.half_life else 0.0
        self._floor = -math.inf
        self._served: Array | None = None

    def offer(self, survived: int, rows_seen: int) -> None:
        """The present vector, which lasted `survived` rows, is about to change."""
        settings, snapshots = self._settings, self.snapshots
        if settings.average != "reservoir":
            self._served = None
            snapshots.append(Snapshot(0, 0))
            del snapshots[: max(0, len(snapshots) - self._capacity)]
            return
        if not survived and settings.weighting == "linear":
            return
        log_weight = math.log(survived) if settings.weighting == "linear" else survived
        log_weight += self._ageing * rows_seen
        if (key := log_weight + self.rng.gumbel()) > self._floor:
            self._admit(Snapshot(key, log_weight))

    def note(self, positions: Array, old: Array) -> None:
        """These weights of the present vector are being overwritten."""
        if self.snapshots:
            self.snapshots[-1].note(positions, old)

    def served(self, present: Array) -> Array:
        if not self.snapshots:
            return present
        if self._served is None:
            self._served = blend(self.snapshots, self._shares(), present)
            if self._settings.voting:
                votes = np.ones(len(self.snapshots) + 1)
                votes[-1] = self._settings.average != "reservoir"
                zeros = blend(self.snapshots, votes, present, lambda values: values == 0)
                self._served[zeros > 0.5 + 0.25 / votes.sum()] = 0
        return self._served

    def _admit(self, snapshot: Snapshot) -> None:
        snapshots = self.snapshots
        snapshots.append(snapshot)
        self._served = None
        if len(snapshots) > self._capacity:
            keys = [each.key for each in snapshots]
            self._floor = min(keys)
            place = keys.index(self._floor)
            dropped = snapshots.pop(place)
            if place:
                snapshots[place - 1].absorb(dropped)

    def _shares(self) -> Array:
        """Of each snapshot, and then of the present vector."""
        settings, count = self._settings, len(self.snapshots)
        if settings.average == "moving":
            return np.ones(count + 1)
        if settings.average == "exponential":  # with the mean age of a moving average's terms
            return np.asarray((1 - 2 / (settings.size + 1)) ** np.arange(count, -1, -1))
        logs = np.array([each.log_weight for each in self.snapshots], float)
        return np.append(np.exp((logs - logs.max()) * (settings.mean == "weighted")), 0)
