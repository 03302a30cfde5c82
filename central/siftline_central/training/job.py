"""Carrying out one training job against the store. The worker and the simulator both run this."""

import time
from collections import Counter

import numpy as np

from siftline_central.jobs import TrainJob
from siftline_central.store.database import Store
from siftline_central.store.history import Release, Trained
from siftline_central.training.retrain import train_release
from siftline_common.errors import InputError
from siftline_common.protocol.messages import Offer
from siftline_common.release.runtime import Model
from siftline_common.release.scoring import accuracy
from siftline_common.samples.codec import compress
from siftline_common.samples.readers import class_names
from siftline_common.schema import MAX_CLASSES, Array, Schema, sample_bytes

NEW_CLASS_SAMPLES = 3  # so that one mistyped label does not become a class
_TRAINING_BYTES = 1_000_000_000


def run_job(store: Store, job: TrainJob) -> Trained:
    began = time.perf_counter()
    layout = store.identity.layout
    index = store.samples.for_training()
    if job.base is None:
        classes, weights = class_names(index.labels), None
    else:
        classes = _grown(store.history.release(job.base).classes, index.labels)
        weights = store.history.weights(job.base)
    if len(classes) < 2:
        raise InputError(f"training needs labelled samples of two classes or more, not {classes}")

    position = {name: i for i, name in enumerate(classes)}
    targets = np.array([position.get(label, -1) for label in index.labels], np.int64)
    rows = np.flatnonzero(targets >= 0)
    rng = np.random.default_rng([job.seed, job.number])
    if len(rows) > (most := _TRAINING_BYTES // sample_bytes(layout)):
        rows = np.sort(rng.choice(rows, most, replace=False))
    onnx, weights = train_release(
        store.samples.inputs(index.positions[rows]),
        targets[rows],
        Schema(layout, classes),
        job.settings,
        number=job.number,
        seed=int(rng.integers(2**31)),
        weights=weights,
    )

    model, packed = Model(onnx), compress(onnx)
    audits = store.samples.for_measuring()
    measured = accuracy(
        model, store.samples.inputs(audits.positions), audits.labels, 2.0**audits.audit_levels
    )
    offer = Offer(job.number, model.digest, len(packed))
    seconds = time.perf_counter() - began
    release = Release(offer, classes, len(rows), seconds, len(audits.labels), measured)
    return Trained(release, packed, weights)


def _grown(classes: tuple[str, ...], labels: Array) -> tuple[str, ...]:
    """New classes are appended, so that a class keeps its position in every release."""
    counts = Counter(labels.tolist())
    new = [
        name for name, n in counts.most_common() if n >= NEW_CLASS_SAMPLES and name not in classes
    ]
    return (*classes, *new)[:MAX_CLASSES]
