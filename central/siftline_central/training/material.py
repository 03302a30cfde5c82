"""Which stored samples a job trains on, and which it measures on."""

from dataclasses import dataclass

import numpy as np

from siftline_central.jobs import TrainJob
from siftline_central.store.samples import Index, SampleStore
from siftline_central.training.concept import find_change
from siftline_central.training.source import Source, Verdict
from siftline_common.learning.course import Course, Synopsis
from siftline_common.release.runtime import Model
from siftline_common.schema import Array, Layout, sample_bytes
from siftline_common.summaries.points import project

_PART_BYTES = 500_000_000
_PAGE_BYTES = 4_000_000
_EXAMINED = 20_000  # for a change of concept


@dataclass(frozen=True)
class Part:
    index: Index
    inputs: Array
    targets: Array

    def take(self, rows: Array) -> "Part":
        return Part(self.index.take(rows), self.inputs[rows], self.targets[rows])

    @property
    def synopsis(self) -> Synopsis:
        return Synopsis(self.inputs, self.targets, self.index.positions)


@dataclass(frozen=True)
class Material:
    classes: tuple[str, ...]
    course: Course
    taught: Part  # the course's first synopsis
    measured: Part
    outdated: int  # samples that the present concept contradicts, or may
    changed_at: int  # the position of its first sample, or 0
    last_position: int


def gather(
    samples: SampleStore,
    layout: Layout,
    job: TrainJob,
    known: tuple[str, ...],
    serving: Model | None,
    rng: np.random.Generator,
) -> Material:
    """`known` are the classes of the newest release."""
    with samples.snapshot():
        fitting = max(2, _PART_BYTES // sample_bytes(layout))
        left_out = [samples.from_site(span.site, span.after, span.until) for span in job.left_out]
        held = samples.measuring()
        # An audit sample that was labelled for its answer is no longer a blind draw.
        chosen = np.isin(held.sites, job.lopsided) & ~held.labelled_here
        held = held.take(~chosen & ~np.isin(held.positions, np.concatenate([[], *left_out])))
        held = held.take(np.arange(len(held.positions))[-fitting:])
        source = Source(samples, job, fitting, np.concatenate([held.positions, *left_out]), rng)
        classes = source.name_classes(known, held.labels)

        held = held.take(source.targets(held.labels) >= 0)
        outdated = changed_at = 0
        if serving and (change := _find_change(samples, source, held, serving, job)):
            blind = np.ones(len(held.positions), bool)
            spared = change.spares(held.positions, source.targets(held.labels), blind)
            held, changed_at = held.take(spared), change.position
            outdated = source.heed(change) + int((~spared).sum())

        course = source.course()
        taught = Part(samples.index(course.first.keys), course.first.inputs, course.first.targets)
        measured = Part(held, samples.inputs(held.positions), source.targets(held.labels))
    return Material(classes, course, taught, measured, outdated, changed_at, source.last_position)


def _find_change(
    samples: SampleStore, source: Source, held: Index, serving: Model, job: TrainJob
) -> Verdict | None:
    """Among the latest samples and some older ones. A draw that favoured a class would look like
    a change."""
    keys, rng = source.listed.positions[source.listed.blind], np.random.default_rng(job.seed)
    if len(keys) > (most := min(_EXAMINED, source.fitting)):
        older, latest = np.split(keys, [-most // 2])
        keys = np.concatenate([rng.choice(older, most // 2, replace=False), latest])
    index = samples.index(np.union1d(keys, held.positions))
    # Or a teacher that differs from people could have the gate's own samples left out.
    index = index.take(~index.model_labelled)
    if not len(keys := index.positions):
        return None
    points, targets = _points(samples, keys, serving), source.targets(index.labels)
    found = find_change(points, targets, index.sites, index.ids, rng=rng, fleet=job.sites)
    if found is None:
        return None
    trusted, moved = found.trusted, np.unique(targets[~found.trusted])
    return Verdict(int(keys[found.row]), keys[trusted], keys[~trusted], moved)


def _points(samples: SampleStore, keys: Array, serving: Model) -> Array:
    """Page by page, as whole embeddings may take several times the samples' memory."""
    pages = np.array_split(keys, 1 + len(keys) * sample_bytes(serving.schema.layout) // _PAGE_BYTES)
    return np.concatenate([project(serving.run(samples.inputs(p))[1]) for p in pages if len(p)])
