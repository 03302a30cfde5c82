"""Carrying out one training job against the store. The worker and the simulator both run this."""

import time

import numpy as np
from msgspec.structs import replace

from siftline_central.decisions.fidelity import choose_fidelity, trial_rows
from siftline_central.jobs import JobFailed, JobResult, TrainJob
from siftline_central.store.database import Store
from siftline_central.store.history import History
from siftline_central.store.records import Concept, Flips, Release, Trained
from siftline_central.training.augmentation import flips_help
from siftline_central.training.evidence import measure
from siftline_central.training.material import Part, gather
from siftline_central.training.patches import make_patch
from siftline_central.training.retrain import train_release
from siftline_central.training.thresholds import find_offsets
from siftline_common.compression import compress
from siftline_common.errors import ReleaseError
from siftline_common.protocol.messages import Offer, Package, tag_of
from siftline_common.release.manifest import Conduct
from siftline_common.release.patch import extended
from siftline_common.release.runtime import Model
from siftline_common.schema import Schema
from siftline_common.site_settings import LOSSLESS
from siftline_common.summaries.views import fit_views

_MOST_PACKAGES = 6
_FEW = 30  # samples of a class; with fewer, too few are held out for it to veto flips


def attempt_job(store: Store, job: TrainJob) -> JobResult:
    try:
        return run_job(store, job)
    except ReleaseError as error:
        return JobFailed(str(error), unfit=True)


def run_job(store: Store, job: TrainJob) -> Trained:
    began = time.perf_counter()
    layout, history = store.identity.layout, store.history
    labels_taken = store.samples.labels_taken()
    base = None if job.base is None else history.release(job.base)
    served = history.model(base.number) if base else b""
    serving = Model(served) if base else None
    rng = np.random.default_rng([job.seed, job.number])
    known = history.newest().classes if base else ()
    material = gather(store.samples, layout, job, known, serving, rng)

    taught, schema = material.taught, Schema(layout, material.classes)
    metric = base.metric if base and job.metric.name == "auto" else job.metric
    metric.check(material.classes)
    seed = int(rng.integers(2**31))
    flips = _flips(job, base, taught, schema, seed)
    concept = base.concept if base else Concept()
    if material.changed_at > concept.known_at:
        concept = Concept(job.number, int(taught.index.positions[-1]))
    views = serving.conduct.views if serving else fit_views(layout, taught.inputs)
    onnx, weights = train_release(
        taught.inputs,
        taught.targets,
        schema,
        replace(job.settings, flips=flips.used),
        number=job.number,
        seed=seed,
        weights=history.weights(base.number) if base else None,
        conduct=Conduct(metric, views=views, concept=concept.release),
        find_offsets=None
        if metric.name == "accuracy"
        else lambda plain: find_offsets(plain, metric, material, rng),
    )
    model = Model(onnx)

    fidelity = LOSSLESS
    exact = np.flatnonzero(taught.index.lossless)
    if job.bytes_per_seen is not None and len(exact):
        trial = taught.take(exact[trial_rows(taught.targets[exact], layout, rng)])
        fidelity = choose_fidelity(model, trial.inputs, trial.targets, job.bytes_per_seen)

    contents = _packages(history, base, served, onnx)
    packages = [Package(tag, tag_of(content), len(content)) for tag, content in contents.items()]
    score, evidence = measure(model, serving or model, material, rng)
    release = Release(
        offer=Offer(job.number, model.digest, packages),
        base=job.base,
        classes=material.classes,
        metric=metric,
        fidelity=fidelity,
        flips=flips,
        concept=concept,
        training_samples=len(taught.targets),
        outdated_samples=material.outdated,
        labels_taken=labels_taken,
        train_seconds=time.perf_counter() - began,
        score=score,
        scored_on=len(material.measured.targets),
        evidence=evidence,
    )
    return Trained(release, compress(onnx), weights, list(contents.values()))


def _flips(job: TrainJob, base: Release | None, taught: Part, schema: Schema, seed: int) -> Flips:
    """The test costs a short training, so it waits for the store to double or a class to come."""
    if job.settings.flips != "auto":
        return Flips(job.settings.flips)
    counts = np.bincount(taught.targets, minlength=len(schema.classes))
    classes = int((counts >= _FEW).sum())
    last = base.flips if base else Flips(False)
    if counts.sum() < 2 * last.judged_on and not (last.used and classes > last.classes):
        return last
    helps = flips_help(taught.inputs, taught.targets, schema, job.settings, seed)
    return Flips(helps, int(counts.sum()), classes)


def _packages(
    history: History, base: Release | None, served: bytes, onnx: bytes
) -> dict[bytes, bytes]:
    """The whole model, and by base the chains of patches that are smaller, the shortest first."""
    packages = {b"": extended(None, make_patch(None, onnx))}
    if base is None:
        return packages
    patch = make_patch(served, onnx)
    chains = {tag_of(base.offer.digest): extended(None, patch)}
    for earlier in base.offer.packages[1 : _MOST_PACKAGES - 1]:
        chains[earlier.base] = extended(history.package(earlier.tag), patch)
    return packages | {
        tag: chain for tag, chain in chains.items() if len(chain) < len(packages[b""])
    }
