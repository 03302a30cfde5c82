"""The coordinator's core. It owns no socket, thread, clock or global random state.

A shell calls `step` with what has happened, carries out the actions that come back, and calls again
by `wake_at`, or sooner to have commands served. Each call is one transaction, committed before it
returns: so nothing is acknowledged that is not on disk. After an exception, the core's memory is
ahead of its store, and the shell must build a new core.

`now` is monotonic and drives timers. `wall` is the calendar time, which is stored.
"""

import logging
import math
import random
from collections.abc import Iterable

import msgspec

from siftline_central.config import ProjectSettings
from siftline_central.decisions.worth import reason_to_wait
from siftline_central.fleet import Fleet
from siftline_central.ingest import take_piece
from siftline_central.jobs import JobFailed, JobResult, TrainJob, plan_job
from siftline_central.store.commands import AddSite, LabelSamples, Outcome, Retrain
from siftline_central.store.database import Store
from siftline_central.store.history import Issue, JobRecord, Release, Trained
from siftline_common.errors import ProtocolError
from siftline_common.protocol.framing import Topics
from siftline_common.protocol.messages import CheckIn, Fetch, Piece
from siftline_common.transport import (
    Connect,
    Connected,
    Dialer,
    Disconnected,
    LinkEvent,
    Publish,
    Received,
)

log = logging.getLogger(__name__)
_RECONNECT_S = 10.0

Event = LinkEvent | JobResult
Action = Connect | Publish | TrainJob


class CoordinatorCore:
    def __init__(
        self, store: Store, settings: ProjectSettings, now: float, rng: random.Random
    ) -> None:
        self._store = store
        self._settings = settings
        self.topics = Topics(settings.broker.prefix, store.identity.project)
        self._fleet = Fleet(store, self.topics, settings.site)
        self._dialer = Dialer(now, rng, _RECONNECT_S)
        self._last_job = store.history.last_job()
        self._running: JobRecord | None = None
        self._waiting: Trained | None = None  # a release that is not worth its bytes yet
        self._last_command = 0
        self._asked: list[int] = []  # Retrain commands that wait for the next job
        self._promised: list[int] = []  # and those that the running job will answer
        self.wake_at = now
        with store.transaction:
            store.history.set_training(None)

    def step(self, events: Iterable[Event], now: float, wall: float) -> list[Action]:
        actions: list[Action] = []
        with self._store.transaction:
            for event in events:
                self._handle(event, now, wall)
            self._serve_commands()
            if self._running is None and (self._asked or self._retrain_is_due(wall)):
                actions.append(self._begin_job(wall))
            if self._waiting and not self._reason_to_wait(self._waiting.release, wall):
                self._issue(self._waiting, self._last_job, now, wall)
            if not self._dialer.connected and now >= self._dialer.due_at:
                actions.append(self._dialer.dial(now))
            actions += self._fleet.flush(now)
        due_in_s = self._retrain_due_in_s(wall)
        self.wake_at = min(
            self._fleet.wake_at,
            math.inf if self._dialer.connected else self._dialer.due_at,
            now + due_in_s + 1e-3 if due_in_s > 0 else math.inf,
        )
        return actions

    def _handle(self, event: Event, now: float, wall: float) -> None:
        match event:
            case Received():
                self._receive(event, wall)
            case Connected() | Disconnected():
                self._dialer.note(event, now)
                if self._dialer.connected:
                    self._fleet.greet()
            case Trained() | JobFailed():
                self._end_job(event, now, wall)

    def _receive(self, event: Received, wall: float) -> None:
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
                self._fleet.send(site, take_piece(self._store, site, message, wall))

    def _serve_commands(self) -> None:
        for number, command in self._store.commands.open_after(self._last_command):
            self._last_command = number
            match command:
                case Retrain():
                    self._asked.append(number)
                    continue
                case AddSite():
                    self._fleet.add(command)
                case LabelSamples(labels):
                    self._store.samples.label(labels)
            self._store.commands.finish(number, Outcome())

    def _retrain_due_in_s(self, wall: float) -> float:
        # A calendar that was set back must not put retraining off until it catches up.
        return self._settings.retraining.every_s - abs(wall - self._last_job.began_at)

    def _retrain_is_due(self, wall: float) -> bool:
        if self._retrain_due_in_s(wall) > 0:
            return False
        new_labels = self._store.samples.labels_taken() - self._last_job.labels_taken
        return new_labels >= self._settings.retraining.min_new_labels

    def _begin_job(self, wall: float) -> TrainJob:
        self._running = JobRecord(wall, self._store.samples.labels_taken())
        self._promised, self._asked, self._waiting = self._asked, [], None
        number = self._fleet.highest_release + 1
        log.info("training release %d", number)
        self._store.history.set_training(number)
        base = self._store.history.latest().number
        uplink_bytes, seen = sum(site.uplink_bytes for site in self._fleet.sites), self._fleet.seen
        return plan_job(self._settings, number, base, uplink_bytes / seen if seen else 0)

    def _reason_to_wait(self, release: Release, wall: float) -> str:
        last = self._store.history.latest().issue
        if self._promised or last is None:  # an operator who asks for a release gets it
            return ""
        return reason_to_wait(
            gain=release.hoped_gain,
            size_bytes=release.size_bytes,
            seen_each=(self._fleet.seen - last.seen) / max(1, len(self._fleet.sites)),
            age_s=abs(wall - last.at),
            min_gain_per_kb=self._settings.retraining.min_gain,
            downlink_bytes_per_s=self._settings.site.downlink_bytes_per_s,
        )

    def _end_job(self, result: JobResult, now: float, wall: float) -> None:
        assert self._running is not None
        job, self._running = self._running, None
        self._store.history.set_training(None)
        if isinstance(result, JobFailed):
            log.error("training failed: %s", result.reason)
            # Its labels are still unlearnt, so they count toward the next try.
            self._record(
                JobRecord(job.began_at, self._last_job.labels_taken, failure=result.reason)
            )
        elif reason := self._reason_to_wait(result.release, wall):
            log.info("release %d waits: %s", result.release.number, reason)
            self._waiting = result
            self._record(msgspec.structs.replace(job, waits=reason))
        else:
            self._issue(result, job, now, wall)

    def _issue(self, trained: Trained, job: JobRecord, now: float, wall: float) -> None:
        release = self._store.history.add_release(trained, Issue(wall, self._fleet.seen))
        log.info("issued release %d, from %d samples", release.number, release.training_samples)
        self._fleet.roll_out(release, now)
        self._waiting = None
        self._record(JobRecord(job.began_at, job.labels_taken, release.number))

    def _record(self, job: JobRecord) -> None:
        self._store.history.add_job(job)
        for number in self._promised:
            self._store.commands.finish(number, Outcome(job.failure, job.release))
        self._last_job, self._promised = job, []
