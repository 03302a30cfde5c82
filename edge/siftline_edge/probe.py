"""One connection and one check-in from a site whose agent is stopped, paid for as the agent would.

To the coordinator it is a short start of that agent, so it does not look like a clone.
"""

import queue
import secrets
import sqlite3
import time
from contextlib import closing
from dataclasses import dataclass

from siftline_common.errors import ProtocolError
from siftline_common.mqtt import MqttTransport
from siftline_common.protocol.framing import publish_bytes
from siftline_common.protocol.messages import CheckIn, State
from siftline_common.protocol.sealing import site_channel, verify
from siftline_common.transport import (
    Connect,
    Connected,
    Disconnected,
    LinkEvent,
    Overhead,
    Publish,
    Received,
)
from siftline_edge.allowance import LIMIT_REACHED, Allowance, Cost
from siftline_edge.state import load_state, save_state


@dataclass
class Contact:
    affordable: bool = True
    connected: bool = False
    failure: str = ""  # of the connection
    answered: bool = False
    bad_answer: str = ""


class Probe:
    """Its caller owns the site's folder."""

    def __init__(self, database: sqlite3.Connection, limit_bytes: float) -> None:
        self._database = database
        self._state = state = load_state(database)
        self._allowance = Allowance(state, limit_bytes, time.monotonic())
        self._channel = site_channel(state.invite.topics, state.invite.address, state.invite.key)
        self._events: queue.Queue[LinkEvent] = queue.Queue()
        self._contact = Contact()

    def run(self, timeout_s: float) -> Contact:
        """The broker and the coordinator each get `timeout_s`."""
        state, contact, endpoint = self._state, self._contact, self._state.invite.endpoint
        check_in = CheckIn(
            secrets.randbits(32),
            serial=1,
            desired_number=state.desired.number if state.desired else 0,
            desired_tag=state.desired_tag,
            release=state.release or 0,
            backlog=state.backlog,
            shadow=state.shadow or 0,
            refused=state.refused,
            private=state.private,
        )
        message = Publish(self._channel.topic, self._channel.seal(check_in))
        size_bytes = publish_bytes(message.topic, len(message.payload))
        handshake = Cost(endpoint.handshake_bytes, connects=True)
        if self._allowance.wait_s(Cost(handshake.uplink_bytes + size_bytes, connects=True)) > 0:
            used_up = self._allowance.left_bytes < handshake.uplink_bytes + size_bytes
            return Contact(failure=LIMIT_REACHED) if used_up else Contact(affordable=False)
        self._pay(handshake)
        earlier_bytes = state.counters.uplink_bytes
        with closing(MqttTransport(endpoint, self._events.put)) as transport:
            transport.send(Connect())
            self._listen(timeout_s, until="connected")
            if contact.connected:
                self._pay(Cost(size_bytes))
                state.counters.count_uplink("control", size_bytes)
                transport.send(message)
                self._listen(timeout_s, until="answered")
            elif not contact.failure:
                contact.failure = f"{endpoint.broker}: no answer in {timeout_s:g} s"
        while not self._events.empty():
            self._note(self._events.get())
        if state.counters.uplink_bytes == earlier_bytes:
            self._allowance.refund(handshake)
        self._save()
        return contact

    def _listen(self, timeout_s: float, until: str) -> None:
        deadline = time.monotonic() + timeout_s
        while not (self._contact.failure or getattr(self._contact, until)):
            try:
                self._note(self._events.get(timeout=max(0, deadline - time.monotonic())))
            except queue.Empty:
                return

    def _note(self, event: LinkEvent) -> None:
        counters = self._state.counters
        match event:
            case Connected():
                self._contact.connected = True
            case Disconnected(reason):
                self._contact.failure = reason
            case Overhead(uplink_bytes, downlink_bytes):
                counters.count_uplink("connection", uplink_bytes)
                counters.count_downlink("connection", downlink_bytes)
            case Received(topic, payload):
                counters.count_downlink("control", publish_bytes(topic, len(payload)))
                self._allowance.pay_for_answer(publish_bytes(topic, len(payload)))
                try:
                    answer = self._channel.open(payload)
                    if isinstance(answer, State) and answer.signed:
                        verify(answer.signed, self._state.invite.coordinator_key)
                    self._contact.answered |= isinstance(answer, State)
                except ProtocolError as error:
                    self._contact.bad_answer = str(error)

    def _pay(self, cost: Cost) -> None:
        self._allowance.pay(cost)
        self._save()

    def _save(self) -> None:
        with self._database:
            save_state(self._database, self._state)
