"""Carrying out one training job against the store."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable

import numpy as np
from msgspec.structs import replace

from siftline_central.decisions.fidelity import choose_fidelity, trial_rows
from siftline_central.federation.merge import Merge
from siftline_central.jobs import Progressed, TrainJob
from siftline_central.store.database import Store
from siftline_central.store.records import Concept, Flips, Point, Release, Trained
from siftline_central.training.augmentation import flips_help
from siftline_central.training.blank import first_views
from siftline_central.training.evidence import measure
from siftline_central.training.learners import learner_for
from siftline_central.training.material import Part, gather
from siftline_central.training.packages import make_packages
from siftline_central.training.thresholds import find_offsets
from siftline_common.errors import InputError
from siftline_common.learning.course import Progress
from siftline_common.metric import Metric
from siftline_common.protocol.messages import Offer
from siftline_common.release.manifest import Conduct
from siftline_common.release.runtime import Model
from siftline_common.schema import Array, Schema
from siftline_common.site_settings import LOSSLESS
from siftline_common.summaries.views import fit_views

_FEW = 30  # samples of a class; with fewer, too few are held out for it to veto flips
_TELLING = 500  # samples, to tell whether the classes are skewed
_MOST_POINTS = 100


def run_job(
    store: Store, job: TrainJob, hear: Callable[[Progressed], None] = lambda _: None
) -> Trained:
    began, curve, sites = time.perf_counter(), _Curve(job.number, hear), store.sites.all()
    layout, history = store.identity.layout, store.history
    labels_taken = store.samples.labels_taken()
    base = None if job.base is None else history.release(job.base)
    served = history.model(base.number) if base else b""
    loader = learner_for(job.recipe, store.folder)
    serving = loader.load(served) if base else None
    rng = np.random.default_rng([job.seed, job.number])
    known = history.newest().classes if base else job.classes
    merge = Merge(store, job, base, rng) if base and job.gathered and not base.blank else None
    embedder = None if base and base.blank else serving  # for finding a change of concept
    material = gather(store.samples, layout, job, merge.classes if merge else known, embedder, rng)
    instead = functools.partial(merge.learn, material.classes) if merge else None

    taught, schema = material.taught, Schema(layout, material.classes)
    counts = np.bincount(taught.targets)
    if base and base.blank and np.count_nonzero(counts) < 2:
        raise InputError("the first training needs labelled samples of two classes or more")
    metric = _metric(job, base, counts)
    metric.check(material.classes)
    seed = int(rng.integers(2**31))
    flips = _flips(job, base, taught, schema, seed)
    concept = base.concept if base else Concept()
    if material.changed_at > concept.known_at:
        concept = Concept(job.number, material.last_position)
    views = serving.conduct.views if serving else fit_views(layout, taught.inputs)
    if base and not base.training_samples:
        views = first_views(store, taught.inputs)
    recipe = replace(job.recipe, training=replace(job.recipe.training, flips=flips.used))
    learning_began = time.perf_counter()
    learnt = learner_for(recipe, store.folder).learn(
        dataclasses.replace(material.course, instead=instead),
        schema,
        seed=seed,
        weights=history.weights(base.number) if base else None,
        watcher=curve.add,
    )
    learn_seconds = time.perf_counter() - learning_began
    merged = merge.merged if merge else None
    conduct = Conduct(metric, views=views, concept=concept.release)
    if metric.name != "accuracy":
        plain = loader.load(learnt.release(job.number))
        unseen = merged.private_classes if merged else ()
        conduct = replace(conduct, offsets=find_offsets(plain, metric, material, rng, unseen))
    onnx = learnt.release(job.number, conduct)
    model = loader.load(onnx)

    fidelity = _fidelity(job, model, taught, rng)
    packages, files = make_packages(history, base, served, onnx)
    score, evidence = measure(model, serving or model, material, rng)
    release = Release(
        offer=Offer(job.number, model.digest, packages),
        base=job.base,
        classes=material.classes,
        metric=metric,
        fidelity=fidelity,
        flips=flips,
        concept=concept,
        training_samples=material.course.stored,
        outdated_samples=material.outdated,
        labels_taken=labels_taken,
        train_seconds=time.perf_counter() - began,
        learn_seconds=learn_seconds,
        curve=curve.points,
        uplink_bytes=sum(site.uplink_bytes for site in sites),
        downlink_bytes=sum(site.downlink_bytes for site in sites),
        tuned=job.tuned,
        score=score,
        scored_on=len(material.measured.targets),
        evidence=evidence,
        merged=merged,
    )
    return Trained(release, learnt.weights(), files, merge.moments if merge else b"")


class _Curve:
    """A long training keeps every other point whenever it has too many."""

    def __init__(self, release: int, hear: Callable[[Progressed], None]) -> None:
        self.points: tuple[Point, ...] = ()
        self._tell: Callable[[], None] = lambda: hear(Progressed(release, self.points))
        self._tell()  # or the curve of a failed attempt at this release would stand

    def add(self, progress: Progress) -> None:
        loss = progress.loss if math.isfinite(progress.loss) else None
        point = Point(progress.done, progress.epochs, progress.seconds, loss, progress.accuracy)
        self.points = (*self.points[:: 2 if len(self.points) >= _MOST_POINTS else 1], point)
        self._tell()


def _metric(job: TrainJob, base: Release | None, counts: Array) -> Metric:
    """What "auto" means is decided again until a release has had enough samples to tell."""
    if base is None or job.metric.name != "auto":
        return job.metric
    undecided = base.training_samples < _TELLING and len(counts)
    return job.metric.resolved(counts) if undecided else base.metric


def _fidelity(job: TrainJob, model: Model, taught: Part, rng: np.random.Generator) -> str:
    exact = np.flatnonzero(taught.index.lossless)
    if job.bytes_per_seen is None or not len(exact):
        return LOSSLESS
    trial = taught.take(exact[trial_rows(taught.targets[exact], model.schema.layout, rng)])
    return choose_fidelity(model, trial.inputs, trial.targets, job.bytes_per_seen)


def _flips(job: TrainJob, base: Release | None, taught: Part, schema: Schema, seed: int) -> Flips:
    """The test costs a short training, so it waits for the store to double or a class to come."""
    if job.recipe.training.flips != "auto":
        return Flips(job.recipe.training.flips)
    if not job.recipe.model.built_in:
        return Flips(False)
    counts = np.bincount(taught.targets, minlength=len(schema.classes))
    classes = int((counts >= _FEW).sum())
    last = base.flips if base else Flips(False)
    if counts.sum() < 2 * last.judged_on and not (last.used and classes > last.classes):
        return last
    helps = flips_help(taught.inputs, taught.targets, schema, job.recipe, seed)
    return Flips(helps, int(counts.sum()), classes)
