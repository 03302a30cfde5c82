"""What a fresh training of a choice would give, as far as the trials so far can tell.

Glossary:

    N, M     trials; points to predict at. A point is a row, as in `space`.
    merit    −log(error + floor): equal steps in it are equal parts of the remaining error
    pace     the logarithm of the seconds that learning takes
    belief   a normal distribution over a merit or a pace, for each of M points
    trend    a process's prior mean: what is expected of any data set before the first trial
    doubt    how far to distrust one observation, as a spread on top of the noise
"""

from collections.abc import Sequence

import numpy as np

from siftline_central.tuning.process import Belief, Process
from siftline_central.tuning.records import Trial
from siftline_central.tuning.space import (
    DEPTH,
    FAMILY,
    KEEP,
    POOLING,
    SIZE,
    STEPS,
    WARM,
    WIDTH,
    Space,
)
from siftline_central.tuning.trials import Ground
from siftline_common.learning.model_settings import FAMILIES
from siftline_common.learning.shapes import RECURRENT
from siftline_common.schema import Array

# For each feature: how far it must change to matter, to merit and to pace.
_LENGTHS = {
    "steps": (2.6, 6.0),
    "size": (24.0, 48.0),
    "depth": (1.3, 3.0),
    "width": (3.2, 3.0),
    "keep": (1.6, 3.0),
    "conv": (1.3, 1.5),
    "dense": (1.3, 1.5),
    "rnn": (2.0, 3.0),
    "lstm": (3.9, 3.0),
    "pooled": (2.6, 2.2),
    "max": (5.2, 4.5),
    "warm": (0.9, 30.0),
    "earlier": (3.9, 6.0),
}
_MERIT_LENGTHS, _PACE_LENGTHS = np.array(list(_LENGTHS.values())).T
_EARLIER_DOUBT = 0.1
_PROJECTED_DOUBT = 0.08
_POOR_DOUBT = 0.07  # of a trial's shortfall in merit; poor trainings vary more
_BEST = 0.9  # a quantile
_LEAST_S = 1e-3
_FEWEST_GLIMPSES = 3


