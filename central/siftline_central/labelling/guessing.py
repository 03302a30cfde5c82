"""Keeping guesses and the queue's order up to date, a bounded batch at a time."""

import math
import time

import numpy as np

from siftline_central.labelling.ranking import rank, values
from siftline_central.store.database import Store
from siftline_central.store.guesses import REACH, Guess
from siftline_central.store.records import Release
from siftline_common.release.runtime import Model, ModelLoader
from siftline_common.samples.labels import positions, respelled
from siftline_common.schema import Array, sample_bytes
from siftline_common.summaries.points import project

QUEUED = 500
_CANDIDATES, _COVERED = 1000, 500
_BATCH_SAMPLES, _BATCH_BYTES, _BATCH_S, _FIRST_BATCH = 512, 8_000_000, 0.1, 8
_RELIST_S = 60.0  # labels move samples within reach that were not before
_RANK_EVERY_S = 1.0
_TRIM_EVERY = 1000  # guesses
_DOUBTED = 0.5  # how much likelier another class must be; less lists many that are merely hard
_REST, _LONG_REST = 2, 9  # times the work: for the queue, and for checking labels


def batch_limit(store: Store, most: int) -> int:
    return min(most, 1 + _BATCH_BYTES // sample_bytes(store.identity.layout))


class Guesser:
    """Unlabelled samples come before labelled ones, and later ones before earlier ones."""

    def __init__(self, store: Store, load_model: ModelLoader) -> None:
        self._store = store
        self._load_model = load_model
        self._release: Release | None = None
        self._model: Model | None = None
        self._lacking: dict[bool, list[int]] = {False: [], True: []}  # by whether labelled
        self._listed_to = self._listed_labels = 0
        self._listed_at = self._ranked_at = -math.inf
        self._ranked_for: object = None
        self._saved = self._untrimmed = 0
        self._batch = _FIRST_BATCH

    def step(self, now: float) -> float | None:
        """Returns how long to rest, or None if all is done."""
        began, store = time.perf_counter(), self._store
        release = self._list(now)
        labelled = not self._lacking[False]
        if guesses := bool(lacking := self._lacking[labelled]):
            self._guess(release, lacking)
            self._saved += not labelled
        state = release.number, self._saved, store.samples.labels_taken(), store.edits.latest()
        outdated = state != self._ranked_for
        if ranks := outdated and now >= self._ranked_at + _RANK_EVERY_S:
            self._rank(release)
            self._ranked_for, self._ranked_at = state, now
        if not (guesses or outdated):
            return None
        rest = _LONG_REST if labelled and not ranks else _REST
        return max(0.02, rest * (time.perf_counter() - began))

    def _list(self, now: float) -> Release:
        """The guesses are those of the best release so far, whether or not sites have it yet."""
        store, rollout = self._store, self._store.history.rollout()
        number, taken = rollout.candidate or rollout.current, store.samples.labels_taken()
        if self._release is None or self._release.number != number:
            self._release, self._model = store.history.release(number), None
            self._listed_at, self._listed_labels = -math.inf, -1
        if taken != self._listed_labels and now >= self._listed_at + _RELIST_S:
            self._lacking, self._listed_to = {False: [], True: []}, 0
            self._listed_at, self._listed_labels = now, taken
        if (last := store.samples.last_position()) > self._listed_to:
            for labelled, lacking in self._lacking.items():
                found = store.guesses.lacking(number, labelled, self._listed_to)
                lacking += (position for position in found if position <= last)
                del lacking[:-REACH]
            self._listed_to = last
        return self._release

    def _guess(self, release: Release, lacking: list[int]) -> None:
        store, batch = self._store, lacking[-self._batch :]
        del lacking[-len(batch) :]  # first, so that a batch that fails is passed over
        self._model = self._model or self._load_model(store.history.model(release.number))
        began = time.perf_counter()
        with store.samples.snapshot():
            index = store.samples.index(np.array(batch))
            inputs = store.samples.inputs(index.positions)
        probabilities, embeddings = self._model.run(inputs)
        guesses = _guesses(release, index.positions, index.labels, probabilities, embeddings)
        fitting = len(batch) * _BATCH_S / (time.perf_counter() - began)
        if len(batch) == self._batch:
            self._batch = max(1, int(min(fitting, batch_limit(store, _BATCH_SAMPLES))))
        with store.transaction:
            store.guesses.save(release.number, guesses)
        self._untrimmed += len(guesses)
        if self._untrimmed >= _TRIM_EVERY:
            self._untrimmed = 0
            if old := store.guesses.out_of_reach(False) + store.guesses.out_of_reach(True):
                with store.transaction:
                    store.guesses.forget(old)

    def _rank(self, release: Release) -> None:
        store = self._store
        with store.samples.snapshot():
            found = store.guesses.candidates(release.number, _CANDIDATES)
            unlearnt = store.edits.labelled_since(release.labels_taken, _COVERED)
            covered = store.guesses.points(release.number, unlearnt)
        order = rank(found.points, found.values, covered, QUEUED)
        if order:
            with store.transaction:
                store.guesses.set_queue(found.positions[order].tolist())


def _guesses(
    release: Release, keys: Array, labels: Array, probabilities: Array, embeddings: Array
) -> list[Guess]:
    points = [point.tobytes() for point in project(embeddings).astype("<f4")]
    known = np.isfinite(probabilities.sum(axis=1)) & (not release.blank)
    probabilities = np.where(known[:, None], probabilities, 0).astype(float)
    best, confidences = probabilities.argmax(axis=1), probabilities.max(axis=1)
    targets = positions(respelled(labels, release.classes), release.classes)
    doubts = confidences - probabilities[np.arange(len(keys)), np.maximum(targets, 0)]
    doubted, worth = (targets >= 0) & (doubts > _DOUBTED), values(probabilities)
    return [
        Guess(
            int(keys[row]),
            labels[row],
            release.classes[best[row]] if known[row] else None,
            confidences[row] if known[row] else None,
            worth[row],
            doubts[row] if doubted[row] else None,
            points[row],
        )
        for row in range(len(keys))
    ]
