"""Grounds for the tuner, and a made-up trainer whose best choice is known."""

import math

import numpy as np
from distributed import LocalCluster

from siftline_central.tuning.records import Choice
from siftline_central.tuning.search import conduct
from siftline_central.tuning.settings import TuningSettings
from siftline_central.tuning.study import Study
from siftline_central.tuning.trials import Ground
from siftline_common.learning.course import Synopsis
from siftline_common.learning.settings import Recipe
from siftline_common.metric import Metric
from siftline_common.schema import Column, Schema, Table

TABLE = Table((Column("x"), Column("y")))
USUAL = Choice(6400, 20).apply(Recipe())


def ground(layout=TABLE, *, pooled=20_000, checked=5000, metric=None, **more):
    """Two classes, with values near 0 and near 100."""

    def part(count):
        targets = np.arange(count) % 2
        noise = np.random.default_rng(count).integers(0, 20, (count, *layout.shape))
        return Synopsis((noise.T + 100 * targets).T.astype(layout.dtype), targets, np.arange(count))

    schema, metric = Schema(layout, ("a", "b")), metric or Metric("accuracy")
    return Ground(schema, part(pooled), pooled, part(checked), np.ones(checked), metric, **more)


def steps_of(choice):
    return math.ceil(choice.size * choice.epochs / 64)


def truth(choice):
    """Accuracy, which levels off with steps and width, and seconds. USUAL gives 95.5% in 32 s."""
    steps = steps_of(choice)
    error = 0.03 + 10 / (steps + 20) + 0.16 / choice.width
    return 1 - error, steps * choice.width * (choice.depth + 2) / 4000


class MadeUp:
    """A runner that trains nothing. `spent_s` is what its trials would have taken."""

    def __init__(self, law=truth, *, slots=1, overhead_s=0.0):
        self.slots, self.orders, self.spent_s, self.most_at_once = slots, [], 0.0, 0
        self._law, self._overhead_s, self._running = law, overhead_s, []

    def start(self, order):
        self.orders.append(order)
        self._running.append(order)
        self.most_at_once = max(self.most_at_once, len(self._running))

    def wait(self):
        order = self._running.pop(0)
        if (outcome := self._law(order.choice)) is None:
            return order.ended("failed", 0.0, reason="made up")
        noise = np.random.default_rng(order.seed).normal(size=2)
        accuracy, seconds = outcome[0] + 0.001 * noise[0], outcome[1] * (1 + 0.03 * noise[1])
        self.spent_s += seconds / self.slots
        return order.ended(
            "done",
            seconds,
            accuracy=accuracy,
            loss=3 * (1 - accuracy),
            seconds=seconds + self._overhead_s,
            overhead_s=self._overhead_s,
            steps=steps_of(order.choice),
            glimpse=accuracy - 0.05,
        )


def studied(runner=None, *, on=None, start=USUAL, seed=0, done=(), earlier=(), **settings):
    """A study that has run to its end on the runner's clock, and its findings."""
    runner = runner or MadeUp()
    usual = {"trials": 20, "budget": "1h", "target_latency": "20s", "fewest_steps": 100}
    settings = TuningSettings(**usual | settings)
    study = Study(on or ground(), start, settings, seed=seed, earlier=earlier)
    for trial in done:
        study.tell(trial)
    findings = conduct(study, runner, lambda: settings.budget_s - runner.spent_s, lambda _: None)
    return study, findings


def local_cluster(workers):
    return LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        processes=False,
        protocol="tcp",
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    )
