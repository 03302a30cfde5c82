"""Which earlier weight vectors are kept, and how they make the one that answers.

The reservoir is that of Wu, Lu, Raff and Holt (arXiv 2410.23601). They keep the largest keys
u^(1/weight), which round to 1. Log weight plus Gumbel noise ranks alike, and does not. Ageing
raises each newcomer's weight, which is the same as lowering all the others'.
"""

import itertools
import math

import numpy as np

from siftline_common.learning.linear.settings import LinearSettings
from siftline_common.learning.linear.snapshots import Snapshot, blend
from siftline_common.schema import Array

_SPANS = 8  # an exponential average is cut off where its terms are below float32's precision

# The row's number in the stream, the flat positions that it overwrote, and their old values.
Update = tuple[int, Array, Array]


class Average:
    def __init__(
        self, settings: LinearSettings, rng: np.random.Generator, last_update: int = -1
    ) -> None:
        self.rng = rng
        self.last_update = last_update
        self.snapshots: list[Snapshot] = []  # the oldest first
        self._settings = settings
        size = settings.size
        sizes = {"reservoir": size, "moving": size - 1, "exponential": _SPANS * size, "none": 0}
        self._capacity = sizes[settings.average]
        self._served: Array | None = None

    def take(self, updates: list[Update]) -> None:
        """Offer the vector that each update ended. The largest keys stay, in whatever order they
        come, so one that a later one of these would push out is never admitted."""
        if not updates:
            return
        times = np.array([self.last_update, *(update[0] for update in updates)])
        self.last_update = updates[-1][0]
        if not self._capacity:
            return
        keys, log_weights = self._keys(times[1:], times[1:] - times[:-1] - 1)
        ranked = np.sort(np.append([each.key for each in self.snapshots], keys))
        floor = ranked[-self._capacity - 1] if len(ranked) > self._capacity else -np.inf
        admitted = np.flatnonzero(keys > floor).tolist()
        for start, stop in itertools.pairwise([None, *admitted, None]):
            if start is not None:
                self.snapshots.append(Snapshot(keys.item(start), log_weights.item(start)))
            if self.snapshots and updates[start:stop]:
                _, positions, old = zip(*updates[start:stop][::-1], strict=True)
                self.snapshots[-1].note(np.concatenate(positions), np.concatenate(old))
        if admitted:
            self._served = None
            self._drop(floor)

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

    def _keys(self, times: Array, survived: Array) -> tuple[Array, Array]:
        """And log weights. A vector of no weight has the key −∞."""
        settings = self._settings
        if settings.average != "reservoir":
            return times.astype(float), np.zeros(len(times))
        with np.errstate(divide="ignore"):
            logs = np.log(survived) if settings.weighting == "linear" else survived
        logs = logs + settings.ageing * np.log1p(times)
        if settings.half_life:
            logs += math.log(2) * times / settings.half_life
        return logs + self.rng.gumbel(size=len(logs)), logs

    def _drop(self, floor: float) -> None:
        kept: list[Snapshot] = []
        for snapshot in self.snapshots:
            if snapshot.key > floor:
                kept.append(snapshot)
            elif kept:
                kept[-1].absorb(snapshot)
        self.snapshots = kept

    def _shares(self) -> Array:
        """Of each snapshot, and then of the present vector."""
        settings, count = self._settings, len(self.snapshots)
        if settings.average == "moving":
            return np.ones(count + 1)
        if settings.average == "exponential":  # with the mean age of a moving average's terms
            return np.asarray((1 - 2 / (settings.size + 1)) ** np.arange(count, -1, -1))
        logs = np.array([each.log_weight for each in self.snapshots], float)
        return np.append(np.exp((logs - logs.max()) * (settings.mean == "weighted")), 0)
