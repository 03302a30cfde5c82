"""The stored samples that may teach: their classes, and synopses of them."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from siftline_central.jobs import TrainJob
from siftline_central.store.samples import SampleStore
from siftline_central.training.catalogue import Catalogue, list_samples
from siftline_central.training.portions import stopping_count
from siftline_common.errors import InputError
from siftline_common.learning.course import Course, Synopsis
from siftline_common.learning.synopses import load_drawer
from siftline_common.samples.labels import class_names, positions, respelled, usual_spellings
from siftline_common.schema import MAX_CLASSES, Array
from siftline_common.summaries.reservoirs import Arrivals

NEW_CLASS_SAMPLES = 3  # so that one mistyped label does not become a class
_LISTED, _LISTED_SYNOPSES = 200_000, 4


@dataclass(frozen=True)
class Verdict:
    """A concept that began at `position`, and the samples that were seen to agree with it."""

    position: int
    trusted: Array
    contradicted: Array
    moved: Array  # classes

    def spares(self, keys: Array, targets: Array, blind: Array) -> Array:
        """A class that is too rare to be examined is spared, unless it was seen to move."""
        rare = ~blind & ~np.isin(targets, self.moved)
        agrees = (keys >= self.position) | np.isin(keys, self.trusted) | rare
        return np.asarray(agrees & ~np.isin(keys, self.contradicted))


class Source:
    """Call `name_classes` first. `barred` are the positions of samples that must not teach."""

    def __init__(
        self,
        samples: SampleStore,
        job: TrainJob,
        fitting: int,
        barred: Array,
        rng: np.random.Generator,
    ) -> None:
        self._samples = samples
        self._job = job
        self.fitting = fitting  # how many samples one part may hold
        self._size = min(job.recipe.synopsis.size, fitting)
        self._barred = barred
        self._rng = rng
        self._draw = load_drawer(job.recipe.synopsis)
        self._targets: dict[str, int] = {}
        self._classes: tuple[str, ...] = ()
        self._change: Verdict | None = None
        self._drawn = 0
        self._site_weights = [(samples.from_site(site), w) for site, w in job.site_weights]
        self.last_position = samples.last_position()
        self.listed = self._list()

    def name_classes(self, known: tuple[str, ...], held_labels: Array) -> tuple[str, ...]:
        labels = self.listed.labels
        counts = np.bincount(self.listed.codes, minlength=len(labels)).tolist()
        taught = Counter(dict(zip(labels, counts, strict=True)))
        spelling = _one_spelling(taught + Counter(held_labels.tolist()), known)
        spelled: Counter[str] = Counter()
        for label, count in (+taught).items():
            spelled[spelling[label]] += count
        classes = _grown(known, spelled) if known else class_names(spelled)
        if len(classes) < 2:
            raise InputError(
                f"training needs labelled samples of two classes or more, not {classes}"
            )
        places = positions(spelling.values(), classes).tolist()
        self._classes, self._targets = classes, dict(zip(spelling, places, strict=True))
        self.listed = self._usable(self.listed)
        return classes

    def targets(self, labels: Array | list[str]) -> Array:
        """−1 for a label that is no class."""
        return np.array([self._targets.get(label, -1) for label in labels], np.int64)

    def heed(self, change: Verdict) -> int:
        """Leave out what the change puts in doubt, and return about how many samples that is."""
        before, self._change = self.listed.stands_for.sum(), change
        self.listed = self._usable(self.listed)
        return round(float(before - self.listed.stands_for.sum()))

    def course(self) -> Course:
        recipe, check = self._job.recipe, None
        if recipe.training.steps == "converge":
            check = self._read(min(self.fitting, stopping_count(len(self.listed.positions))))
            self._barred = np.concatenate([self._barred, check.keys])
            self.listed = self._usable(self.listed)
        fresh = recipe.synopsis.fresh and len(self.listed.positions) > self._size
        stored = round(self.listed.stands_for.sum())
        first = self._read(self._size)
        return Course(first, stored, (lambda: self._next() or first) if fresh else None, check)

    def _next(self) -> Synopsis | None:
        """None if all samples have been deleted since the training began."""
        with self._samples.snapshot():
            self._drawn += self._size
            if self._drawn > len(self.listed.positions) / 8 and (self.listed.stands_for > 1).any():
                self.listed, self._drawn = self._usable(self._list()), 0
            return self._read(self._size) if len(self.listed.positions) else None

    def _read(self, size: int) -> Synopsis:
        listed = self.listed
        targets = self.targets(listed.labels)[listed.codes]
        weights = listed.stands_for.copy()
        for name, weight in self._job.recipe.synopsis.named_weights.items():
            if name in self._classes:
                weights[targets == self._classes.index(name)] *= weight
        for sent, weight in self._site_weights:
            weights[np.isin(listed.positions, sent)] *= weight
        rows = self._draw(Arrivals(listed.positions, targets, weights), size, self._rng)
        keys = listed.positions[rows]
        if len(self._samples.present(keys)) < len(keys):
            left = np.isin(listed.positions, self._samples.present(listed.positions))
            self.listed = listed.take(left)
            if left.any():
                return self._read(size)
            rows, keys = rows[:0], keys[:0]
        return Synopsis(self._samples.inputs(keys), targets[rows], keys)

    def _list(self) -> Catalogue:
        listed = list_samples(self._samples, max(_LISTED, _LISTED_SYNOPSES * self._size), self._rng)
        return listed.take(~np.isin(listed.positions, self._barred))

    def _usable(self, listed: Catalogue) -> Catalogue:
        keys, targets = listed.positions, self.targets(listed.labels)[listed.codes]
        usable = (targets >= 0) & (keys <= self.last_position) & ~np.isin(keys, self._barred)
        if self._change:
            usable &= self._change.spares(keys, targets, listed.blind)
            older = keys < self._change.position
            listed = replace(listed, stands_for=np.where(older, 1, listed.stands_for))
        return listed.take(usable)


def _one_spelling(counts: Counter[str], known: tuple[str, ...]) -> dict[str, str]:
    spelled = dict(zip(counts, map(str, respelled(counts, known)), strict=True))
    usual = usual_spellings(Counter({k: n for k, n in counts.items() if spelled[k] not in known}))
    return {label: usual.get(name, name) for label, name in spelled.items()}


def _grown(classes: tuple[str, ...], counts: Counter[str]) -> tuple[str, ...]:
    """New classes are appended, so that a class keeps its position in every release."""
    new = [
        name for name, n in counts.most_common() if n >= NEW_CLASS_SAMPLES and name not in classes
    ]
    return (*classes, *new)[:MAX_CLASSES]
