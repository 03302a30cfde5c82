"""Which stored samples a job trains on, and which it measures on."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from siftline_central.jobs import TrainJob
from siftline_central.store.samples import Index, SampleStore
from siftline_central.training.concept import find_change
from siftline_common.errors import InputError
from siftline_common.metric import Metric
from siftline_common.release.runtime import Model
from siftline_common.samples.labels import class_names, positions, respelled, usual_spellings
from siftline_common.schema import MAX_CLASSES, Array, Layout, sample_bytes
from siftline_common.summaries.points import project

NEW_CLASS_SAMPLES = 3  # so that one mistyped label does not become a class
_TRAINING_BYTES = 1_000_000_000
_PAGE_BYTES = 4_000_000
_FEWEST_TO_SPARE = 20  # a smaller class needs every sample for learning
_MOST_HELD_OUT = 500
_FOR_FALSE_ALARMS = 3  # times as many, as a rate of one in a hundred takes hundreds to set


@dataclass(frozen=True)
class Part:
    index: Index
    inputs: Array
    targets: Array

    def take(self, rows: Array) -> "Part":
        return Part(self.index.take(rows), self.inputs[rows], self.targets[rows])


@dataclass(frozen=True)
class Material:
    classes: tuple[str, ...]
    taught: Part
    measured: Part
    outdated: int  # samples that the present concept contradicts
    changed_at: int  # the position of its first sample, or 0


def gather(
    samples: SampleStore,
    layout: Layout,
    job: TrainJob,
    known: tuple[str, ...],
    serving: Model | None,
    rng: np.random.Generator,
) -> Material:
    """`known` are the classes of the newest release."""
    index = samples.labelled()
    for span in job.left_out:
        within = (span.after < index.positions) & (index.positions <= span.until)
        index = index.take(~(within & (index.sites == span.site)))
    # An audit sample that was labelled for its answer is no longer a blind draw.
    chosen = np.isin(index.sites, job.lopsided) & ~index.labelled_here
    index = replace(
        index, labels=_one_spelling(index.labels, known), measuring=index.measuring & ~chosen
    )
    labels = index.labels[~index.measuring]
    classes = _grown(known, labels) if known else class_names(labels)
    if len(classes) < 2:
        raise InputError(f"training needs labelled samples of two classes or more, not {classes}")

    targets = positions(index.labels, classes)
    rows = np.flatnonzero((targets >= 0) & ~index.measuring)
    rows = rows[evenly(targets[rows], _TRAINING_BYTES // sample_bytes(layout), rng)]
    rows = np.union1d(rows, np.flatnonzero((targets >= 0) & index.measuring))
    index, targets = index.take(rows), targets[rows]
    trusted, changed_at = np.ones(len(rows), bool), 0
    if serving:
        points, fixed = _points(samples, index, serving), np.random.default_rng(job.seed)
        if found := find_change(
            points, targets, index.sites, index.ids, rng=fixed, fleet=job.sites
        ):
            trusted, changed_at = found.trusted, int(index.positions[found.row])

    def part(chosen: Array) -> Part:
        return Part(index.take(chosen), samples.inputs(index.positions[chosen]), targets[chosen])

    taught, measured = part(trusted & ~index.measuring), part(trusted & index.measuring)
    return Material(classes, taught, measured, int((~trusted).sum()), changed_at)


def evenly(targets: Array, most: int, rng: np.random.Generator) -> Array:
    """At most `most` rows, in order. Small classes stay whole, and large ones are thinned."""
    if len(targets) <= most:
        return np.arange(len(targets))
    return np.sort(np.argsort(_places(targets, rng), kind="stable")[:most])


def hold_out(labels: Array, share: float, metric: Metric, rng: np.random.Generator) -> Array:
    """Which of a project's first samples only measure: the same part of each class."""
    targets = positions(labels, class_names(labels))
    counts = np.bincount(targets + 1)[targets + 1]
    share = min(share, _MOST_HELD_OUT / len(labels))
    shares = np.full(len(labels), share)
    if metric.name == "recall":
        shares[labels != metric.of] = min(_FOR_FALSE_ALARMS * share, 0.5)
    spare = (targets >= 0) & (counts >= _FEWEST_TO_SPARE)
    return np.asarray(spare & (_places(targets + 1, rng) < np.round(shares * counts)))


def _places(targets: Array, rng: np.random.Generator) -> Array:
    """Each row's place in a random order of its class."""
    order = np.lexsort((rng.random(len(targets)), targets))
    places = np.empty(len(targets), np.int64)
    places[order] = np.arange(len(targets)) - np.searchsorted(targets[order], targets[order])
    return places


def _points(samples: SampleStore, index: Index, serving: Model) -> Array:
    """Page by page, as whole embeddings may take several times the samples' memory."""
    size_bytes = len(index.positions) * sample_bytes(serving.schema.layout)
    pages = np.array_split(index.positions, 1 + size_bytes // _PAGE_BYTES)
    return np.concatenate([project(serving.run(samples.inputs(p))[1]) for p in pages if len(p)])


def _one_spelling(labels: Array, known: tuple[str, ...]) -> Array:
    spelled = respelled(labels, known)
    usual = usual_spellings(Counter(label for label in spelled if label and label not in known))
    return np.array([label and usual.get(label, label) for label in spelled], object)


def _grown(classes: tuple[str, ...], labels: Array) -> tuple[str, ...]:
    """New classes are appended, so that a class keeps its position in every release."""
    counts = Counter(labels.tolist())
    new = [
        name for name, n in counts.most_common() if n >= NEW_CLASS_SAMPLES and name not in classes
    ]
    return (*classes, *new)[:MAX_CLASSES]