class Surrogate:
    def __init__(self, space: Space, ground: Ground) -> None:
        self._space, self._overhead_s = space, ground.overhead_s
        self._floor = max(0.005, 1 / len(ground.check))
        self._chance = float(self.merit(np.array(1 / len(ground.schema.classes))))
        self._merits = Process(_MERIT_LENGTHS, spread=0.5, noise=0.06, slopes=0.4)
        self._paces = Process(_PACE_LENGTHS, spread=0.5, noise=0.04, slopes=0.7)
        self._height = 1.0
        self._gains = np.empty(0)

    def merit(self, accuracy: Array) -> Array:
        return np.asarray(-np.log(np.maximum(1 - accuracy, 0) + self._floor))

    def accuracy(self, merit: Array) -> Array:
        return np.asarray(np.clip(1 + self._floor - np.exp(-merit), 0, 1))

    def seconds(self, pace: Array) -> Array:
        return np.asarray(self._overhead_s + np.exp(pace))

    def fit(
        self,
        trials: Sequence[Trial],
        earlier: Sequence[Trial],
        pending: Sequence[Array] = (),
        *,
        refit: bool = False,
    ) -> None:
        """At least one trial is done. `pending` points count as if they had gone as expected."""
        both = [*trials, *earlier]
        points = np.array([self._space.measured(trial) for trial in both])
        old = np.arange(len(both)) >= len(trials)
        accuracy, glimpse, seconds, overhead_s = (
            np.array([getattr(trial, name) for trial in both], float)
            for name in ("accuracy", "glimpse", "seconds", "overhead_s")
        )
        features, doubts = self._features(points, old), _EARLIER_DOUBT * old
        projected = np.isnan(accuracy)

        rows = np.isfinite(seconds)
        paces = np.log(np.maximum(seconds - overhead_s, _LEAST_S)) - _pace_trend(points)
        pace_doubts = doubts + _PROJECTED_DOUBT * projected
        self._paces.fit(features[rows], paces[rows], pace_doubts[rows], refit=refit)

        merits = self.merit(accuracy)
        gains = merits - self.merit(glimpse)
        self._gains = gains[np.isfinite(gains)]
        if len(self._gains) >= _FEWEST_GLIMPSES:
            merits[projected] = self.merit(glimpse[projected]) + np.median(self._gains)
            doubts = doubts + self._gains.std() * projected
        rows = np.isfinite(merits)
        points, features, merits, doubts = points[rows], features[rows], merits[rows], doubts[rows]
        shape = self._shape(points)
        # By the best networks: poor ones would hide what more steps can still give a good one.
        self._height = max(0.2, float(np.quantile((merits - self._chance) / shape, _BEST)))
        doubts = doubts + _POOR_DOUBT * (merits.max() - merits)
        values = merits - self._height * shape
        self._merits.fit(features, values, doubts, refit=refit)
        if len(pending):
            awaited = self._features(np.array(pending))
            self._merits.fit(
                np.r_[features, awaited],
                np.r_[values, self._merits.predict(awaited).mean],
                np.r_[doubts, np.zeros(len(awaited))],
            )

    def predict(self, points: Array) -> tuple[Belief, Belief]:
        """Merit and pace."""
        features = self._features(points)
        merit, pace = self._merits.predict(features), self._paces.predict(features)
        return (
            Belief(merit.mean + self._height * self._shape(points), merit.spread),
            Belief(pace.mean + _pace_trend(points), pace.spread),
        )

    def losses(self, trials: Sequence[Trial], points: Array) -> Array:
        """Nothing is decided by the loss, so its process is fitted only when it is asked for."""
        tried = np.array([self._space.measured(trial) for trial in trials])
        logs = np.log(np.array([trial.loss for trial in trials], float) + 1e-6)
        process = Process(_MERIT_LENGTHS, spread=0.4, noise=0.05, slopes=0.4)
        process.fit(self._features(tried), logs, np.zeros(len(trials)), refit=True)
        return np.asarray(np.exp(process.predict(self._features(points)).mean))

    def least_glimpse(self, accuracy: float) -> float | None:
        """Below it, a trial ends under `accuracy` even if it gains more than most have."""
        if len(self._gains) < _FEWEST_GLIMPSES:
            return None
        gain = self._gains.mean() + 2 * self._gains.std(ddof=1)
        return float(self.accuracy(self.merit(np.array(accuracy)) - gain))

    def _features(self, points: Array, earlier: Array | float = 0) -> Array:
        """M×F, in the order of `_LENGTHS`."""
        family = points[:, FAMILY].astype(int)
        columns = [
            np.log(points[:, STEPS] / 100),
            np.log(points[:, SIZE] / 2000),
            np.log((points[:, DEPTH] + 1) / (self._space.usual_depths[family] + 1)),
            np.log(points[:, WIDTH] / 16),
            np.log(points[:, KEEP]),
            *(family == FAMILIES.index(name) for name in ("conv", "dense", "rnn", "lstm")),
            points[:, POOLING] > 0,
            points[:, POOLING] == 1,
            points[:, WARM],
            np.broadcast_to(earlier, len(points)),
        ]
        return np.stack(columns, axis=1).astype(float)

    def _shape(self, points: Array) -> Array:
        """The trend of merit above chance, as a part of what a long training reaches."""
        steps = points[:, STEPS] + 1000 * points[:, WARM]
        recurrent = np.isin(points[:, FAMILY], [FAMILIES.index(name) for name in RECURRENT])
        return np.asarray((1 - 0.2 * recurrent) / (1 + (25 / steps) ** 0.7))


def _pace_trend(points: Array) -> Array:
    layers = 0.6 * np.log(points[:, DEPTH] + 1) + 0.4 * np.log(points[:, WIDTH])
    return np.asarray(np.log(points[:, STEPS] + 8) + layers + 0.3 * np.log(points[:, KEEP]))
