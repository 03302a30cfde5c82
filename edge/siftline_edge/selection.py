"""From answered samples and late labels to the spool, the label window and the tallies."""

import dataclasses
import functools
import logging
import sqlite3
from collections.abc import Sequence

import numpy as np

from siftline_common.protocol.parcels import Sample
from siftline_common.release.runtime import Model
from siftline_common.samples.labels import UNLABELLED, positions, respelled
from siftline_common.schema import Array, from_bytes, sample_bytes
from siftline_edge.audit import Auditor
from siftline_edge.batch import Batch
from siftline_edge.local_head.storage import Storage
from siftline_edge.local_head.tutor import Tutor
from siftline_edge.outbox import Outbox
from siftline_edge.predictor import Observed, parse_id
from siftline_edge.private.store import PrivateStore
from siftline_edge.reports import Reporter
from siftline_edge.selectors import BUILT_IN, Selector, load_selector
from siftline_edge.settings import AgentSettings
from siftline_edge.spool import Spool
from siftline_edge.state import SiteState
from siftline_edge.window import LabelWindow, Waiting

log = logging.getLogger(__name__)
_PAGE_BYTES = 1_000_000
_EDGE = 16  # grey levels between neighbours
_NAMED = ("marks", "spool", "sent")  # the tables that hold callers' ids


