"""From a choice to retrain, by the policy or an operator, to a job and its outcome."""

import math
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from siftline_central.cold_start import FirstLabels
from siftline_central.config import NEVER, PERIODIC, ProjectSettings
from siftline_central.decisions.consulting import consult, load_policy
from siftline_central.decisions.effort import Effort
from siftline_central.decisions.rollout import Releaser
from siftline_central.decisions.watch import Watch
from siftline_central.federation.calls import Calls
from siftline_central.fleet import Fleet
from siftline_central.jobs import JobFailed, TrainJob
from siftline_central.planning import plan_retrain, remarks
from siftline_central.store.commands import Outcome
from siftline_central.store.database import Store
from siftline_central.store.journal import Entry, Kind
from siftline_central.store.records import JobRecord, Trained, Tuned
from siftline_common.units import format_duration


class Request(NamedTuple):
    """For a release that does not wait until it pays. `answer` is told the outcome and the time."""

    answer: Callable[[Outcome, float], None]
    canary: bool
    tuned: Tuned | None = None
    reason: str = "the operator asked for it"


class _Running(NamedTuple):
    job: TrainJob
    record: JobRecord
    asked: list[Request]


class Retraining:
    """There is one worker. It runs one retrain at a time, and none while it is `lent`."""

    def __init__(
        self,
        store: Store,
        settings: ProjectSettings,
        fleet: Fleet,
        watch: Watch,
        releaser: Releaser,
        *,
        deciding: bool,
    ) -> None:
        self._store = store
        self._settings = settings
        self._fleet = fleet
        self._watch = watch
        self._releaser = releaser
        self._deciding = deciding
        self._policy = load_policy(settings.retraining.policy)
        self.calls = Calls(store, settings, fleet, online=deciding)
        self.last_job = store.history.last_job()
        self._first_labels = FirstLabels(store, settings.retraining.min_new_labels)
        self._effort = Effort(store, settings, deciding=deciding)
        self._running: _Running | None = None
        self._asked: list[Request] = []  # these wait for the next job
        self.lent = False

    @property
    def idle(self) -> bool:
        return not (self._running or self._asked or self.lent)

    def ask(self, request: Request) -> None:
        self._asked.append(request)

    def lend(self) -> TrainJob:
        """Give the idle worker to the tuner. Returns the retrain that it is to improve on."""
        self.lent = True
        return self._plan()

    def take_back(self) -> None:
        self.lent = False

    def poll(self, now: float, wall: float) -> TrainJob | None:
        if self._asked and self._releaser.rollout.pinned:
            mistake = f"release {self._releaser.rollout.current} is pinned; unpin it first"
            while self._asked:
                self._asked.pop().answer(Outcome(mistake=mistake), wall)
        self._releaser.poll(now, wall, deciding=self._deciding)
        if retrain := self._decide(now, wall):
            self.calls.open(self._begin_job(retrain), now, wall)
        job = self.calls.poll(now)
        self._releaser.save(now)
        return job

    def due_in_s(self, wall: float) -> float:
        """Until the next timer. What is overdue waits for something else, such as labels."""
        waits_s = (
            self._watch.due_in_s(wall),
            self._periodic_in_s(wall),
            self._effort.due_in_s(self.last_job, wall),
            self._releaser.due_at - wall,
        )
        return min((wait_s for wait_s in waits_s if wait_s > 0), default=math.inf)

    def _decide(self, now: float, wall: float) -> Entry | None:
        """The retrain to begin, if any. Every other choice is carried out here."""
        choice, current = None, self._releaser.rollout.current
        if self._deciding and self._watch.due_in_s(wall) <= 0:
            period = self._watch.close(now, wall)
            self._releaser.poll(now, wall, deciding=True)
            if period and period.release == self._releaser.rollout.current:
                choice = self._choose(period.number, wall)
        self._ask_if_young()
        if self._asked and not (self._running or self.lent):
            return Entry(wall, Kind.RETRAIN, current, self._asked[0].reason)
        if self._periodic_in_s(wall) <= 0 and not (self._busy() or self._lacking()):
            every = format_duration(self._settings.retraining.every_s)
            return Entry(wall, Kind.RETRAIN, current, f"one is due every {every}")
        if not (choice or self._busy()) and self._effort.due_in_s(self.last_job, wall) <= 0:
            return Entry(wall, Kind.RETRAIN, current, self._effort.reason(self.last_job))
        return choice

    def _ask_if_young(self) -> None:
        free = self._deciding and self._settings.retraining.policy != NEVER
        if free and not (self._asked or self._busy()):
            serving, learnt = self._fleet.release, self.last_job.labels_taken
            if reason := self._first_labels.reason(serving, learnt):
                self.ask(Request(lambda *_: None, canary=False, reason=reason))

    def _choose(self, period: int, wall: float) -> Entry | None:
        retraining, current = self._settings.retraining, self._releaser.rollout.current
        if retraining.policy == NEVER:
            return None
        if reason := self._busy():
            choice = Entry(wall, Kind.KEEP, current, reason, period)
        elif retraining.policy == PERIODIC:
            if (due_in_s := self._periodic_in_s(wall)) <= 0 and not self._lacking():
                return None
            due = f"in {format_duration(due_in_s)}" if due_in_s > 0 else f"but {self._lacking()}"
            choice = Entry(wall, Kind.KEEP, current, f"a retrain is due {due}", period)
        else:
            choice = consult(self._policy, self._store, retraining)
            if choice.kind is Kind.KEEP and self._unfinished():
                reason = "the classes that only private sites hold are still being learnt"
                return replace(choice, kind=Kind.RETRAIN, reason=reason)
        if choice.kind is Kind.RETRAIN and (lacking := self._lacking()):
            choice = replace(choice, kind=Kind.KEEP, reason=f"{choice.reason}; but {lacking}")
        if choice.kind is Kind.RECALL:
            self._releaser.recall(choice)
        elif choice.kind is Kind.KEEP:
            self._store.journal.note(choice)
        return choice if choice.kind is Kind.RETRAIN else None

    def _busy(self) -> str:
        rollout = self._releaser.rollout
        if rollout.pinned:
            return "it is pinned"
        if self._running:
            return f"release {self._running.job.number} is in training"
        if self.lent:
            return "the tuner is at work"
        return f"release {rollout.candidate} is with the canary" if rollout.canary else ""

    def _unfinished(self) -> bool:
        """A policy takes a new release's mistakes for the going rate, but averaging is slow."""
        serving, newest = self._fleet.release, self._store.history.numbers()[0]
        untried = serving.number == newest and not self.last_job.failure
        return bool(untried and serving.merged and serving.merged.unfinished)

    def _lacking(self) -> str:
        new = self._store.samples.labels_taken() - self.last_job.labels_taken
        least = self._settings.retraining.min_new_labels
        return f"{new} labels are new, and a retrain waits for {least}" if new < least else ""

    def _periodic_in_s(self, wall: float) -> float:
        every_s = self._settings.retraining.every_s if self._deciding else math.inf
        # A calendar that was set back must not put retraining off until it catches up.
        return every_s - abs(wall - self.last_job.began_at)

    def _plan(self, tuned: Tuned | None = None) -> TrainJob:
        return plan_retrain(self._store, self._settings, self._fleet, self._releaser.rollout, tuned)

    def _begin_job(self, retrain: Entry) -> TrainJob:
        tuned = self._asked[0].tuned if self._asked else None
        asked = [each for each in self._asked if each.tuned == tuned]
        self._asked = [each for each in self._asked if each.tuned != tuned]
        job = self._plan(tuned)
        reason = "; ".join([retrain.reason, *remarks(self._store, self._fleet, job)])
        self._store.journal.note(replace(retrain, release=job.number, reason=reason))
        self._store.history.set_training(job.number)
        labels_taken, drifted = self._store.samples.labels_taken(), self._releaser.rollout.drifted
        self._running = _Running(job, JobRecord(retrain.at, labels_taken, drifted=drifted), asked)
        self._releaser.begin_cycle()
        return job

    def end_job(self, result: Trained | JobFailed, wall: float) -> None:
        assert self._running is not None
        job, record, asked = self._running
        self._running, rollout, outcome = None, self._releaser.rollout, Outcome(release=job.number)
        self._store.history.set_training(None)
        if isinstance(result, JobFailed):
            kind = Kind.REJECT if result.unfit else Kind.FAIL
            self._store.journal.note(Entry(wall, kind, job.number, result.reason))
            # Its labels are still unlearnt, so they count toward the next try.
            record = JobRecord(record.began_at, self.last_job.labels_taken, result.reason)
            outcome = result.outcome
        elif rollout.pinned or rollout.current != job.base:
            reason = f"release {rollout.current} was chosen while it was in training"
            self._store.journal.note(Entry(wall, Kind.FAIL, job.number, reason))
            self._asked[:0] = asked
            return
        elif objection := self._releaser.consider(
            result, wall, asked=bool(asked), canary=any(each.canary for each in asked)
        ):
            outcome = Outcome(rejection=f"release {job.number} was rejected: {objection}")
        self.calls.close(result)
        self._store.history.add_job(record)
        self.last_job = record
        for request in asked:
            request.answer(outcome, wall)
