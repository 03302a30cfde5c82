"""Running a study to its end, within its budget."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager

from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

from siftline_central.tuning.cluster import connect
from siftline_central.tuning.records import Findings, Trial
from siftline_central.tuning.runners import LocalRunner, Runner
from siftline_central.tuning.settings import TuningSettings
from siftline_central.tuning.study import Study
from siftline_central.tuning.trials import Ground
from siftline_common.errors import InputError
from siftline_common.learning.settings import Recipe


def search(
    ground: Ground,
    recipe: Recipe,
    settings: TuningSettings,
    *,
    done: Sequence[Trial] = (),
    earlier: Sequence[Trial] = (),
    seed: int = 0,
    hear: Callable[[Trial], None] = lambda trial: None,
) -> Findings:
    """`done` are this study's trials from before a crash, and `earlier` the last study's.

    `hear` gets each new trial as it ends, and may end the search by raising.
    """
    began = time.monotonic()
    check, classes = ground.check, ground.schema.classes
    if len(ground.pool) < 2:
        raise InputError("tuning needs labelled samples to train on")
    if ground.metric.measure(classes, check.targets, check.targets, ground.check_weights) is None:
        raise InputError(f"tuning needs held-out samples that can tell the {ground.metric.title}")
    study = Study(ground, recipe, settings, seed=seed, earlier=earlier)
    for trial in done:
        study.tell(trial)
    with _runner(ground, recipe, settings.cluster) as runner:
        spent_s = sum(trial.wall_s for trial in done) / runner.slots
        ends = began + settings.budget_s - spent_s
        return conduct(study, runner, lambda: ends - time.monotonic(), hear)


def conduct(
    study: Study, runner: Runner, left_s: Callable[[], float], hear: Callable[[Trial], None]
) -> Findings:
    """Keep `runner` busy until `study` asks for no more."""
    running = 0
    # The matrices are tiny, and spinning BLAS threads would slow the trials that are being timed.
    with threadpool_limits(1, "blas"):
        while True:
            while running < runner.slots and (order := study.ask(left_s())):
                runner.start(order)
                running += 1
            if not running:
                return study.findings()
            trial = runner.wait()
            running -= 1
            study.tell(trial)
            hear(trial)


@contextmanager
def _runner(ground: Ground, recipe: Recipe, cluster: str) -> Iterator[Runner]:
    if not cluster:
        with closing(LocalRunner(ground, recipe)) as runner:
            yield runner
        return
    with connect(cluster) as client:
        from siftline_central.tuning.spread import ClusterRunner  # Dask is an extra

        yield ClusterRunner(client, ground, recipe)
