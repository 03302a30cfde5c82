"""The agent's core. It owns no socket, thread, clock or global random state.

A shell calls `step` with what has happened and the monotonic time, carries out the actions that
come back, and calls again by `wake_at`. Each call is one transaction, committed before it returns:
so the bucket has paid for a packet before the packet leaves. After an exception, the core's memory
is ahead of its database, and the shell must build a new core.
"""

import logging
import random
import sqlite3
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from siftline_common.errors import ProtocolError
from siftline_common.protocol.framing import publish_bytes
from siftline_common.protocol.messages import Ack, Chunk, Hello, State
from siftline_common.protocol.sealing import site_channel
from siftline_common.release.runtime import Model, ModelLoader
from siftline_common.transport import (
    Connected,
    Disconnected,
    LinkAction,
    LinkEvent,
    Overhead,
    Received,
)
from siftline_edge.audit import Auditor
from siftline_edge.local_head.head import Head
from siftline_edge.outbox import Kind, Outbox
from siftline_edge.packer import Packer
from siftline_edge.predictor import Observed
from siftline_edge.private.duty import Duty, LocalJob, LocalResult
from siftline_edge.private.switch import follow_setting
from siftline_edge.reports import Reporter
from siftline_edge.selection import Selection
from siftline_edge.selectors import Selector
from siftline_edge.settings import AgentSettings
from siftline_edge.spool import Spool
from siftline_edge.state import load_state, save_state
from siftline_edge.updates import Updates
from siftline_edge.uplink import Sender

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Overflowed:
    """These samples were answered, but the shell's queue had no room for them."""

    samples: int


Event = LinkEvent | Observed | Overflowed | LocalResult
Action = LinkAction | LocalJob


def first_sample_id(rng: random.Random) -> int:
    """Each start counts up from a random point, so ids stay unique when a disk is wiped."""
    return 2**62 + rng.getrandbits(61)


class AgentCore:
    def __init__(
        self,
        database: sqlite3.Connection,
        settings: AgentSettings,
        selector: Selector | None,
        load_model: ModelLoader,
        now: float,
        rng: random.Random,
    ) -> None:
        self._database = database
        self.state = state = load_state(database)
        state.problems, state.connected = {}, False
        self._channel = site_channel(state.invite.topics, state.invite.address, state.invite.key)
        with database:
            follow_setting(database, state, settings)
            self._updates = Updates(database, state, load_model)
            self._spool = spool = Spool(database, state.counters)
            self._outbox = outbox = Outbox(database, state)
            auditor = Auditor(state, spool, np.random.default_rng(rng.getrandbits(64)))
            packer = Packer(state, spool, auditor, outbox)
            reporter = Reporter(state, self._updates, np.random.default_rng(rng.getrandbits(64)))
            self._selection = Selection(
                database, state, settings, selector, spool, auditor, outbox, reporter
            )
            self._sender = Sender(
                state,
                self._channel,
                outbox,
                packer,
                self._updates,
                settings.uplink_limit_bytes,
                now,
                rng,
            )
            self._duty = Duty(state, settings, outbox, self._sender, now, rng)
            self._scored_by: tuple[Model, Selector] | None = None
            self._told = self._news
            if self.model:  # so that it answers from the first sample on
                self._selection.seat_head(self.model)
            save_state(database, state)

    @property
    def model(self) -> Model | None:
        return self._updates.model

    @property
    def head(self) -> Head | None:
        """The local head, while it answers."""
        return self._selection.tutor.answering if self._selection.tutor else None

    @property
    def wake_at(self) -> float:
        return self._sender.wake_at

    @property
    def busy(self) -> bool:
        """Whether the site awaits an answer from the coordinator."""
        return self._sender.busy

    @property
    def _news(self) -> tuple[object, ...]:
        """A change in any of these is worth a check-in."""
        return self.model, self.state.shadow, self.state.problems.get("release")

    def step(self, events: Iterable[Event], now: float, *, send: bool = True) -> list[Action]:
        """A shell that is closing passes `send=False`, so that nothing is paid for in vain."""
        with self._database:
            self._keep_scores_current()
            for event in events:
                self._handle(event, now)
            if self._told != self._news:
                self._told = self._news
                self._sender.check_in_soon()
            actions: list[Action] = []
            if send:
                actions += self._sender.poll(now)
                actions += self._duty.poll(self.model, now)
            self._save()
        return actions

    def label(self, labels: Sequence[tuple[str, str]]) -> list[bool]:
        """Take (id, label) pairs; False for each id that is unknown. Call `step` afterwards."""
        if self.model is None:
            return [False] * len(labels)
        with self._database:
            self._keep_scores_current()
            known = self._selection.label(labels, self.model)
            self._save()
        return known

    def _handle(self, event: Event, now: float) -> None:
        counters = self.state.counters
        match event:
            case Observed():
                self._selection.observe(event, self.model or event.model)
            case Overflowed(samples):
                counters.seen += samples
                counters.overflowed += samples
            case Connected() | Disconnected() | Overhead():
                self._sender.note_link(event, now)
            case LocalResult():
                self._duty.finish(event)
            case Received():
                self._receive(event, now)

    def _receive(self, event: Received, now: float) -> None:
        kind = "control"
        try:
            match self._channel.open(event.payload):
                case State(serial, signed):
                    if signed and self._updates.accept(signed):
                        self._sender.configure(now)
                        if not self._updates.fetch():  # or else the swap will confirm it
                            self._sender.check_in_soon()
                    self._sender.note_answer(serial, now)
                    self.state.note_problem("message", "")
                case Ack() as ack:
                    self._sender.note_ack(ack)
                case Chunk() as chunk:
                    kind = "releases"
                    self._updates.take(chunk)
                case Hello():
                    self._sender.check_in_soon()
        except ProtocolError as error:
            if self.state.problems.get("message") != str(error):
                log.warning("ignored: %s", error)
            self.state.note_problem("message", str(error))
            self.state.counters.bad_messages += 1
        self._sender.note_received(kind, publish_bytes(event.topic, len(event.payload)))
        self._keep_scores_current()

    def _keep_scores_current(self) -> None:
        """Scores compare only within one release and selector, and a restart may change either."""
        if self.model and self._scored_by != (self.model, self._selection.selector):
            before = self._scored_by[0] if self._scored_by else self.model
            if before.conduct.concept != self.model.conduct.concept:
                self._selection.drop_outdated(self.model)
            self._scored_by = self.model, self._selection.selector
            self._selection.seat_head(self.model)
            self._selection.size_spool(self.model)
            self._selection.rescore(self.model)

    def _save(self) -> None:
        in_flight = sum(parcel.items for parcel in self._outbox.parcels(Kind.SAMPLES))
        self.state.waiting = len(self._spool) + in_flight
        save_state(self._database, self.state)
