"""Sample-and-Learn against whole-set epochs: one trainer, network, batch size and store."""

import contextlib
import dataclasses
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import msgspec
import numpy as np
from training_rows import SCHEMA, TEST, add_samples, rows

from siftline_central.config import ProjectSettings
from siftline_central.jobs import plan_job
from siftline_central.store.database import Identity, Store
from siftline_central.training.learners import learner_for
from siftline_central.training.source import Source
from siftline_common.learning.course import Course, Progress
from siftline_common.learning.settings import Recipe, SynopsisSettings, TrainingSettings
from siftline_common.schema import Array

# Rows in the store, alone, in a synopsis (as published), and to test on.
SIZES, QUICK_SIZES = (2_000_000, 20_000, 10_000, 50_000), (20_000, 4000, 2000, 10_000)
WITHIN_POINTS = 0.2


@dataclasses.dataclass(frozen=True)
class Outcome:
    seconds: float  # of CPU time, with reading the store and without testing
    steps: int
    accuracy: float  # in percent


class _Reached(Exception):
    pass


class _Bench:
    def __init__(self, path: Path, count: int, test_rows: int) -> None:
        Store(path, Identity("rows", b"", SCHEMA.layout), durable=False).close()
        add_samples(path, rows(count))
        self._path, self._count = path, count
        self._test = rows(test_rows, TEST)

    def train(
        self,
        size: int,
        *,
        goal: float | None = None,
        checked_every: int | None = None,
        **options: Any,
    ) -> Outcome:
        """Until the trainer stops, or a check finds the `goal` reached."""
        # The rows are in no order, so no batch should lean to the last ones.
        options = {"steps": "converge", "recency": 0.0, "time_limit": "1day", **options}
        recipe = Recipe(
            synopsis=SynopsisSettings(size, "uniform"), training=TrainingSettings(**options)
        )
        heard: list[Outcome] = []
        began = time.process_time()

        def watch(progress: Progress) -> None:
            nonlocal began
            seconds, accuracy = time.process_time() - began, 0.0
            if goal is not None or progress.done == 1:
                accuracy = self._accuracy(progress.probabilities(self._test.inputs))
            heard.append(Outcome(seconds, progress.steps, accuracy))
            if goal is not None and accuracy >= goal:
                raise _Reached
            began = time.process_time() - seconds

        with contextlib.closing(Store(self._path)) as store, contextlib.suppress(_Reached):
            job = msgspec.structs.replace(plan_job(ProjectSettings(), 1), recipe=recipe)
            rng = np.random.default_rng(0)
            source = Source(store.samples, job, self._count, np.zeros(0, np.int64), rng)
            source.name_classes(SCHEMA.classes, np.zeros(0, object))
            course = source.course()
            if checked_every:
                course = _in_parts(course, checked_every, rng)
            learner_for(recipe).learn(course, SCHEMA, seed=0, weights=None, watcher=watch)
        return heard[-1]

    def _accuracy(self, probabilities: Array) -> float:
        return 100 * float(np.mean(probabilities.argmax(axis=1) == self._test.labels.astype(int)))


def _in_parts(course: Course, size: int, rng: np.random.Generator) -> Course:
    """The same whole-set epochs, which the trainer checks after each `size` samples."""

    def parts() -> Iterator[Array]:
        while True:
            yield from np.array_split(rng.permutation(len(course.first)), len(course.first) // size)

    synopses = map(course.first.take, parts())
    return dataclasses.replace(course, first=next(synopses), draw=lambda: next(synopses))


def _shown(name: str, outcome: Outcome) -> Outcome:
    seconds, steps, accuracy = dataclasses.astuple(outcome)
    click.echo(f"{name:<52} {accuracy:.2f}% {steps:>8,} steps {seconds:>6.1f} s")
    return outcome


def sample_and_learn_figures(*, quick: bool) -> dict[str, float]:
    count, few_rows, synopsis, test_rows = QUICK_SIZES if quick else SIZES
    with tempfile.TemporaryDirectory() as folder:
        small = _Bench(Path(folder, "few.db"), few_rows, test_rows)
        few = [
            _shown(f"{few_rows:,} rows alone, steps = {steps}", small.train(few_rows, steps=steps))
            for steps in ("auto", "converge")
        ]
        bench = _Bench(Path(folder, "all.db"), count, test_rows)
        whole = _shown(f"epochs of all {count:,} rows, to convergence", bench.train(count))
        goal = whole.accuracy - WITHIN_POINTS

        def to_goal(name: str, size: int, **options: Any) -> Outcome:
            return _shown(f"{name}, to {goal:.2f}%", bench.train(size, goal=goal, **options))

        ours = to_goal("Sample-and-Learn", synopsis)
        unsifted = to_goal("Sample-and-Learn without sifting", synopsis, sift=1)
        fair = to_goal("whole-set epochs checked as often", count, checked_every=synopsis, sift=1)
        ended = _shown("Sample-and-Learn, to its own convergence", bench.train(synopsis))

    def ratio(peer: Outcome, outcome: Outcome) -> float:
        """0 if either ended short of the goal."""
        return peer.seconds / outcome.seconds * (min(peer.accuracy, outcome.accuracy) >= goal)

    return {
        "sample_and_learn_speedup": ratio(whole, ours),
        "sample_and_learn_speedup_unsifted": ratio(whole, unsifted),
        "sample_and_learn_speedup_equal_checks": ratio(fair, ours),
        "sample_and_learn_speedup_own_stop": ratio(whole, ended),
        "sample_and_learn_gap_points": whole.accuracy - ours.accuracy,
        "whole_set_accuracy": whole.accuracy / 100,
        "few_rows_gap_points": whole.accuracy - max(each.accuracy for each in few),
    }
