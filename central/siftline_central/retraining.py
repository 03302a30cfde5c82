"""From a choice to retrain, by the policy or an operator, to a job and its outcome."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from siftline_central.config import NEVER, PERIODIC, ProjectSettings
from siftline_central.decisions.rollout import Releaser
from siftline_central.decisions.schedule import consult, load_policy
from siftline_central.decisions.watch import Watch
from siftline_central.fleet import Fleet
from siftline_central.jobs import JobFailed, JobResult, TrainJob, plan_job
from siftline_central.store import commands
from siftline_central.store.commands import Outcome
from siftline_central.store.database import Store
from siftline_central.store.journal import Entry, Kind
from siftline_central.store.records import JobRecord
from siftline_common.units import format_duration


class _Running(NamedTuple):
    job: TrainJob
    record: JobRecord
    asked: dict[int, commands.Retrain]  # by the numbers of the commands that it will answer


class Retraining:
    """One job runs at a time."""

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
        self._last_job = store.history.last_job()
        self._running: _Running | None = None
        self._asked: dict[int, commands.Retrain] = {}  # these wait for the next job

    def ask(self, number: int, command: commands.Retrain) -> None:
        self._asked[number] = command

    def poll(self, now: float, wall: float) -> TrainJob | None:
        if self._asked and self._releaser.rollout.pinned:
            mistake = f"release {self._releaser.rollout.current} is pinned; unpin it first"
            self._answer(self._asked, Outcome(mistake=mistake))
            self._asked = {}
        self._releaser.poll(now, wall, deciding=self._deciding)
        retrain = self._decide(now, wall)
        job = self._begin_job(retrain) if retrain else None
        self._releaser.save(now)
        return job

    def due_in_s(self, wall: float) -> float:
        """Until the next timer. What is overdue waits for something else, such as labels."""
        waits_s = (
            self._watch.due_in_s(wall),
            self._periodic_in_s(wall),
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
        if self._asked and not self._running:
            return Entry(wall, Kind.RETRAIN, current, "the operator asked for it")
        if self._periodic_in_s(wall) <= 0 and not (self._busy() or self._lacking()):
            every = format_duration(self._settings.retraining.every_s)
            return Entry(wall, Kind.RETRAIN, current, f"one is due every {every}")
        return choice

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
        return f"release {rollout.candidate} is with the canary" if rollout.canary else ""

    def _lacking(self) -> str:
        new = self._store.samples.labels_taken() - self._last_job.labels_taken
        least = self._settings.retraining.min_new_labels
        return f"{new} labels are new, and a retrain waits for {least}" if new < least else ""

    def _periodic_in_s(self, wall: float) -> float:
        every_s = self._settings.retraining.every_s if self._deciding else math.inf
        # A calendar that was set back must not put retraining off until it catches up.
        return every_s - abs(wall - self._last_job.began_at)

    def _begin_job(self, retrain: Entry) -> TrainJob:
        number, left_out = self._fleet.highest_release + 1, self._releaser.left_out
        if left_out:
            names = ", ".join(self._fleet.site(span.site).name for span in left_out)
            reason = f"{retrain.reason}; after a harmful release, it leaves out what {names} sent"
            retrain = replace(
                retrain, reason=f"{reason} while finding far more mistakes than others"
            )
        self._store.journal.note(replace(retrain, release=number))
        self._store.history.set_training(number)
        self._releaser.begin_cycle()
        uplink_bytes, seen = sum(site.uplink_bytes for site in self._fleet.sites), self._fleet.seen
        base = self._releaser.rollout.current
        job = plan_job(self._settings, number, base, uplink_bytes / seen if seen else 0)
        sites = [site for site in self._fleet.sites if site.least_seen]
        lopsided = tuple(site.number for site in sites if site.lopsided)
        job = replace(job, left_out=left_out, lopsided=lopsided, sites=len(sites))
        record = JobRecord(retrain.at, self._store.samples.labels_taken())
        self._running, self._asked = _Running(job, record, self._asked), {}
        return job

    def end_job(self, result: JobResult, wall: float) -> None:
        assert self._running is not None
        job, record, asked = self._running
        self._running, rollout, outcome = None, self._releaser.rollout, Outcome(release=job.number)
        self._store.history.set_training(None)
        if isinstance(result, JobFailed):
            kind = Kind.REJECT if result.unfit else Kind.FAIL
            self._store.journal.note(Entry(wall, kind, job.number, result.reason))
            # Its labels are still unlearnt, so they count toward the next try.
            record = JobRecord(record.began_at, self._last_job.labels_taken, result.reason)
            outcome = Outcome(rejection=result.reason) if result.unfit else Outcome(result.reason)
        elif rollout.pinned or rollout.current != job.base:
            reason = f"release {rollout.current} was chosen while it was in training"
            self._store.journal.note(Entry(wall, Kind.FAIL, job.number, reason))
            self._asked |= asked
            return
        elif objection := self._releaser.consider(
            result, wall, asked=bool(asked), canary=any(each.canary for each in asked.values())
        ):
            outcome = Outcome(rejection=f"release {job.number} was rejected: {objection}")
        self._store.history.add_job(record)
        self._last_job = record
        self._answer(asked, outcome)

    def _answer(self, numbers: Iterable[int], outcome: Outcome) -> None:
        for number in numbers:
            self._store.commands.finish(number, outcome)
