"""Taking an online learner through a job's samples. Wherever it stops, it has a model."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import numpy as np
from scipy.special import log_softmax, softmax

from siftline_common.learning.course import Course, Progress, Watcher
from siftline_common.learning.lessons import Lessons
from siftline_common.learning.linear.learner import Learner
from siftline_common.learning.linear.rows import Rows
from siftline_common.learning.linear.settings import Rule
from siftline_common.learning.settings import Recipe
from siftline_common.schema import Array, Schema

_PASSES, _WARM_PASSES = 8, 4
_LEAST_ROWS = 2000  # in a small store, so that the reservoir fills
_REPORTS = 10

# Prepared samples to rows, with each feature times its gain.
Encoder = Callable[[Array], Rows]


@dataclass(frozen=True)
class Task:
    recipe: Recipe
    course: Course
    schema: Schema
    seed: int
    watcher: Watcher | None


def logit_factors(columns: int) -> Array:
    """From scores to logits, so that a margin of 1 reads as about 90%.

    Two classes have one column of scores, and two factors.
    """
    factors = [-1.25, 1.25] if columns == 1 else [2 + math.log(columns)] * columns
    return np.array(factors, np.float32)


def learn_weights(task: Task, encode: Encoder, gains: Array, start: Array | None) -> Array:
    """(features + 1) × columns, for features without their gains. `start` is such weights too."""
    recipe, course, training = task.recipe, task.course, task.recipe.training
    classes, gains = len(task.schema.classes), np.append(gains, 1).astype(np.float32)[:, None]
    known = classes if start is None else start.shape[1]
    learner = Learner(
        cast(Rule, recipe.model.name), recipe.linear, len(gains) - 1, known, task.seed
    )
    if start is not None:
        learner.resume(start / gains)
        learner.grow(classes)
    factors = logit_factors(learner.weights.shape[1])

    def logits(inputs: Array) -> Array:
        rows = encode(inputs)
        return np.asarray(rows.scores(learner.served, 0, rows.count) * factors)

    size, steps = training.batch_size, _planned_steps(task, warm=start is not None)
    batches = Lessons(task.schema.layout, classes, training, task.seed).batches(course, size)
    began = time.perf_counter()
    for step in range(1, steps + 1):
        batch = next(batches)
        learner.learn(encode(batch.inputs), batch.targets)
        if (seconds := time.perf_counter() - began) > training.time_limit_s:
            break
        if task.watcher and _REPORTS * step // steps > _REPORTS * (step - 1) // steps:
            chances = log_softmax(logits(batch.inputs), axis=1)
            loss = -chances[np.arange(len(batch)), batch.targets].mean()
            accuracy = (chances.argmax(axis=1) == batch.targets).mean()
            figures = step, step * size / len(course.first), seconds, float(loss), float(accuracy)
            task.watcher(Progress(step / steps, *figures, lambda x: softmax(logits(x), axis=1)))
            began = time.perf_counter() - seconds
    return np.asarray(learner.served * gains)


def _planned_steps(task: Task, *, warm: bool) -> int:
    training, count = task.recipe.training, len(task.course.first)
    rows = training.epochs * count
    if isinstance(training.steps, int):
        return min(training.steps, math.ceil(rows / training.batch_size))
    rows = min(rows, max(_LEAST_ROWS, (_WARM_PASSES if warm else _PASSES) * count))
    return math.ceil(rows / training.batch_size)
