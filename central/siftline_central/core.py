"""The coordinator's core. It owns no socket, thread, clock or global random state.

A shell calls `step` with what has happened, carries out the actions that come back, and calls again
by `wake_at`, or sooner to have commands served. Each call is one transaction, committed before it
returns: so nothing is acknowledged that is not on disk. After an exception, the core's memory is
ahead of its store, and the shell must build a new core.

`now` is monotonic and drives timers. `wall` is the calendar time, which is stored.
"""

import functools
import math
import random
from collections.abc import Iterable, Mapping

import msgspec

from siftline_central.config import ProjectSettings
from siftline_central.decisions.rollout import Releaser
from siftline_central.decisions.watch import Watch
from siftline_central.exchange.taking import take_import
from siftline_central.fleet import SITE_SETTINGS, Fleet
from siftline_central.ingest import take_piece
from siftline_central.jobs import (
    PROGRESS,
    CancelJob,
    Job,
    JobFailed,
    JobNews,
    Progressed,
    Studied,
    TrialEnded,
)
from siftline_central.labelling import editing
from siftline_central.removal import Removal
from siftline_central.retraining import Request, Retraining
from siftline_central.store import commands, edits
from siftline_central.store.commands import Command, Outcome
from siftline_central.store.database import Store
from siftline_central.store.records import Trained
from siftline_central.store.sites import Site
from siftline_central.studies import Studies
from siftline_common.errors import InputError
from siftline_common.protocol.framing import Topics
from siftline_common.protocol.messages import CheckIn, Fetch, Piece
from siftline_common.protocol.parcels import Update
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

_RECONNECT_S = 10.0

Event = LinkEvent | JobNews
Action = Connect | Publish | Job | CancelJob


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
        self.topics = Topics(settings.broker.prefix, store.identity.project)
        self._fleet = fleet = Fleet(store, self.topics, settings)
        self._watch = Watch(store, settings, fleet, load_model)
        self._releaser = Releaser(store, settings, fleet, self._watch)
        self._retraining = Retraining(
            store, settings, fleet, self._watch, self._releaser, deciding=deciding
        )
        self._studies = Studies(store, settings, self._retraining, deciding=deciding)
        self._removal = Removal(store, settings.retention, fleet, deciding=deciding)
        self._dialer = Dialer(now, rng, _RECONNECT_S)
        self._last_command = 0
        self.wake_at = now
        with store.transaction:
            store.history.set_training(None)
            store.journal.remember(SITE_SETTINGS, msgspec.msgpack.encode(settings.site))

    @property
    def admitted(self) -> Mapping[str, bytes]:
        """The keys of the sites that are not revoked, by address. A change gives a new object."""
        return self._fleet.admitted

    @property
    def connected(self) -> bool:
        return self._dialer.connected

    def step(self, events: Iterable[Event], now: float, wall: float) -> list[Action]:
        actions: list[Action] = []
        self._removal.scrub(now, wall, working=not self._retraining.idle)
        with self._store.transaction:
            for event in events:
                self._handle(event, now, wall)
            self._serve_commands(now, wall)
            self._removal.poll(now, wall)
            if study := self._studies.poll(wall):
                actions.append(study)
            if job := self._retraining.poll(now, wall):
                actions.append(job)
            if not self._dialer.connected and now >= self._dialer.due_at:
                actions.append(self._dialer.dial(now))
            actions += self._fleet.flush(now)
        self.wake_at = min(
            self._fleet.wake_at,
            self._removal.wake_at,
            self._retraining.calls.due_at,
            math.inf if self._dialer.connected else self._dialer.due_at,
            now + self._retraining.due_in_s(wall) + 1e-3,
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
            case Progressed():
                self._store.journal.remember(PROGRESS, msgspec.msgpack.encode(event))
            case TrialEnded() | Studied():
                self._studies.hear(event, wall)
            case JobFailed() if self._studies.searching:
                self._studies.hear(event, wall)
            case Trained() | JobFailed():
                self._retraining.end_job(event, wall)
                self._releaser.save(now)

    def _receive(self, event: Received, now: float, wall: float) -> None:
        if (received := self._fleet.receive(event, now, wall)) is None:
            return
        site, message = received
        match message:
            case CheckIn():
                self._fleet.check_in(site, message)
            case Fetch():
                self._fleet.fetch(site, message)
            case Piece():
                hear = functools.partial(self._hear, site, now, wall)
                before = site.samples
                ack = take_piece(self._store, site, message, wall, hear)
                self._fleet.acknowledge(site, ack, site.samples - before)

    def _hear(self, site: Site, now: float, wall: float, parcel: Report | Update) -> None:
        if isinstance(parcel, Update):
            self._retraining.calls.take(site, parcel, now)
            return
        site.backlog = parcel.backlog or site.backlog
        self._watch.note_report(site, parcel, now, wall)
        self._releaser.note_duels(site, parcel.duels)

    def _serve_commands(self, now: float, wall: float) -> None:
        for number, command in self._store.commands.open_after(self._last_command):
            self._last_command = number
            try:
                self._carry_out(number, command, now, wall)
            except InputError as error:
                self._store.commands.finish(number, Outcome(mistake=str(error)))

    def _carry_out(self, number: int, command: Command, now: float, wall: float) -> None:
        def answer(outcome: Outcome, _: float) -> None:
            self._store.commands.finish(number, outcome)

        match command:
            case commands.Retrain(canary):
                self._retraining.ask(Request(answer, canary))
            case edits.EditSamples() | edits.UndoEdit() | edits.NameClass():
                editing.carry_out(self._store, number, command, wall)
                answer(Outcome(), wall)
            case commands.Import():
                take_import(self._store, number, command, wall)
                answer(Outcome(), wall)
            case commands.Tune():
                self._studies.ask(number, command)
            case commands.Delete():
                self._removal.ask(number, command)
            case commands.Deploy():
                self._studies.deploy(command, answer)
            case _:
                self._change(command, now, wall)
                answer(Outcome(release=self._releaser.rollout.current), wall)

    def _change(self, command: Command, now: float, wall: float) -> None:
        match command:
            case commands.AddSite():
                self._fleet.add(command)
            case commands.Revoke(name):
                self._fleet.revoke(name)
            case commands.SetSite():
                self._fleet.adjust(command, now)
            case commands.LabelSamples(labels):
                self._store.samples.label(labels)
            case commands.Rollback(to):
                self._releaser.roll_back(to, wall)
            case commands.Pin(release):
                self._releaser.pin(release, wall)
            case commands.Unpin():
                self._releaser.unpin(wall)