class Selection:
    def __init__(
        self,
        database: sqlite3.Connection,
        state: SiteState,
        settings: AgentSettings,
        own_selector: Selector | None,
        spool: Spool,
        auditor: Auditor,
        outbox: Outbox,
        reporter: Reporter,
    ) -> None:
        self._database = database
        self._state = state
        self._settings = settings
        self._own_selector = own_selector
        self._built_in = functools.cache(load_selector)  # a selector keeps state, so one of each
        self._spool = spool
        self._auditor = auditor
        self._outbox = outbox
        self._reporter = reporter
        self._edges, self._costed = 0.0, 0
        self._window = LabelWindow(database, state.counters, settings.label_window_bytes)
        self._private = PrivateStore(database, state, settings) if state.private else None
        self.tutor: Tutor | None = None

    @property
    def selector(self) -> Selector:
        if self._own_selector is not None:
            return self._own_selector
        return self._built_in(self._state.settings.selector)

    def seat_head(self, model: Model) -> None:
        if not self._settings.local_head:
            Storage(self._database).clear()
        elif self.tutor is None or self.tutor.model is not model:
            self.tutor = Tutor(self._database, self._state.counters, model)

    def size_spool(self, model: Model) -> None:
        capacity = max(1, self._settings.spool_bytes // sample_bytes(model.schema.layout))
        # The count bounds the work of scoring again, and a selector that keeps all needs it least.
        if self.selector is not BUILT_IN["all"]:
            capacity = min(capacity, self._settings.spool_samples)
        self._spool.capacity = capacity

    def observe(self, seen: Observed, model: Model) -> None:
        """`model` serves now; `seen.model` may be the one before."""
        count, counters = len(seen.inputs), self._state.counters
        seen.labels = respelled(seen.labels, model.schema.classes)
        labels = positions(seen.labels, model.schema.classes)
        counters.seen += count
        counters.labelled += int((labels != UNLABELLED).sum())
        self._state.share_credit += 0 if self._private else count * self._state.settings.share
        self._reporter.note_answers(seen, labels)
        if any(seen.names):
            self._take_over_names(seen)

        outputs = seen.probabilities, seen.embeddings
        if seen.model is not model:
            outputs = model.run(seen.inputs)
        self._window.add(seen, self.tutor.observe(seen, *outputs) if self.tutor else None)
        self._reporter.duel(model, seen.inputs, seen.labels, outputs[0])
        if self._private:
            given = ((i, label) for i, label in enumerate(seen.labels) if label)
            self._private.add(
                [Sample(seen.first_id + i, seen.inputs[i].tobytes(), label) for i, label in given]
            )
            return
        ids = seen.first_id + np.arange(count)
        scores = self._score(
            Batch(ids, seen.inputs, *outputs, labels, model.schema.classes, model.number)
        )
        drawn, level = self._auditor.draw(count)
        selected = self._spool.worth_keeping(np.where(drawn, np.nan, scores))
        rows = [*np.flatnonzero(drawn).tolist(), *selected.tolist()]
        samples = [
            Sample(
                seen.first_id + i,
                seen.inputs[i].tobytes(),
                seen.labels[i],
                level if drawn[i] else None,
            )
            for i in rows
        ]
        self._spool.add(samples, scores[rows], [seen.names[i] for i in rows])
        self._auditor.bound_queue()

    def label(self, labels: Sequence[tuple[str, str]], model: Model) -> list[bool]:
        """Take (id, label) pairs. False for each id that has expired or never was."""
        known: list[bool] = []
        step = _page_samples(model)
        for start in range(0, len(labels), step):
            known += self._label_page(labels[start : start + step], model)
        self._state.counters.labels_expired += known.count(False)
        return known

    def rescore(self, model: Model) -> None:
        """Score all that waits again, for a new release or a new selector."""
        for samples in self._spool.pages(_page_samples(model)):
            self._spool.rescore(samples, self._revisit(samples, model))

    def drop_outdated(self, model: Model) -> None:
        """After a change of concept, old labels look like the very mistakes that are worth most."""
        if self.selector is BUILT_IN["all"]:
            return
        for samples in self._spool.pages(_page_samples(model)):
            inputs = from_bytes(model.schema.layout, b"".join(sample.raw for sample in samples))
            labels = positions([sample.label for sample in samples], model.schema.classes)
            wrong = (labels >= 0) & (labels != model.run(inputs)[0].argmax(axis=1))
            outdated = [samples[i] for i in np.flatnonzero(wrong).tolist()]
            self._spool.rescore(outdated, np.full(len(outdated), np.nan))

    def _take_over_names(self, seen: Observed) -> None:
        """A caller's id that is used again means the later sample, even after it has expired."""
        last = {name: i for i, name in enumerate(seen.names) if name}
        seen.names = [
            name if name and last[name] == i else None for i, name in enumerate(seen.names)
        ]
        for table in _NAMED:
            query = f"UPDATE {table} SET name = NULL WHERE name = ?"
            self._database.executemany(query, ((name,) for name in last))

    def _label_page(self, labels: Sequence[tuple[str, str]], model: Model) -> list[bool]:
        spooled: dict[int, Sample] = {}
        candidates: dict[int, tuple[Sample, str | None]] = {}
        firsts: dict[int, list[tuple[Waiting, str]]] = {}
        known = []
        spelled = respelled((label for _, label in labels), model.schema.classes)
        for (text, given), spelling in zip(labels, spelled, strict=True):
            label = spelling or given
            id_, name = self._resolve(text)
            waiting = self._window.note_label(id_)
            if waiting and waiting.first_label:
                firsts.setdefault(waiting.release, []).append((waiting, label))
            found = (self._private or self._outbox).relabel(id_, label)
            if not found and (sample := self._spool.get(id_)):
                spooled[id_], found = Sample(id_, sample.raw, label, sample.audit_level), True
            if not found and waiting:
                candidates[id_], found = (Sample(id_, waiting.raw, label), name), True
            known.append(found)

        for release, pairs in firsts.items():
            predicted = np.array([waiting.predicted for waiting, _ in pairs])
            truth = [label for _, label in pairs]
            self._reporter.note_labels(release, predicted, positions(truth, model.schema.classes))
            inputs = from_bytes(model.schema.layout, b"".join(each.raw for each, _ in pairs))
            self._reporter.duel(model, inputs, truth)
            self._state.counters.labelled += len(pairs)
            if self.tutor:
                self.tutor.label(pairs)
        if samples := list(spooled.values()):
            self._spool.rescore(samples, self._revisit(samples, model))
        if self._private:
            self._private.add([sample for sample, _ in candidates.values()])
        elif offered := list(candidates.values()):
            scores = self._revisit([sample for sample, _ in offered], model)
            rows = self._spool.worth_keeping(scores).tolist()
            self._spool.add(
                [offered[i][0] for i in rows], scores[rows], [offered[i][1] for i in rows]
            )
        return known

    def _resolve(self, text: str) -> tuple[int, str | None]:
        """The sample's number, or -1, and `text` if a caller gave it."""
        for table in _NAMED:
            query = f"SELECT id FROM {table} WHERE name = ?"
            if row := self._database.execute(query, [text]).fetchone():
                return row[0], text
        id_ = parse_id(text)
        return -1 if id_ is None else id_, None

    def _revisit(self, samples: Sequence[Sample], model: Model) -> Array:
        ids = np.array([sample.id for sample in samples])
        inputs = from_bytes(model.schema.layout, b"".join(sample.raw for sample in samples))
        classes = model.schema.classes
        labels = positions([sample.label for sample in samples], classes)
        return self._score(
            Batch(ids, inputs, *model.run(inputs), labels, classes, model.number, revisit=True)
        )

    def _score(self, batch: Batch) -> Array:
        if self._state.short_of_bytes:
            batch = dataclasses.replace(batch, costs=self._costs(batch.inputs))
        batch.inputs.flags.writeable = False  # a selector must not alter what is sent
        try:
            scores = np.asarray(self.selector.score(batch), np.float64)
            if scores.shape != (len(batch),):
                raise ValueError(f"{len(batch)} samples got scores of shape {scores.shape}")
        except Exception as error:  # a user's selector may raise anything, and the site goes on
            problem = f"the selector failed, and auto stood in: {type(error).__name__}: {error}"
            self._state.counters.selector_errors += 1
            if self._state.counters.selector_errors.bit_count() == 1:  # the 1st, 2nd, 4th…
                log.exception(problem)
            self._state.note_problem("selector", problem)
            return self._built_in("auto").score(batch)
        self._state.note_problem("selector", "")
        return scores

    def _costs(self, inputs: Array) -> Array:
        """Relative sizes on the link. Images cost by how busy they are, sparse rows by their
        length, and other numbers all alike."""
        if inputs.dtype == np.float32:
            return np.ones(len(inputs))
        if inputs.dtype == object:
            edges = np.fromiter(map(len, inputs), float, len(inputs))
        else:
            steps = np.abs(np.diff(inputs[:, ::2].astype(np.int16), axis=2))
            edges = (steps > _EDGE).reshape(len(inputs), -1).sum(axis=1) + 1.0
        self._edges += edges.sum()
        self._costed += len(inputs)
        return np.asarray((1 + edges * self._costed / self._edges) / 2)


def _page_samples(model: Model) -> int:
    return max(1, min(4096, _PAGE_BYTES // sample_bytes(model.schema.layout)))
