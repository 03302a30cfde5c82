"""One trial: train a choice as a retrain would, measure it, and give up once it is hopeless."""

import functools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct

from siftline_central.training.portions import evenly, stopping_count
from siftline_central.tuning.records import Acquisition, Choice, State, Trial
from siftline_common.errors import SiftlineError
from siftline_common.learning.course import Course, Progress, Synopsis
from siftline_common.learning.settings import Recipe
from siftline_common.metric import Metric
from siftline_common.schema import Array, Schema

GLIMPSE_AT = 0.4  # of a training
_GLIMPSE_SAMPLES = 256
_PACE_AT = 0.15  # of a training, between two reports; the first steps are slow
_LEAST_PROBABILITY = 1e-7


@dataclass(frozen=True)
class Ground:
    """What every trial of a study trains on and is measured on.

    `pool` is drawn from the `stored` training samples. `check` is unbiased and held out, and each
    of its samples stands for `check_weights` others. `weights` are the serving release's.
    `overhead_s` is what a retrain takes besides learning.
    """

    schema: Schema
    pool: Synopsis
    stored: int
    check: Synopsis
    check_weights: Array
    metric: Metric
    weights: bytes | None = None
    folder: Path | None = None
    overhead_s: float = 0.0

    @functools.cached_property
    def glimpsed(self) -> "Ground":
        """With a few check samples of each class, which stand for the rest."""
        targets, counts = self.check.targets, self.check_weights
        rows = evenly(targets, _GLIMPSE_SAMPLES, np.random.default_rng(0))
        whole, part = (np.bincount(targets[r], counts[r])[targets[rows]] for r in (..., rows))
        return replace(self, check=self.check.take(rows), check_weights=counts[rows] * whole / part)


class Order(Struct, frozen=True):
    """A trial to run. Each limit may be None.

    It is hopeless if a retrain would take more than `worth_s`, or if its glimpse is below
    `least_glimpse`. It has run away after `limit_s`, and the study's budget ends in `left_s`.
    """

    choice: Choice
    seed: int
    acquisition: Acquisition = "initial"
    worth_s: float | None = None
    least_glimpse: float | None = None
    limit_s: float | None = None
    left_s: float | None = None

    def ended(self, state: State, wall_s: float, **facts: Any) -> Trial:
        return Trial(self.choice, state, wall_s=wall_s, acquisition=self.acquisition, **facts)


def run_trial(
    ground: Ground, recipe: Recipe, order: Order, clock: Callable[[], float] = time.perf_counter
) -> Trial:
    """In this process. Whatever a training raises makes a failed trial."""
    # Torch takes seconds to load, and only a process that trains needs it.
    from siftline_central.training.learners import learner_for

    began = clock()
    watcher = _Watcher(ground, order, clock)
    try:
        recipe = order.choice.apply(recipe)
        learnt = learner_for(recipe, ground.folder).learn(
            _course(ground.pool, recipe, order.seed),
            ground.schema,
            seed=order.seed,
            weights=ground.weights,
            watcher=watcher,
        )
        seconds = ground.overhead_s + watcher.elapsed_s()
        accuracy, loss = measure(ground, learnt.probabilities(ground.check.inputs))
    except _Hopeless as stop:
        return order.ended("stopped", clock() - began, reason=str(stop), **watcher.facts())
    except Exception as error:
        reason = str(error) if isinstance(error, SiftlineError) else repr(error)
        return order.ended("failed", clock() - began, reason=reason)
    facts = watcher.facts() | {"seconds": seconds, "warm": learnt.warm}
    return order.ended("done", clock() - began, accuracy=accuracy, loss=loss, **facts)


def _course(pool: Synopsis, recipe: Recipe, seed: int) -> Course:
    if recipe.training.steps != "converge":
        return Course.drawn(pool, recipe.synopsis, seed)
    rows = np.random.default_rng(seed).permutation(len(pool))
    check, rest = (pool.take(np.sort(part)) for part in np.split(rows, [stopping_count(len(pool))]))
    return replace(Course.drawn(rest, recipe.synopsis, seed), check=check)


def measure(ground: Ground, probabilities: Array) -> tuple[float, float]:
    """The project's metric and the cross-entropy, of these answers to the check samples."""
    if not np.isfinite(probabilities).all():
        raise SiftlineError("the training diverged")
    truth, counts, metric = ground.check.targets, ground.check_weights, ground.metric
    answers = probabilities.argmax(axis=1)
    if metric.name == "recall":
        answers = _alarms(ground, probabilities)
    accuracy = metric.measure(ground.schema.classes, truth, answers, counts)
    if accuracy is None:
        raise SiftlineError(f"the held-out samples cannot tell the {metric.title}")
    right = np.maximum(probabilities[np.arange(len(truth)), truth], _LEAST_PROBABILITY)
    return min(max(accuracy, 0.0), 1.0), float(np.average(-np.log(right), weights=counts))


def _alarms(ground: Ground, probabilities: Array) -> Array:
    """A release sets its threshold by the false alarms that are allowed, so a trial does too."""
    target = ground.schema.classes.index(ground.metric.of)
    chances, others = probabilities[:, target], ground.check.targets != target
    threshold = 0.5
    if others.any():
        share, counts = 1 - ground.metric.false_alarms, ground.check_weights[others]
        threshold = np.quantile(chances[others], share, weights=counts, method="inverted_cdf")
    return np.where(chances > threshold, target, -1)


class _Hopeless(Exception):
    pass


class _Watcher:
    """Times a training, less its own work, and ends it by the limits of the order."""

    def __init__(self, ground: Ground, order: Order, clock: Callable[[], float]) -> None:
        self._ground, self._order, self._clock = ground, order, clock
        self._began = clock()
        self._first: tuple[float, float] | None = None  # the part done, and the seconds by then
        self._steps = 0
        self._seconds: float | None = None
        self._glimpse: float | None = None

    def elapsed_s(self) -> float:
        return self._clock() - self._began

    def facts(self) -> dict[str, Any]:
        return {
            "seconds": self._seconds,
            "overhead_s": self._ground.overhead_s,
            "steps": self._steps,
            "glimpse": self._glimpse,
        }

    def __call__(self, progress: Progress) -> None:
        elapsed_s, order = self.elapsed_s(), self._order
        if progress.done <= 0:
            return
        self._steps = round(progress.steps / progress.done)
        done, done_s = self._first = self._first or (progress.done, elapsed_s)
        if progress.done - done >= _PACE_AT:
            rest_s = (1 - progress.done) * (elapsed_s - done_s) / (progress.done - done)
            self._seconds = self._ground.overhead_s + elapsed_s + rest_s
            # Late on, the little that is left buys an accuracy.
            if progress.done < 0.6 and self._seconds > (order.worth_s or math.inf):
                raise _Hopeless(f"too slow: it would take {self._seconds:.3g} s")
        if self._glimpse is None and GLIMPSE_AT <= progress.done < 1:
            few = self._ground.glimpsed
            self._glimpse, _ = measure(few, progress.probabilities(few.check.inputs))
            if self._glimpse < (order.least_glimpse or 0):
                raise _Hopeless(f"too poor: {self._glimpse:.1%} when {progress.done:.0%} through")
            self._began = self._clock() - elapsed_s
