"""Carrying out one study against the store."""

import time
from collections.abc import Callable

import numpy as np
from msgspec.structs import replace

from siftline_central.jobs import Studied, TrainJob, TrialEnded, TuneJob
from siftline_central.store.database import Store
from siftline_central.training.evidence import sample_weights
from siftline_central.training.job import run_job
from siftline_central.training.learners import learner_for
from siftline_central.training.material import gather
from siftline_central.tuning.records import Candidate, Findings
from siftline_central.tuning.score import score_for
from siftline_central.tuning.search import search
from siftline_central.tuning.trials import Ground
from siftline_common.errors import SiftlineError
from siftline_common.learning.settings import Recipe
from siftline_common.schema import Schema

_POOL = 200_000
_FEWEST_CHECKED = 10
_REHEARSALS = 3  # after the search


def run_study(store: Store, job: TuneJob, hear: Callable[[TrialEnded], None]) -> Studied:
    began, retrain, studies = time.perf_counter(), job.retrain, store.studies
    assert retrain.base is not None
    recipe = retrain.recipe
    if recipe.training.flips == "auto":
        flips = store.history.release(retrain.base).flips.used
        recipe = replace(recipe, training=replace(recipe.training, flips=flips))
    ground = _ground(store, retrain, retrain.base)
    left_s = job.tuning.budget_s - (time.perf_counter() - began) - _REHEARSALS * ground.overhead_s
    earlier = (studies.trials(each.number) for each in studies.all() if each.number < job.study)
    findings = search(
        ground,
        recipe,
        replace(job.tuning, budget=f"{max(left_s, job.tuning.budget_s / 4):.3f}s"),
        done=studies.trials(job.study),
        earlier=next(filter(None, earlier), []),
        seed=retrain.seed + job.study,
        hear=lambda trial: hear(TrialEnded(trial)),
    )
    return Studied(_rehearsed(findings, store, job, ground.overhead_s))


def _ground(store: Store, job: TrainJob, base: int) -> Ground:
    history, layout, recipe = store.history, store.identity.layout, job.recipe
    everything = replace(
        recipe,
        synopsis=replace(recipe.synopsis, size=_POOL),
        training=replace(recipe.training, steps=1),
    )
    material = gather(
        store.samples,
        layout,
        replace(job, recipe=everything),
        history.newest().classes,
        learner_for(recipe, store.folder).load(history.model(base)),
        np.random.default_rng(job.seed),
    )
    if (count := len(material.measured.targets)) < _FEWEST_CHECKED:
        raise SiftlineError(
            f"the tuner judges by held-out and audit samples with labels; it needs "
            f"{_FEWEST_CHECKED}, and there are {count}"
        )
    return Ground(
        Schema(layout, material.classes),
        material.course.first,
        material.course.stored,
        material.measured.synopsis,
        sample_weights(material.measured.index),
        history.release(base).metric if job.metric.name == "auto" else job.metric,
        history.weights(base),
        store.folder,
        _overhead_s(store, job, recipe),
    )


def _overhead_s(store: Store, job: TrainJob, recipe: Recipe) -> float:
    """What a retrain takes besides learning, found by making a release in one step."""
    brief = replace(recipe, training=replace(recipe.training, steps=1))
    release = run_job(store, replace(job, recipe=brief)).release
    return release.train_seconds - release.learn_seconds


def _rehearsed(findings: Findings, store: Store, job: TuneJob, assumed_s: float) -> Findings:
    """Rounding, checking and measuring take longer for a larger network."""
    score, timed = score_for(job.tuning), {}
    for each in findings.top:
        recipe = each.choice.apply(job.retrain.recipe)
        seconds = each.seconds - assumed_s + _overhead_s(store, job.retrain, recipe)
        worth = float(score(np.array(each.accuracy), np.array(seconds)))
        timed[each.choice] = replace(each, seconds=seconds, score=worth)

    def mended(candidate: Candidate) -> Candidate:
        return timed.get(candidate.choice, candidate)

    top = sorted(timed.values(), key=lambda each: -each.score)
    incumbent = findings.incumbent and mended(findings.incumbent)
    return Findings(
        tuple(top),
        tuple(sorted(map(mended, findings.front), key=lambda each: each.seconds)),
        incumbent,
        findings.improves and (incumbent is None or top[0].score > incumbent.score),
    )
