"""A study: `ask` for a trial, `tell` how it went, and read the `findings`. It owns no clock.

The incumbent comes first, and the last study's best second. Then each acquisition function
nominates the point with the most promise for its cost, and the hedge draws one. A point's promise
is cut by the chance that it falls below the accuracy floor, or fails as its neighbours did. The
last trials repeat the leaders.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from siftline_central.tuning.acquisition import FUNCTIONS, Hedge, promise
from siftline_central.tuning.process import Belief
from siftline_central.tuning.records import Acquisition, Candidate, Choice, Findings, Trial
from siftline_central.tuning.score import score_for
from siftline_central.tuning.settings import TuningSettings
from siftline_central.tuning.space import (
    DEPTH,
    FAMILY,
    KEEP,
    SIZE,
    STEPS,
    WARM,
    WIDTH,
    Space,
    alike,
)
from siftline_central.tuning.surrogate import Surrogate
from siftline_central.tuning.trials import Ground, Order
from siftline_common.learning.settings import Recipe
from siftline_common.schema import Array

_TOP = 3
_POINTS = 200  # of each kind: anywhere, near the leaders, and of the serving architecture
_LEADERS = 4
_MOST_EARLIER = 40
_MOST_FAILURES = 8  # with no trial done; then the fault is not in the choices
_MOST_RUNS = 3  # of one choice
_REPEATING = 0.15  # the last part of the trials, or of the budget
_COST_POWER = 0.25
_DISTINCT = 0.15  # in the logarithm of the steps, for two of the top with the same network
_STRIDE, _STRIDING = 0.6, 15  # likewise for a new trial, at first; and the trials until it is 0
_THINKING_S = 0.03  # what a trial costs besides its training
_HOPE = 2.0  # in spreads
_PATIENCE, _LEAST_LIMIT_S = 5, 30.0
_SURE = 1.64  # in spreads: one time in twenty
_LEAST_GAIN = 0.002  # of accuracy, or as much Score by speed


@dataclass(frozen=True)
class _Standing:
    """What is believed of the choices that have a trial done."""

    choices: list[Choice]
    points: Array
    merit: Belief
    pace: Belief
    accuracy: Array
    seconds: Array
    scores: Array
    floor: float  # of accuracy
    ranking: Array  # those at or above the floor, best first

    @property
    def top(self) -> list[int]:
        """The best that differ enough to give the operator a choice, if there are such."""
        same, rows = alike(self.points, self.points, _DISTINCT), list[int]()
        for row in self.ranking:
            if not same[row, rows].any():
                rows.append(row)
        rows = [*rows, *(row for row in self.ranking if row not in rows)][:_TOP]
        return [row for row in self.ranking if row in rows]


class Study:
    """The same seed and the same calls give the same orders, in any process."""

    def __init__(
        self,
        ground: Ground,
        recipe: Recipe,
        settings: TuningSettings,
        *,
        seed: int,
        earlier: Sequence[Trial] = (),
    ) -> None:
        self.space = Space(ground, recipe, settings)
        self.trials: list[Trial] = []
        self._ground, self._recipe, self._settings = ground, recipe, settings
        self._seed = seed % 2**63
        self._score = score_for(settings)
        self._earlier = [
            trial
            for trial in earlier
            if trial.state == "done" and bool(trial.choice.family) == recipe.model.built_in
        ][-_MOST_EARLIER:]
        self._known = self._leaders_among(self._earlier)
        self._surrogate = Surrogate(self.space, ground)
        self._pending: list[Choice] = []
        self._hedge = Hedge()
        self._nominees: Array | None = None

    def tell(self, trial: Trial) -> None:
        """Of any trial on this ground, asked for or not."""
        if trial.choice in self._pending:
            self._pending.remove(trial.choice)
        self.trials.append(trial)
        if trial.state == "done" and trial.choice.architecture == self.space.incumbent.architecture:
            self.space.may_warm = trial.warm  # the weights may be of another model

    def ask(self, left_s: float = math.inf) -> Order | None:
        """A trial that should fit in `left_s`, or None if there is none worth running now."""
        asked = [*(trial.choice for trial in self.trials), *self._pending]
        if len(asked) >= self._settings.trials or left_s <= 0:
            return None
        rng = np.random.default_rng([self._seed, len(asked)])
        order: Order | None
        if self.space.incumbent not in asked:
            order = self._order(self.space.incumbent, "incumbent", rng, left_s)
        elif len(self._known) and (known := self.space.choice(self._known[0])) not in asked:
            order = self._order(known, "initial", rng, left_s)
        elif any(trial.state == "done" for trial in self.trials):
            order = self._propose(Counter(asked), rng, left_s)
        else:
            order = self._grope(asked, rng, left_s)
        if order:
            self._pending.append(order.choice)
        return order

    def findings(self) -> Findings:
        done = [trial for trial in self.trials if trial.state == "done"]
        if not done:
            return Findings()
        self._surrogate.fit(self.trials, self._earlier, refit=True)
        standing = self._standing()
        losses = self._surrogate.losses(done, standing.points)
        figures = np.c_[standing.accuracy, losses, standing.seconds, standing.scores].tolist()
        found = [Candidate(c, *row) for c, row in zip(standing.choices, figures, strict=True)]
        if self.space.incumbent in standing.choices:
            row = standing.choices.index(self.space.incumbent)
            incumbent, improves = found[row], self._beats(standing, standing.ranking[0], row)
        else:
            # A recipe that outlasted the budget may be far more accurate than any that did not.
            own = (trial for trial in self.trials if trial.choice == self.space.incumbent)
            incumbent, improves = None, any(trial.state == "failed" for trial in own)
        top = tuple(found[row] for row in standing.top)
        return Findings(top, pareto_front(found), incumbent, improves)

    def _standing(self) -> _Standing:
        surrogate = self._surrogate
        done = {trial.choice: trial for trial in self.trials if trial.state == "done"}
        points = np.array([self.space.measured(trial) for trial in done.values()])
        merit, pace = surrogate.predict(points)
        accuracy, seconds = surrogate.accuracy(merit.mean), surrogate.seconds(pace.mean)
        scores = self._score(accuracy, seconds)
        ranking, floor = self._ranked(accuracy, scores)
        return _Standing(list(done), points, merit, pace, accuracy, seconds, scores, floor, ranking)

    def _grope(self, asked: list[Choice], rng: np.random.Generator, left_s: float) -> Order | None:
        """With nothing to go by: the last study's best, or else a choice that is probably cheap."""
        if sum(trial.state == "failed" for trial in self.trials) >= _MOST_FAILURES:
            return None
        drawn = self.space.sample(rng, 8)
        for choice in map(self.space.choice, [*self._known, *drawn[np.argsort(drawn[:, STEPS])]]):
            if choice not in asked:
                return self._order(choice, "initial", rng, left_s)
        return None

    def _propose(
        self, runs: Counter[Choice], rng: np.random.Generator, left_s: float
    ) -> Order | None:
        surrogate, settings = self._surrogate, self._settings
        surrogate.fit(self.trials, self._earlier, [*map(self.space.point, self._pending)])
        standing = self._standing()
        left = min(1 - runs.total() / settings.trials, left_s / settings.budget_s)
        if left <= _REPEATING and (order := self._repeat(standing, runs, rng, left_s)):
            return order

        points = self._points(standing, runs, rng)
        if len(points) == 0:
            return self._repeat(standing, runs, rng, left_s)
        nominees = points[:0] if self._nominees is None else self._nominees
        merit, pace = surrogate.predict(np.r_[points, nominees])
        if len(nominees):
            last = slice(len(points), None)
            accuracy = surrogate.accuracy(merit.mean[last])
            self._hedge.reward(self._score(accuracy, surrogate.seconds(pace.mean[last])))
            self._nominees = None
        merit, pace = (Belief(*(part[: len(points)] for part in each)) for each in (merit, pace))

        fits = np.exp(pace.mean + pace.spread) < left_s
        if not fits.any():
            return None
        worth = self._promise(standing, merit, pace) * self._safety(points)
        worth /= (np.exp(pace.mean) + _THINKING_S) ** _COST_POWER
        rows = np.where(fits, worth, -1).argmax(axis=1)
        self._nominees = points[rows]
        drawn = rng.choice(len(FUNCTIONS), p=self._hedge.chances())
        row = rows[drawn]
        merit, pace = (Belief(each.mean[row], each.spread[row]) for each in (merit, pace))
        worth_s, needed = self._bars(standing, merit, pace)
        choice, glimpse = self.space.choice(points[row]), surrogate.least_glimpse(needed)
        return self._order(choice, FUNCTIONS[drawn], rng, left_s, pace, worth_s, glimpse)

    def _points(
        self, standing: _Standing, runs: Counter[Choice], rng: np.random.Generator
    ) -> Array:
        """Points to choose among, none of which has been asked for."""
        space = self.space
        leaders = np.r_[standing.points[standing.ranking[:_LEADERS]], self._known]
        points = np.r_[
            space.snapped(leaders),
            space.sample(rng, _POINTS),
            space.near(rng, leaders, 2 * _POINTS),
            space.serving(rng, _POINTS // 4),
        ]
        asked = {space.point(choice)[:STEPS].tobytes() for choice in runs}
        points = points[[point[:STEPS].tobytes() not in asked for point in points]]
        # Early on, a small step from a trial teaches less than its noise, and the search creeps.
        stride = _STRIDE * (1 - runs.total() / _STRIDING)
        close = alike(points, np.array([*map(space.point, runs)]), stride).any(axis=1)
        return np.asarray(points if close.all() else points[~close])

    def _promise(self, standing: _Standing, merit: Belief, pace: Belief) -> Array:
        """3×M. Score is taken to be normal, with the spread that it has on its better side."""
        surrogate, best = self._surrogate, standing.ranking[0]
        floor = surrogate.merit(np.array(standing.floor)) if standing.floor > 0 else -np.inf
        level = np.maximum(merit.mean, floor)  # below the floor it counts for nothing
        accuracy, seconds = surrogate.accuracy(level), surrogate.seconds(pace.mean)
        mean = self._score(accuracy, seconds)
        righter = surrogate.accuracy(level + _HOPE * merit.spread)
        sooner = surrogate.seconds(pace.mean - _HOPE * pace.spread)
        rises = self._score(righter, seconds) - mean, self._score(accuracy, sooner) - mean
        spread = np.hypot(*rises) / _HOPE + 1e-9
        worth = promise(mean, spread, standing.scores[best], self._least_gain(standing, best))
        return np.asarray(worth * ndtr((merit.mean - floor) / merit.spread))

    def _safety(self, points: Array) -> Array:
        """The chance that a trial will not fail, by a vote of those near it."""
        failed = np.array([trial.state == "failed" for trial in self.trials])
        if not failed.any():
            return np.ones(len(points))
        tried = np.array([self.space.measured(trial) for trial in self.trials])
        here, there = (
            np.c_[np.log(each[:, [SIZE, STEPS]]) / 3, np.log(each[:, [DEPTH, WIDTH, KEEP]] + 0.5)]
            for each in (points, tried)
        )
        distances = ((here[:, None] - there) ** 2).sum(axis=2)
        votes = np.exp(-2 * distances - 4 * (points[:, None, FAMILY] != tried[:, FAMILY]))
        return np.asarray((1 - votes @ failed / (votes.sum(axis=1) + 0.01)) ** 4)

    def _bars(self, standing: _Standing, merit: Belief, pace: Belief) -> tuple[float | None, float]:
        """What one point must reach to lead: seconds, if its accuracy is the best to hope for, and
        accuracy, if its seconds are."""
        surrogate, best = self._surrogate, standing.scores[standing.ranking[0]]
        hoped = surrogate.accuracy(merit.mean + _HOPE * merit.spread)
        # It is never stopped for taking about as long as was expected.
        seconds = surrogate.seconds(pace.mean + np.linspace(0.3, 4, 38))
        leads = np.flatnonzero(self._score(hoped, seconds) >= best)
        after = leads[-1] + 1 if len(leads) else 0
        worth_s = float(seconds[after]) if after < len(seconds) else None
        accuracies = surrogate.accuracy(merit.mean + np.linspace(-2, 2, 101))
        leads = self._score(accuracies, surrogate.seconds(pace.mean - pace.spread)) >= best
        needed = max(accuracies[leads].min(initial=1), standing.floor)
        return worth_s, float(min(needed, standing.accuracy.max()))

    def _repeat(
        self, standing: _Standing, runs: Counter[Choice], rng: np.random.Generator, left_s: float
    ) -> Order | None:
        """Another run of a leader or of the incumbent, as one run may have been lucky."""
        rows = standing.top
        rows += [row for row, each in enumerate(standing.choices) if each == self.space.incumbent]
        for row in sorted(rows, key=lambda row: runs[standing.choices[row]]):
            choice = standing.choices[row]
            pace = Belief(standing.pace.mean[row], standing.pace.spread[row])
            if runs[choice] < _MOST_RUNS and np.exp(pace.mean + pace.spread) < left_s:
                return self._order(choice, "repeat", rng, left_s, pace)
        return None

    def _order(
        self,
        choice: Choice,
        acquisition: Acquisition,
        rng: np.random.Generator,
        left_s: float,
        pace: Belief | None = None,
        worth_s: float | None = None,
        least_glimpse: float | None = None,
    ) -> Order:
        limit_s = self._settings.trial_limit_s
        if limit_s is None and pace:
            limit_s = _LEAST_LIMIT_S + _PATIENCE * float(np.exp(pace.mean + pace.spread))
        elif limit_s is None and acquisition == "initial":
            limit_s = _LEAST_LIMIT_S + self._settings.budget_s / _PATIENCE
        elif limit_s is None:
            limit_s = _LEAST_LIMIT_S + 2 * self._recipe.training.time_limit_s
        left = left_s if math.isfinite(left_s) else None
        seed = int(rng.integers(2**31))
        return Order(choice, seed, acquisition, worth_s, least_glimpse, limit_s, left)

    def _beats(self, standing: _Standing, leader: int, other: int) -> bool:
        """Whether it still leads with both of its figures marked down by their uncertainty."""
        surrogate, pair = self._surrogate, [leader, other]
        merit, pace = standing.merit, standing.pace
        spreads = standing.accuracy - surrogate.accuracy(merit.mean - merit.spread)
        # Every trial is measured on the same samples, so no repeat averages their luck out. Two
        # models differ on about as many as one gets wrong.
        counts = self._ground.check_weights
        samples = counts.sum() ** 2 / (counts @ counts)
        luck = (1 - standing.accuracy[pair].mean() + 1 / samples) / samples
        accuracy, seconds = standing.accuracy[leader], standing.seconds[leader]
        worse = max(0, accuracy - math.sqrt(spreads[pair] @ spreads[pair] + luck))
        slower = surrogate.seconds(pace.mean[leader] + np.hypot(*pace.spread[pair]))
        marked = self._score(np.array([worse, accuracy]), np.array([seconds, slower]))
        noise = np.hypot(*(standing.scores[leader] - marked))
        gain = standing.scores[leader] - standing.scores[other]
        return bool(gain > max(_SURE * noise, self._least_gain(standing, leader)))

    def _least_gain(self, standing: _Standing, row: int) -> float:
        lower = np.maximum(standing.accuracy[row] - _LEAST_GAIN, 0)
        return abs(float(standing.scores[row] - self._score(lower, standing.seconds[row])))

    def _leaders_among(self, trials: Sequence[Trial]) -> Array:
        """The points of the best of them, as they measured, moved into the present ranges."""
        if not trials:
            return np.empty((0, WARM + 1))
        accuracy, seconds = np.array([(trial.accuracy, trial.seconds) for trial in trials]).T
        ranking, _ = self._ranked(accuracy, self._score(accuracy, seconds))
        points = [self.space.point(trials[row].choice) for row in ranking[:_LEADERS]]
        return self.space.snapped(np.array(points))

    def _ranked(self, accuracy: Array, scores: Array) -> tuple[Array, float]:
        """The rows at or above the floor, best first, and the floor."""
        floor = float(accuracy.max()) - self._settings.max_loss / 100
        ranking = np.argsort(-scores, kind="stable")
        return ranking[accuracy[ranking] >= floor], floor


def pareto_front(candidates: Sequence[Candidate]) -> tuple[Candidate, ...]:
    """Those that no other matches in both accuracy and time, fastest first."""
    front: list[Candidate] = []
    for candidate in sorted(candidates, key=lambda each: (each.seconds, -each.accuracy)):
        if not front or candidate.accuracy > front[-1].accuracy:
            front.append(candidate)
    return tuple(front)
