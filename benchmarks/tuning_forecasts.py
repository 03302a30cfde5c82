"""What a study predicts of its top three, against what their deployments measure.

A real project, the coordinator's own study job with its trial worker, and then the retrain that
`deploy` starts: from the store to a rounded, exported and measured release.
"""

import tempfile
from contextlib import closing
from pathlib import Path
from statistics import median

import click
import numpy as np
from msgspec.structs import replace
from tuning_clock import cpu_clock
from tuning_grounds import POOL_SAMPLES, recipe_for, settings_for, training_part

from siftline_central.config import ProjectSettings, RetrainingSettings
from siftline_central.jobs import TuneJob, plan_job
from siftline_central.project import create_project
from siftline_central.store import database
from siftline_central.training.job import run_job
from siftline_central.training.study_job import run_study
from siftline_central.tuning.settings import TuningSettings

_RANGES = ("synopsis", "depth", "width", "keep")


def forecast_figures(data: Path, name: str, seeds: range, trials: int) -> dict[str, float]:
    """Each error is the worst of the three candidates, as a median and a maximum over the seeds."""
    with cpu_clock():
        worst = [_errors(data, name, seed, trials).max(axis=0) for seed in seeds]
    figures = {}
    for key, errors in zip(("time_error", "accuracy_error"), np.transpose(worst), strict=True):
        figures |= {key: float(median(errors)), f"{key}_worst": float(max(errors))}
    return figures


def _errors(data: Path, name: str, seed: int, trials: int) -> np.ndarray:
    """For each candidate: of time, as a part of what was measured, and of accuracy, in points."""
    samples, recipe, errors = training_part(data, name), recipe_for(name), []
    rows = np.sort(np.random.default_rng(seed).permutation(len(samples))[:POOL_SAMPLES])
    ranges = {key: getattr(settings_for(name), key) for key in _RANGES}
    settings = ProjectSettings(
        retraining=RetrainingSettings(seed=seed),
        synopsis=recipe.synopsis,
        training=recipe.training,
        # The default floor and target, and enough steps that learning is much of a retrain's time.
        tuning=TuningSettings(
            trials=trials, budget="1h", epochs="1..10", fewest_steps=100, **ranges
        ),
    )
    with tempfile.TemporaryDirectory() as folder:
        create_project(Path(folder), samples.take(rows), settings, wall=0)
        with closing(database.Store(Path(folder) / database.FILE)) as store:
            job = plan_job(settings, number=2, base=1)
            studied = run_study(store, TuneJob(1, job, settings.tuning), lambda event: None)
            for each in studied.findings.top:
                release = run_job(store, replace(job, recipe=each.choice.apply(job.recipe))).release
                seconds, accuracy = release.train_seconds, release.score
                errors.append([each.seconds / seconds - 1, 100 * (each.accuracy - accuracy)])
                click.echo(
                    f"{name:<6} seed {seed}  predicted {each.accuracy:.1%} in {each.seconds:.2f} s"
                    f"   measured {accuracy:.1%} in {seconds:.2f} s   {each.choice.describe()}"
                )
    return np.abs(errors)
