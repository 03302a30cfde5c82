"""The coordinator's core. It owns no socket, thread, clock or global random state.

A shell calls `step` with what has happened, carries out the actions that come back, and calls again
by `wake_at`, or sooner to have commands served. Each call is one transaction, committed before it
returns: so nothing is acknowledged that is not on disk. After an exception, the core's memory is
ahead of its store, and the shell must build a new core.

`now` is monotonic and drives timers. `wall` is the calendar time, which is stored.
"""

import functools
import logging
import math
import random
from collections.abc import Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from siftline_central.config import NEVER, PERIODIC, ProjectSettings
from siftline_central.decisions.rollout import Releaser
from siftline_central.decisions.schedule import consult, load_policy
from siftline_central.decisions.watch import Watch
from siftline_central.fleet import Fleet
from siftline_central.ingest import take_piece
from siftline_central.jobs import JobFailed, JobResult, TrainJob, plan_job
from siftline_central.store import commands
from siftline_central.store.commands import Command, Outcome
from siftline_central.store.database import Store
from siftline_central.store.journal import Entry, Kind
from siftline_central.store.records import JobRecord, Trained
from siftline_central.store.sites import Site
from siftline_common.errors import InputError, ProtocolError
from siftline_common.protocol.framing import Topics
from siftline_common.protocol.messages import CheckIn, Fetch, Piece
from siftline_common.protocol.reports import Report
from siftline_common.release.runtime import Model, ModelLoader
from siftline_common.transport import (
    Connect,
    Connected,
    Dialer,
    Disconnected,
    LinkEvent,
    Publish,
    Received,
)
from siftline_common.units import format_duration

log = logging.getLogger(__name__)
_RECONNECT_S = 10.0

Event = LinkEvent | JobResult
Action = Connect | Publish | TrainJob


@dataclass(frozen=True)
class _Running:
    job: TrainJob
    record: JobRecord
    asked: dict[int, commands.Retrain]  # by the numbers of the commands that it will answer


class CoordinatorCore:
    """Unless it is `deciding`, it does only what operators ask."""

    def __init__(
        self,
        store: Store,
        settings: ProjectSettings,
        now: float,
        rng: random.Random,
        *,
        load_model: ModelLoader = Model,
        deciding: bool = True,
    ) -> None:
        self._store = store
        self._settings = settings
        self._deciding = deciding
        self._policy = load_policy(settings.retraining.policy)
        self.topics = Topics(settings.broker.prefix, store.identity.project)
        self._fleet = fleet = Fleet(store, self.topics, settings)
        self._watch = Watch(store, settings, fleet, load_model)
        self._releaser = Releaser(store, settings, fleet, self._watch)
        self._dialer = Dialer(now, rng, _RECONNECT_S)
        self._last_job = store.history.last_job()
        self._running: _Running | None = None
        self._last_command = 0
        self._asked: dict[int, commands.Retrain] = {}  # these wait for the next job
        self.wake_at = now
        with store.transaction:
            store.history.set_training(None)

    def step(self, events: Iterable[Event], now: float, wall: float) -> list[Action]:
        actions: list[Action] = []
        with self._store.transaction:
            for event in events:
                self._handle(event, now, wall)
            self._serve_commands(now, wall)
            self._releaser.poll(now, wall, deciding=self._deciding)
            if retrain := self._decide(now, wall):
                actions.append(self._begin_job(retrain))
            self._releaser.save(now)
            if not self._dialer.connected and now >= self._dialer.due_at:
                actions.append(self._dialer.dial(now))
            actions += self._fleet.flush(now)
        waits_s = (
            self._watch.due_in_s(wall),
            self._periodic_in_s(wall),
            self._releaser.due_at - wall,
        )
        self.wake_at = min(
            self._fleet.wake_at,
            math.inf if self._dialer.connected else self._dialer.due_at,
            *(now + wait_s + 1e-3 for wait_s in waits_s if wait_s > 0),
        )
        return actions

    def _handle(self, event: Event, now: float, wall: float) -> None:
        match event:
            case Received():
                self._receive(event, now, wall)
            case Connected() | Disconnected():
                self._dialer.note(event, now)
                if self._dialer.connected:
                    self._fleet.greet()
            case Trained() | JobFailed():
                self._end_job(event, wall)
                self._releaser.save(now)

    def _receive(self, event: Received, now: float, wall: float) -> None:
        site = self._fleet.sender_of(event.topic, event.payload)
        if site is None:
            return
        try:
            message = self._fleet.open(site, event.payload)
        except ProtocolError as error:
            site.bad_messages += 1
            if site.bad_messages.bit_count() == 1:  # the 1st, 2nd, 4th…, so a flood fills no log
                log.warning("ignored on the topic of %r: %s", site.name, error)
            return
        if site.heard_at is None:
            log.info("%r has joined", site.name)
        site.heard_at = wall
        match message:
            case CheckIn():
                self._fleet.check_in(site, message)
            case Fetch():
                self._fleet.fetch(site, message)
            case Piece():
                hear = functools.partial(self._note_report, site, now, wall)
                self._fleet.send(site, take_piece(self._store, site, message, wall, hear))

    def _note_report(self, site: Site, now: float, wall: float, report: Report) -> None:
        self._watch.note_report(site, report, now, wall)
        self._releaser.note_duels(site, report.duels)

    def _serve_commands(self, now: float, wall: float) -> None:
        for number, command in self._store.commands.open_after(self._last_command):
            self._last_command = number
            if isinstance(command, commands.Retrain):
                self._asked[number] = command
                continue
            try:
                self._carry_out(command, now, wall)
                outcome = Outcome(release=self._releaser.rollout.current)
            except InputError as error:
                outcome = Outcome(mistake=str(error))
            self._store.commands.finish(number, outcome)
        if self._asked and self._releaser.rollout.pinned:
            mistake = f"release {self._releaser.rollout.current} is pinned; unpin it first"
            self._answer(self._asked, Outcome(mistake=mistake))
            self._asked = {}

    def _carry_out(self, command: Command, now: float, wall: float) -> None:
        match command:
            case commands.AddSite():
                self._fleet.add(command, now)
            case commands.LabelSamples(labels):
                self._store.samples.label(labels)
            case commands.Rollback(to):
                self._releaser.roll_back(to, wall)
            case commands.Pin(release):
                self._releaser.pin(release, wall)
            case commands.Unpin():
                self._releaser.unpin(wall)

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

    def _end_job(self, result: JobResult, wall: float) -> None:
        assert self._running is not None
        job, record, asked = vars(self._running).values()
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
