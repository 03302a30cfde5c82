"""Teaching the head from a site's labels, and testing it on each one first.

A label that comes late tests the answer that the head gave when the sample came. By then the head
has seen the sample's neighbours in time, so a fresh answer would flatter it.
"""

import hashlib
import logging
import sqlite3
from collections.abc import Sequence

import numpy as np

from siftline_common.errors import InputError
from siftline_common.learning.linear import saving
from siftline_common.learning.linear.learner import Learner
from siftline_common.learning.linear.settings import LinearSettings
from siftline_common.release.manifest import known_input
from siftline_common.release.runtime import Model
from siftline_common.samples.labels import UNKNOWN_CLASS, positions, respelled
from siftline_common.schema import Array, from_bytes
from siftline_edge.local_head.contest import Contest
from siftline_edge.local_head.head import SPARE_CLASSES, Head, Lens, readings
from siftline_edge.local_head.storage import REMEMBERED, Record, Storage
from siftline_edge.predictor import Observed
from siftline_edge.state import Counters
from siftline_edge.window import Waiting

log = logging.getLogger(__name__)
_SETTINGS = LinearSettings(C=0.005, size=16, half_life=64)
_REHEARSALS = 6  # remembered labels that are learnt again with each new one
_PAGE = 16
_MOST_LABELS = 256  # of one batch; the latest count
_SAVED_EVERY = REMEMBERED // 2


class Tutor:
    """The head of one release. It goes on from what is on disk, if that is for this embedding."""

    def __init__(self, database: sqlite3.Connection, counters: Counters, model: Model) -> None:
        self.model = model
        self._counters = counters
        self._storage = storage = Storage(database)
        classes = model.schema.classes
        known = readings(*model.run(known_input(model.schema.layout)))[0]
        embedding = hashlib.sha256(
            known[len(classes) :].tobytes() + repr(classes).encode()
        ).digest()
        record = storage.record()
        if record is None or record.embedding != embedding:
            storage.clear()
            record = Record(embedding, model.digest, classes)
        if record.release != model.digest:
            record.release, record.contest = model.digest, Contest()
        storage.save_record(record)
        self._record = record
        self._readings, self._targets = storage.remembered(len(known))
        self._saved_at, saved = storage.weights()
        try:
            self._learner = saving.decode(saved)[0]
        except InputError:  # there are none yet, or they are damaged
            columns = len(classes) + SPARE_CLASSES
            self._learner = Learner("pac", _SETTINGS, len(known), columns, 0)
            self._saved_at = 0
        self._head: Head | None = None
        if record.labels:
            self._study(min(record.labels - self._saved_at, len(self._targets)))

    @property
    def answering(self) -> Head | None:
        return self._head if self._record.contest.won else None

    def observe(self, seen: Observed, probabilities: Array, embeddings: Array) -> Array:
        """The head's answers, given this release's outputs. Then it learns from the labels."""
        read = readings(probabilities, embeddings)
        opinions, given = self._opinions(read), self.answering is not None
        rows = [i for i, label in enumerate(seen.labels) if label][-_MOST_LABELS:]
        labels = [seen.labels[i] for i in rows]
        # On trial, it is tested as if the batch had come bit by bit. In service, on what it said.
        self._take(read[rows], labels, opinions[rows] if given else None)
        return opinions

    def label(self, late: Sequence[tuple[Waiting, str]]) -> None:
        late = late[-_MOST_LABELS:]
        inputs = from_bytes(self.model.schema.layout, b"".join(each.raw for each, _ in late))
        opinions = [each.opinion if each.release == self.model.number else -1 for each, _ in late]
        labels = [label for _, label in late]
        self._take(readings(*self.model.run(inputs)), labels, np.array(opinions))

    def _opinions(self, read: Array) -> Array:
        scores = self._head.scores(read) if self._head else read[:, : self._known]
        return np.asarray(scores.argmax(axis=1))

    @property
    def _known(self) -> int:
        return len(self.model.schema.classes)

    def _take(self, read: Array, labels: Sequence[str | None], opinions: Array | None) -> None:
        """An opinion of −1 is none."""
        if not labels:
            return
        record, answered = self._record, self._record.contest.won
        for start in range(0, len(labels), _PAGE):
            page = slice(start, start + _PAGE)
            said = self._opinions(read[page]) if opinions is None else opinions[page]
            targets = self._name(labels[page])
            tested = (targets >= 0) & (said >= 0) & (said < len(record.classes))
            record.contest.note(
                self.model.conduct.metric,
                record.classes,
                targets[tested],
                said[tested],
                read[page][tested, : self._known].argmax(axis=1),
                mostly_labelled=2 * self._counters.labelled > self._counters.seen,
            )
            self._learn(read[page][targets >= 0], targets[targets >= 0])
        if record.labels >= self._saved_at + _SAVED_EVERY:
            self._saved_at = record.labels
            self._storage.save_weights(record.labels, saving.encode(self._learner, []))
        self._storage.save_record(record)
        if answered != record.contest.won:
            log.info("the %s answers now", "release" if answered else "local head")

    def _name(self, labels: Sequence[str | None]) -> Array:
        """A new label takes a spare class that no remembered sample has, if there is one."""
        record = self._record
        for label in dict.fromkeys(each for each in labels if each not in record.classes):
            targets = positions(respelled([label, *labels], record.classes), record.classes)
            if label and targets[0] == UNKNOWN_CLASS:
                spare = np.arange(self._known, self._known + SPARE_CLASSES)
                for place in np.setdiff1d(spare, [*self._targets, *targets])[:1].tolist():
                    record.classes = (*record.classes[:place], label, *record.classes[place + 1 :])
        return positions(respelled(labels, record.classes), record.classes)

    def _learn(self, read: Array, targets: Array) -> None:
        if len(targets):
            self._record.labels += len(targets)
            self._storage.remember(self._record.labels, read, targets)
            self._readings = np.concatenate([self._readings, read])[-REMEMBERED:]
            self._targets = np.concatenate([self._targets, targets])[-REMEMBERED:]
            self._study(len(targets))

    def _study(self, new: int) -> None:
        """Learn the last `new` of the remembered labels, among a draw of them all."""
        count, rng = len(self._targets), np.random.default_rng(self._record.labels)
        rows = np.append(np.arange(count - new, count), rng.integers(0, count, _REHEARSALS * new))
        rng.shuffle(rows)
        lens = Lens.fitted(self.model, self._record.classes, self._readings)
        viewed, priors = lens.view(self._readings[rows])
        self._learner.learn(viewed, self._targets[rows], priors)
        self._head = Head(lens, self._learner.served.copy())
