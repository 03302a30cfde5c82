"""PAC and FSOL, on classes given by position.

    loss = max(0, 1 − margin), and a row with a loss up to 1e-4 is passive
    PAC:   τ = loss / (‖x‖² + 1/(2C));  w += τyx;  b += τy
    FSOL:  θ += ηyx;  w = sign(θ)·max(0, |θ| − ηλ);  b += ηy

Two classes share one column of weights, with y = ±1. More have a column each, as in Crammer et al.
(2006): the margin is the lead of the true class over its best rival, the one moves with y = 1 and
the other with y = −1, and so ‖x‖² counts twice.
"""

import numpy as np

from siftline_common.errors import InputError
from siftline_common.learning.linear.averages import Average
from siftline_common.learning.linear.rows import Rows
from siftline_common.learning.linear.settings import LinearSettings, Rule
from siftline_common.schema import Array

MAX_WEIGHTS = 2**25
_PASSIVE_LOSS = 1e-4
_CALM_ROWS, _MOST_SKIMMED = 8, 512


class Learner:
    """`weights` are the base learner's, (features + 1) × columns. `theta` is FSOL's θ."""

    def __init__(
        self, rule: Rule, settings: LinearSettings, features: int, classes: int, seed: int
    ) -> None:
        self.rule = rule
        self.settings = settings
        self.weights = _zeros(features, classes)
        self.theta = _zeros(features, classes) if rule == "fsol" else self.weights
        self.average = Average(settings, np.random.default_rng(seed), [])
        self.rows_seen = self.updates = self.survived = 0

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
        self.average = Average(self.settings, self.average.rng, [])

    def learn(self, rows: Rows, targets: Array, priors: Array | None = None) -> None:
        """`priors`, N×columns, are another model's scores, which the weights learn to correct."""
        weights, wanted, i = self.weights, targets.tolist(), 0
        binary, rows_before = weights.shape[1] == 1, self.rows_seen
        while i < rows.count:
            if self.survived >= _CALM_ROWS and i + _CALM_ROWS <= rows.count:
                stop = min(rows.count, i + min(self.survived, _MOST_SKIMMED))
                i += self._skim(rows, targets, priors, i, stop)
                if i == stop:
                    continue
            places, values = rows.row(i)
            scores, target = values.dot(weights.take(places, 0)), wanted[i]
            if priors is not None:
                scores += priors[i]
            moves: tuple[tuple[int, int], ...]
            if binary:
                loss, moves = 1 - (2 * target - 1) * scores.item(), ((0, 2 * target - 1),)
            else:
                own, scores[target] = scores.item(target), -np.inf
                rival = int(scores.argmax())
                loss, moves = 1 - own + scores.item(rival), ((target, 1), (rival, -1))
            if loss > _PASSIVE_LOSS:
                self.average.offer(self.survived, rows_before + i)
                self._update(places, values, loss, moves)
            else:
                self.survived += 1
            i += 1
        self.rows_seen += rows.count

    def _skim(self, rows: Rows, targets: Array, priors: Array | None, start: int, stop: int) -> int:
        """Score a block at once, and pass the rows before the first that may need an update."""
        scores, targets = rows.scores(self.weights, start, stop), targets[start:stop]
        if priors is not None:
            scores += priors[start:stop]
        doubtful = margins(scores, targets) < 1
        first = int(doubtful.argmax())
        passed = first if doubtful[first] else stop - start
        self.survived += passed
        return passed

    def _update(
        self, places: Array, values: Array, loss: float, moves: tuple[tuple[int, int], ...]
    ) -> None:
        settings, weights, step = self.settings, self.weights.ravel(), self.settings.eta
        if self.rule == "pac":
            given = values[:-1]
            step = loss / (len(moves) * float(given.dot(given)) + 0.5 / settings.C)
        for column, sign in moves:
            positions = places * self.weights.shape[1] + column
            old = weights.take(positions)
            self.average.note(positions, old)
            if self.rule == "pac":
                weights[positions] = old + sign * step * values
                continue
            theta = self.theta.take(positions) + sign * step * values
            self.theta.ravel()[positions] = theta
            theta[:-1] -= theta[:-1].clip(-step * settings.l1, step * settings.l1)
            weights[positions] = theta
        self.survived = 0
        self.updates += 1


def margins(scores: Array, targets: Array) -> Array:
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
