"""Measuring a run from outside. Only this module touches the test data."""

import functools
from collections import Counter
from pathlib import Path

import numpy as np

from siftline_central.store.database import Store
from siftline_central.store.history import KEPT_RELEASES
from siftline_central.store.samples import Stored
from siftline_common.release.runtime import Model
from siftline_common.release.scoring import accuracy, answers
from siftline_common.samples import codec
from siftline_common.samples.readers import Data
from siftline_common.schema import Array, from_bytes, sample_bytes
from siftline_sim.fleet import Answered, SiteView
from siftline_sim.plan import Plan
from siftline_sim.results import Exhibit, Outcome, Result, Round, SiteResult, Stretch
from siftline_sim.scenario import Scenario

_STRETCHES = 40
_GALLERY_SELECTED, _GALLERY_AUDITS = 21, 3
_CODED_BATCH_BYTES, _CODED_BATCHES = 200_000, 16


class Recorder:
    def __init__(
        self, scenario: Scenario, plan: Plan, data: Data, store: Store, views: list[SiteView]
    ) -> None:
        """`views` shows the fleet at the moment when every site has its first release."""
        self._scenario = scenario
        self._plan = plan
        self._data = data
        self._store = store
        self._model = functools.lru_cache(maxsize=4)(lambda n: Model(store.history.model(n)))
        self._accuracy = functools.cache(self._measure)
        self._labelled = plan.stream.labels.astype(bool)
        self._answered = np.zeros(len(plan.stream), bool)
        self._correct = np.zeros(len(plan.stream), bool)
        self._initially_correct = answers(self._model(1), plan.stream.inputs) == plan.stream.labels
        self._first_release_bytes = sum(view.counters.downlink_bytes for view in views)
        self._train_seconds: dict[int, float] = {}
        self._rounds: list[Round] = []
        self.row_of: dict[tuple[int, int], int] = {}
        self.note_fleet(0, views)

    def note_answers(self, site: int, rows: Array, answered: Answered) -> None:
        self._answered[rows] = True
        self._correct[rows] = np.array(answered.labels, object) == self._plan.stream.labels[rows]
        keys = ((site, int(id_, 16)) for id_ in answered.ids)
        self.row_of.update(zip(keys, rows.tolist(), strict=True))

    def note_fleet(self, time_s: float, views: list[SiteView]) -> None:
        history = self._store.history
        for number in range(len(self._train_seconds) + 1, history.latest().number + 1):
            self._train_seconds[number] = history.release(number).train_seconds
        serving = min(view.release or 0 for view in views)
        if len(self._rounds) >= serving:
            return
        measured = self._accuracy(serving)
        # A release that was overtaken before it had reached every site shares its successor's row.
        for number in range(len(self._rounds), serving):
            self._rounds.append(
                Round(
                    round=number,
                    release=serving,
                    time_s=time_s,
                    accuracy=measured,
                    stream_accuracy=self._share(self._correct, self._answered),
                    samples_sent=sum(view.counters.sent for view in views),
                    uplink_bytes=sum(view.counters.uplink_bytes for view in views),
                    downlink_bytes=sum(view.counters.downlink_bytes for view in views),
                )
            )

    def headline(self) -> str:
        last = self._rounds[-1]
        return f"release {last.release}" + (
            "" if last.accuracy is None else f", {last.accuracy:.2%}"
        )

    def outcome(self, views: list[SiteView]) -> Outcome:
        scenario, plan = self._scenario, self._plan
        serving = sorted({view.release or 0 for view in views})
        worst = min(serving, key=lambda number: self._accuracy(number) or 0)
        sites = [
            SiteResult(
                name,
                view.release or 0,
                view.counters.seen,
                view.counters.sent,
                self._share(self._correct, plan.site_of == i),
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
            accuracy=self._accuracy(worst),
            initial_accuracy=self._rounds[0].accuracy,
            stream_accuracy=self._share(self._correct, self._answered),
            initial_stream_accuracy=self._share(self._initially_correct, self._answered),
            samples_seen=sum(site.samples_seen for site in sites),
            samples_sent=sum(site.samples_sent for site in sites),
            uplink_bytes=sum(site.uplink_bytes for site in sites),
            downlink_bytes=sum(site.downlink_bytes for site in sites),
            first_release_bytes=self._first_release_bytes,
            everything_bytes=self._everything_bytes(),
            releases=len(self._train_seconds),
            retrains=len(self._train_seconds) - 1,
            train_seconds=sum(self._train_seconds.values()),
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
        )
        title = Path(scenario.data).name or scenario.data
        model = self._store.history.model(worst)
        return Outcome(title, result, model, plan.stream.layout, self._gallery(result.releases))

    def _measure(self, release: int) -> float | None:
        test = self._data.test
        return accuracy(self._model(release), test.inputs, test.labels) if test else None

    def _share(self, correct: Array, among: Array | slice) -> float | None:
        counted = correct[among][self._labelled[among]]
        return float(counted.mean()) if len(counted) else None

    def _timeline(self) -> list[Stretch]:
        count = len(self._correct)
        parts = max(1, min(_STRETCHES, count // 100))
        stretches = []
        for part in range(parts):
            rows = slice(count * part // parts, count * (part + 1) // parts)
            ours, first = (
                self._share(self._correct, rows),
                self._share(self._initially_correct, rows),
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
        starts = _spread(list(range(0, len(stream), step)), _CODED_BATCHES)
        batches = [stream.inputs[start : start + step] for start in starts]
        size_bytes = sum(len(codec.encode(batch, stream.layout)[1]) for batch in batches)
        return round(size_bytes * len(stream) / sum(map(len, batches)))

    def _gallery(self, latest: int) -> list[Exhibit]:
        """Samples spread evenly over the run, not the most telling ones."""
        first = len(self._plan.initial)
        selected: list[int] = []
        audits: list[int] = []
        for stored in self._store.samples.after(first):
            if stored.release > latest - KEPT_RELEASES:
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
