"""Carrying out one training job against the store. The worker and the simulator both run this."""

import time
from collections import Counter

import numpy as np
from msgspec.structs import replace

from siftline_central.decisions.fidelity import choose_fidelity, trial_rows
from siftline_central.decisions.worth import hoped_gain
from siftline_central.jobs import TrainJob
from siftline_central.store.database import Store
from siftline_central.store.history import Flips, History, Release, Trained
from siftline_central.training.augmentation import flips_help
from siftline_central.training.patches import make_patch
from siftline_central.training.retrain import train_release
from siftline_common.compression import compress
from siftline_common.errors import InputError
from siftline_common.protocol.messages import Offer, Package, tag_of
from siftline_common.release.patch import extended
from siftline_common.release.runtime import Model
from siftline_common.release.scoring import answers
from siftline_common.samples.readers import class_names
from siftline_common.schema import MAX_CLASSES, Array, Schema, sample_bytes
from siftline_common.site_settings import LOSSLESS

NEW_CLASS_SAMPLES = 3  # so that one mistyped label does not become a class
_MOST_PACKAGES = 6
_TRAINING_BYTES = 1_000_000_000


def run_job(store: Store, job: TrainJob) -> Trained:
    began = time.perf_counter()
    layout, history = store.identity.layout, store.history
    index = store.samples.for_training()
    base = None if job.base is None else history.release(job.base)
    classes = _grown(base.classes, index.labels) if base else class_names(index.labels)
    if len(classes) < 2:
        raise InputError(f"training needs labelled samples of two classes or more, not {classes}")

    position = {name: i for i, name in enumerate(classes)}
    targets = np.array([position.get(label, -1) for label in index.labels], np.int64)
    rows = np.flatnonzero(targets >= 0)
    rng = np.random.default_rng([job.seed, job.number])
    if len(rows) > (most := _TRAINING_BYTES // sample_bytes(layout)):
        rows = np.sort(rng.choice(rows, most, replace=False))
    inputs, targets = store.samples.inputs(index.positions[rows]), targets[rows]
    schema, seed = Schema(layout, classes), int(rng.integers(2**31))
    flips = base.flips if base else Flips(False)
    if job.settings.flips != "auto":
        flips = Flips(job.settings.flips)
    elif len(rows) >= 2 * flips.judged_on:  # it costs a short training, so not every time
        flips = Flips(flips_help(inputs, targets, schema, job.settings, seed), len(rows))
    onnx, weights = train_release(
        inputs,
        targets,
        schema,
        replace(job.settings, flips=flips.used),
        number=job.number,
        seed=seed,
        weights=history.weights(base.number) if base else None,
    )
    model = Model(onnx)

    fidelity = LOSSLESS
    exact = np.flatnonzero(index.lossless[rows])
    if job.bytes_per_seen is not None and len(exact):
        trial = exact[trial_rows(targets[exact], layout, rng)]
        fidelity = choose_fidelity(model, inputs[trial], targets[trial], job.bytes_per_seen)

    served = history.model(base.number) if base else b""
    contents = _packages(history, base, served, onnx)
    packages = [Package(tag, tag_of(content), len(content)) for tag, content in contents.items()]

    audits = store.samples.for_measuring()
    weighing = 2.0**audits.audit_levels
    audited = store.samples.inputs(audits.positions)
    right = _right(model, audited, audits.labels)
    recent = audits.releases >= (job.base or 0)  # older traffic would dilute a gain on new drift
    served_right = _right(Model(served), audited[recent], audits.labels[recent]) if base else right
    release = Release(
        offer=Offer(job.number, model.digest, packages),
        classes=classes,
        fidelity=fidelity,
        flips=flips,
        training_samples=len(rows),
        train_seconds=time.perf_counter() - began,
        audit_samples=len(right),
        audit_accuracy=float(np.average(right, weights=weighing)) if len(right) else None,
        hoped_gain=hoped_gain(served_right, right[recent], weighing[recent]),
    )
    return Trained(release, compress(onnx), weights, list(contents.values()))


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


def _grown(classes: tuple[str, ...], labels: Array) -> tuple[str, ...]:
    """New classes are appended, so that a class keeps its position in every release."""
    counts = Counter(labels.tolist())
    new = [
        name for name, n in counts.most_common() if n >= NEW_CLASS_SAMPLES and name not in classes
    ]
    return (*classes, *new)[:MAX_CLASSES]


def _right(model: Model, inputs: Array, labels: Array) -> Array:
    return np.asarray(answers(model, inputs) == labels) if len(inputs) else np.zeros(0, bool)
