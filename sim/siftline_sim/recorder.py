"""Measuring a run from outside. Only this module touches the test data."""

import functools
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from siftline_central.store.database import Store
from siftline_central.store.journal import Kind
from siftline_central.store.samples import Stored
from siftline_common.metric import Metric
from siftline_common.release.scoring import answers, score_answers
from siftline_common.samples import codec
from siftline_common.samples.readers import Data
from siftline_common.schema import Array, from_bytes, sample_bytes
from siftline_common.site_settings import LOSSLESS
from siftline_sim.chronicle import Chronicle
from siftline_sim.fleet import Answered, Deployment, SiteView
from siftline_sim.plan import Plan
from siftline_sim.results import Exhibit, Outcome, Result, Round, SiteResult, Stretch
from siftline_sim.scenario import Scenario

_STRETCHES = 40
_GALLERY_SELECTED, _GALLERY_AUDITS = 21, 3
_CODED_BATCH_BYTES, _CODED_BATCHES = 200_000, 16


class _Marks(NamedTuple):
    accuracy: float | None
    score: float | None


class Recorder:
    def __init__(
        self,
        scenario: Scenario,
        plan: Plan,
        data: Data,
        store: Store,
        views: list[SiteView],
        deployment: Deployment,
    ) -> None:
        """`views` shows the fleet at the moment when every site has its first release."""
        self._scenario = scenario
        self._plan = plan
        self._data = data
        self._store = store
        self._deployment = deployment
        self._views = views
        self._model = functools.lru_cache(maxsize=4)(lambda n: deployment.load_model(self._onnx(n)))
        first = store.history.release(1)
        self._metric, self._classes = first.metric, first.classes
        self._tested = functools.cache(self._test)
        self._answers = np.full(len(plan.stream), None, object)
        self._first_answers = answers(self._model(1), plan.stream.inputs)
        self._first_release_bytes = sum(view.counters.downlink_bytes for view in views)
        self._chronicle = Chronicle(store)
        self._rounds: list[Round] = []
        self.row_of: dict[tuple[int, int], int] = {}
        self.note_fleet(0, views)

    def note_answers(self, site: int, rows: Array, answered: Answered) -> None:
        self._answers[rows] = answered.labels
        keys = ((site, int(id_, 16)) for id_ in answered.ids)
        self.row_of.update(zip(keys, rows.tolist(), strict=True))

    def note_fleet(self, time_s: float, views: list[SiteView]) -> None:
        self._views, chronicle = views, self._chronicle
        chronicle.read()
        reached, serving = min(chronicle.reached(view.release or 0) for view in views)
        if len(self._rounds) > reached:
            return
        tested, streamed = self._tested(serving), self._streamed(self._answers)
        # A release that was overtaken before it had reached every site shares its successor's row.
        for number in range(len(self._rounds), reached + 1):
            self._rounds.append(
                Round(
                    round=number,
                    release=serving,
                    time_s=time_s,
                    accuracy=tested.accuracy,
                    stream_accuracy=streamed.accuracy,
                    samples_sent=sum(view.counters.sent for view in views),
                    uplink_bytes=sum(view.counters.uplink_bytes for view in views),
                    downlink_bytes=sum(view.counters.downlink_bytes for view in views),
                    train_seconds=chronicle.train_seconds,
                    score=tested.score,
                    stream_score=streamed.score,
                )
            )

    def headline(self) -> str:
        last = self._rounds[-1]
        return f"release {last.release}" + ("" if last.score is None else f", {last.score:.2%}")

    def outcome(self, views: list[SiteView], zero_s: float) -> Outcome:
        """`zero_s` is the coordinator's time when the stream began."""
        scenario, plan = self._scenario, self._plan
        serving = sorted({view.release or 0 for view in views})
        worst = min(serving, key=lambda number: self._tested(number).score or 0)
        tested, streamed = self._tested(worst), self._streamed(self._answers)
        unchanged = self._streamed(self._first_answers)
        decisions, oracle_retrains_s = self._chronicle.beside_the_oracle(zero_s)
        sites = [
            SiteResult(
                name,
                view.release or 0,
                view.counters.seen,
                view.counters.sent,
                self._streamed(self._answers, plan.site_of == i).accuracy,
                view.counters.uplink_bytes,
                view.counters.downlink_bytes,
            )
            for i, (name, view) in enumerate(zip(plan.names, views, strict=True))
        ]
        arrived = [
            (plan.stream.labels[self.row_of[each.site - 1, each.sample.id]], each.sample.fidelity)
            for each in self._store.samples.after(len(plan.initial))
        ]
        result = Result(
            selector=scenario.selector_name,
            limit=scenario.limit,
            seed=scenario.seed,
            live=scenario.live,
            accuracy=tested.accuracy,
            initial_accuracy=self._rounds[0].accuracy,
            stream_accuracy=streamed.accuracy,
            initial_stream_accuracy=unchanged.accuracy,
            metric=self._metric.title,
            score=tested.score,
            initial_score=self._rounds[0].score,
            stream_score=streamed.score,
            initial_stream_score=unchanged.score,
            samples_seen=sum(site.samples_seen for site in sites),
            samples_sent=sum(site.samples_sent for site in sites),
            uplink_bytes=sum(site.uplink_bytes for site in sites),
            downlink_bytes=sum(site.downlink_bytes for site in sites),
            first_release_bytes=self._first_release_bytes,
            everything_bytes=self._everything_bytes(),
            releases=1 + self._chronicle.count(Kind.ISSUE),
            retrains=self._chronicle.count(Kind.RETRAIN),
            train_seconds=self._chronicle.train_seconds,
            release=self._store.history.rollout().current,
            samples_by_class=dict(Counter(label for label, _ in arrived if label)),
            samples_by_fidelity=dict(Counter(fidelity for _, fidelity in arrived)),
            uplink_by_kind=dict(
                sum((Counter(v.counters.uplink_by_kind) for v in views), Counter())
            ),
            downlink_by_kind=dict(
                sum((Counter(v.counters.downlink_by_kind) for v in views), Counter())
            ),
            rounds=self._rounds,
            timeline=self._timeline(),
            sites=sites,
            skipped=self._data.skipped,
            changes=plan.changes,
            decisions=decisions,
            oracle_retrains_s=oracle_retrains_s,
        )
        title = Path(scenario.data).name or scenario.data
        return Outcome(title, result, self._onnx(worst), plan.stream.layout, self._gallery())

    def _onnx(self, release: int) -> bytes:
        if release in self._store.history.numbers():
            return self._store.history.model(release)
        # A site that is cut off, or out of bytes, may serve what the store has let go.
        return self._deployment.served([view.release for view in self._views].index(release))

    def _test(self, release: int) -> _Marks:
        if (test := self._data.test) is None:
            return _Marks(None, None)
        return self._marks(test.labels, answers(self._model(release), test.inputs))

    def _streamed(self, answered: Array, among: Array | slice = slice(None)) -> _Marks:
        """Over the samples that sites have seen so far."""
        seen = self._answers[among].astype(bool)
        return self._marks(self._plan.stream.labels[among][seen], answered[among][seen])

    def _marks(self, labels: Array, answered: Array) -> _Marks:
        metrics = Metric("accuracy"), self._metric
        return _Marks(*(score_answers(m, self._classes, labels, answered) for m in metrics))

    def _timeline(self) -> list[Stretch]:
        count = len(self._answers)
        parts = max(1, min(_STRETCHES, count // 100))
        stretches = []
        for part in range(parts):
            rows = slice(count * part // parts, count * (part + 1) // parts)
            ours, first = (
                self._streamed(a, rows).score for a in (self._answers, self._first_answers)
            )
            if ours is not None and first is not None:
                stretches.append(
                    Stretch(self._scenario.duration_s * (part + 1) / parts, ours, first)
                )
        return stretches

    def _everything_bytes(self) -> int:
        """The whole stream, coded without loss in large batches, of which a few are measured."""
        stream = self._plan.stream
        step = max(1, _CODED_BATCH_BYTES // sample_bytes(stream.layout))
        step = min(step, codec.largest_batch(stream.layout, LOSSLESS))
        starts = _spread(list(range(0, len(stream), step)), _CODED_BATCHES)
        batches = [stream.inputs[start : start + step] for start in starts]
        size_bytes = sum(len(codec.encode(batch, stream.layout)[1]) for batch in batches)
        return round(size_bytes * len(stream) / sum(map(len, batches)))

    def _gallery(self) -> list[Exhibit]:
        """Samples spread evenly over the run, not the most telling ones."""
        first, kept = len(self._plan.initial), set(self._store.history.numbers())
        selected: list[int] = []
        audits: list[int] = []
        for stored in self._store.samples.after(first):
            if stored.release in kept:
                (selected if stored.sample.audit_level is None else audits).append(stored.position)
        shown = _spread(audits, _GALLERY_AUDITS)
        shown += _spread(selected, _GALLERY_SELECTED + _GALLERY_AUDITS - len(shown))
        return [self._exhibit(next(self._store.samples.after(p - 1))) for p in sorted(shown)]

    def _exhibit(self, stored: Stored) -> Exhibit:
        model, sample = self._model(stored.release), stored.sample
        inputs = from_bytes(model.schema.layout, sample.raw)
        row = self.row_of[stored.site - 1, sample.id]
        probabilities = model.run(self._plan.stream.inputs[row : row + 1])[0][0]
        best, second = np.argsort(-probabilities)[:2]
        return Exhibit(
            sample=inputs[0],
            site=self._plan.names[stored.site - 1],
            release=stored.release,
            label=sample.label,
            true_label=self._plan.stream.labels[row],
            predicted=model.schema.classes[best],
            confidence=float(probabilities[best]),
            runner_up=model.schema.classes[second],
            runner_up_confidence=float(probabilities[second]),
            fidelity=sample.fidelity,
            audit_rate=None if sample.audit_level is None else 2.0**-sample.audit_level,
        )


def _spread(items: list[int], count: int) -> list[int]:
    count = min(count, len(items))
    return [items[(2 * i + 1) * len(items) // (2 * count)] for i in range(count)]
