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
from siftline_central.tuning.records import Candidate, Choice, Findings
from siftline_central.tuning.score import score_for
from siftline_central.tuning.search import search
from siftline_central.tuning.study import pareto_front
from siftline_central.tuning.trials import Ground
from siftline_common.errors import ReleaseError, SiftlineError
from siftline_common.learning.settings import Recipe
from siftline_common.schema import Schema

_POOL = 200_000
_FEWEST_CHECKED = 10
_REHEARSALS = 4  # after the search: the top three, and the present recipe


def run_study(store: Store, job: TuneJob, hear: Callable[[TrialEnded], None]) -> Studied:
    began, retrain, studies = time.perf_counter(), job.retrain, store.studies
    assert retrain.base is not None
    recipe = retrain.recipe
    if recipe.training.flips == "auto":
        flips = store.history.release(retrain.base).flips.used
        recipe = replace(recipe, training=replace(recipe.training, flips=flips))
    ground = _ground(store, retrain, retrain.base)
    left_s = job.tuning.budget_s - (time.perf_counter() - began)
    rehearsals_s = _REHEARSALS * ground.overhead_s
    rehearse = rehearsals_s < left_s / 2
    if (left_s := left_s - rehearse * rehearsals_s) < 0.01:
        raise SiftlineError("preparing the trials took all of tuning.budget")
    earlier = (studies.trials(each.number) for each in studies.all() if each.number < job.study)
    findings = search(
        ground,
        recipe,
        replace(job.tuning, budget=f"{left_s:.3f}s"),
        done=studies.trials(job.study),
        earlier=next(filter(None, earlier), []),
        seed=retrain.seed + job.study,
        hear=lambda trial: hear(TrialEnded(trial)),
    )
    return Studied(_rehearsed(findings, store, job, ground.overhead_s) if rehearse else findings)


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
    """Rounding, checking and measuring take longer for a larger network. A candidate that cannot
    be made into a release drops out."""
    score, present = score_for(job.tuning), findings.incumbent
    overheads_s: dict[Choice, float] = {}
    unfit: set[Choice] = set()
    for choice in dict.fromkeys(each.choice for each in (*findings.top, present) if each):
        try:
            overheads_s[choice] = _overhead_s(store, job.retrain, choice.apply(job.retrain.recipe))
        except ReleaseError:
            unfit.add(choice)
    usual_s = overheads_s.get(present.choice, assumed_s) if present else assumed_s

    def mended(each: Candidate) -> Candidate:
        seconds = each.seconds - assumed_s + overheads_s.get(each.choice, usual_s)
        worth = float(score(np.array(each.accuracy), np.array(seconds)))
        return replace(each, seconds=seconds, score=worth)

    top, front = (
        [mended(each) for each in candidates if each.choice not in unfit]
        for candidates in (findings.top, findings.front)
    )
    top.sort(key=lambda each: -each.score)
    present = present and mended(present)
    improves = findings.improves and findings.top[0].choice not in unfit
    improves = improves and (present is None or top[0].score > present.score)
    return Findings(tuple(top), pareto_front(front), present, improves)
