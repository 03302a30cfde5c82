"""PAC and FSOL, on classes given by position.

    loss = max(0, 1 − margin), and a row with a loss up to 1e-4 is passive
    PAC:   τ = loss / (‖x‖² + 1/(2C));  w += τyx;  b += τy
    FSOL:  θ += ηyx;  w = sign(θ)·max(0, |θ| − ηλ);  b += ηy

Two classes share one column of weights, with y = ±1. More have a column each, as in Crammer et al.
(2006): the margin is the lead of the true class over its best rival, the one moves with y = 1 and
the other with y = −1, and so ‖x‖² counts twice.
"""

from collections.abc import Iterable
from itertools import count, repeat
from typing import Any

import numpy as np

from siftline_common.errors import InputError
from siftline_common.learning.linear.averages import Average, Update
from siftline_common.learning.linear.rows import Rows
from siftline_common.learning.linear.settings import LinearSettings, Rule
from siftline_common.schema import Array

MAX_WEIGHTS = 2**25
_PASSIVE_LOSS = 1e-4
_STRETCH = 128  # rows that are taken one by one
_CALM, _SKIMMED = 32, 1024  # passive rows after which a block is scored at once, and its most
_MOST_UPDATES = 1024  # that wait for the average
_UP_AND_DOWN = np.array([1, -1], np.float32)

# For each row: its number, its features and values, its class or y, and τ / loss or η.
Stretch = Iterable[tuple[int, tuple[Array, Array], Any, float]]


class Learner:
    """`weights` are the base learner's, (features + 1) × columns. `theta` is FSOL's θ."""

    def __init__(
        self, rule: Rule, settings: LinearSettings, features: int, classes: int, seed: int
    ) -> None:
        self.rule = rule
        self.settings = settings
        self.weights = _zeros(features, classes)
        self.theta = _zeros(features, classes) if rule == "fsol" else self.weights
        self.average = Average(settings, np.random.default_rng(seed))
        self.rows_seen = 0
        self._step = np.zeros((), np.float32)  # numpy multiplies by this faster than by a float

    @property
    def served(self) -> Array:
        """The weights that answer. They must not be changed, and may change on `learn`."""
        return self.average.served(self.weights)

    def resume(self, weights: Array) -> None:
        """Start from another's weights. FSOL takes the θ nearest to zero that gives them."""
        self.theta[:] = self.weights[:] = weights
        if self.rule == "fsol":
            self.theta[:-1] += np.sign(weights[:-1]) * self.settings.eta * self.settings.l1

    def grow(self, classes: int) -> None:
        """Vectors that never saw a class would outvote it, so the average starts again."""
        if classes <= max(2, self.weights.shape[1]):
            return

        def widened(old: Array) -> Array:
            known = np.hstack([-old, old]) if old.shape[1] == 1 else old
            new = _zeros(len(old) - 1, classes)
            new[:, : known.shape[1]] = known
            return new

        self.weights = widened(self.weights)
        self.theta = widened(self.theta) if self.rule == "fsol" else self.weights
        self.average = Average(self.settings, self.average.rng, self.rows_seen - 1)

    @np.errstate(over="ignore", invalid="ignore")
    def learn(self, rows: Rows, targets: Array, priors: Array | None = None) -> None:
        """`priors`, for over two classes, are another model's scores. It learns to correct them."""
        binary, first, i = self.weights.shape[1] == 1, self.rows_seen, 0
        rates = [self.settings.eta] * rows.count
        if self.rule == "pac":
            rates = (1 / ((1 if binary else 2) * rows.squares() + 0.5 / self.settings.C)).tolist()
        labels, updates = (2.0 * targets - 1 if binary else targets).tolist(), list[Update]()
        while i < rows.count:
            calm = first + i - (updates[-1][0] if updates else self.average.last_update)
            if skims := calm > _CALM and i + _CALM < rows.count:
                i = self._skim(rows, targets, priors, i, min(rows.count, i + min(calm, _SKIMMED)))
            span = slice(i, i := min(rows.count, i + (1 if skims else _STRETCH)))
            stretch = zip(count(first + span.start), rows.each(span), labels[span], rates[span])
            if binary:
                self._learn_two(stretch, updates)
            else:
                self._learn_many(stretch, repeat(0) if priors is None else priors[span], updates)
            if len(updates) > _MOST_UPDATES or i == rows.count:
                self.average.take(updates)
                updates.clear()
        self.rows_seen += rows.count
        if not np.isfinite(self.weights[-1]).all():  # τ leaves the intercept out, so it overshoots
            raise InputError("the learner diverged on very short rows; lower C, or scale them up")

    def _learn_two(self, stretch: Stretch, updates: list[Update]) -> None:
        weights, pac, step = self.weights.ravel(), self.rule == "pac", self._step
        for time, (places, values), sign, rate in stretch:
            old = weights[places]
            if (loss := 1.0 - sign * float(old.dot(values))) > _PASSIVE_LOSS:
                updates.append((time, places, old))
                step[()] = sign * (loss * rate if pac else rate)
                weights[places] = old + values * step if pac else self._fsol(places, values * step)

    def _learn_many(self, stretch: Stretch, priors: Iterable[Any], updates: list[Update]) -> None:
        weights, pac = self.weights.ravel(), self.rule == "pac"
        for (time, (places, values), label, rate), prior in zip(stretch, priors, strict=False):
            scores = values.dot(self.weights.take(places, 0)) + prior
            own, scores[label] = scores.item(label), -np.inf
            rival = int(scores.argmax())
            if (loss := 1 - own + scores.item(rival)) > _PASSIVE_LOSS:
                positions = np.add.outer(places * len(scores), (label, rival)).ravel()
                updates.append((time, positions, old := weights[positions]))
                steps = _UP_AND_DOWN * (loss * rate if pac else rate)
                change = np.multiply.outer(values, steps).ravel()
                weights[positions] = old + change if pac else self._fsol(positions, change)

    def _fsol(self, positions: Array, change: Array) -> Array:
        """Move θ, and return the weights that it gives."""
        thetas, eta = self.theta.ravel(), self.settings.eta
        thetas[positions] = new = thetas[positions] + change
        shrunk, limit = new[: -min(2, self.theta.shape[1])], eta * self.settings.l1  # no intercept
        shrunk -= np.minimum(np.maximum(shrunk, -limit), limit)
        return np.asarray(new)

    def _skim(self, rows: Rows, targets: Array, priors: Array | None, start: int, stop: int) -> int:
        """Score a block at once, and return the first row that may need an update."""
        scores = rows.scores(self.weights, start, stop)
        if priors is not None:
            scores += priors[start:stop]
        return start + int(np.append(_margins(scores, targets[start:stop]) < 1, True).argmax())


def _margins(scores: Array, targets: Array) -> Array:
    if scores.shape[1] == 1:
        return np.asarray(scores[:, 0] * (2 * targets - 1))
    rows, rivals = np.arange(len(scores)), scores.copy()
    rivals[rows, targets] = -np.inf
    return np.asarray(scores[rows, targets] - rivals.max(axis=1))


def _zeros(features: int, classes: int) -> Array:
    columns = classes if classes > 2 else 1
    if features * columns > MAX_WEIGHTS:
        raise InputError(
            f"{features:,} features × {classes:,} classes are over the limit of {MAX_WEIGHTS:,} "
            "weights; hash the features into fewer"
        )
    return np.zeros((features + 1, columns), np.float32)
