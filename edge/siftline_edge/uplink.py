"""What leaves a site, and when.

Every packet is paid for from the allowance before it leaves. They go in this order, and one that
waits for tokens holds back those after it: connect, check-in, fetch, report, labels, samples
or an update.

Nothing large is repeated on a timer. When an answer is overdue, the site sends a check-in and
pauses until that is answered, trying again with backoff. A broker keeps messages in order, so
whatever is still unanswered by then is lost, and only then is it sent again. A slow link thus costs
a few small check-ins, and a silent coordinator is sent no samples.
"""

import math
import random

from msgspec.structs import replace

from siftline_common.budget import RESERVE_BYTES
from siftline_common.protocol.framing import publish_bytes
from siftline_common.protocol.messages import (
    MAX_PROBLEM_CHARACTERS,
    Ack,
    CheckIn,
    Downlink,
    Fetch,
    Piece,
    Uplink,
)
from siftline_common.protocol.parcels import encode_parcel
from siftline_common.protocol.reports import Report, Tally
from siftline_common.protocol.sealing import Channel
from siftline_common.transport import (
    Connected,
    Dialer,
    Disconnected,
    HangUp,
    LinkAction,
    Overhead,
    Publish,
    backoff_s,
)
from siftline_edge.allowance import LIMIT_REACHED, Allowance, Cost
from siftline_edge.outbox import Kind, Outbox, Outgoing
from siftline_edge.packer import Packer
from siftline_edge.private.discretion import discreet, discreet_problem
from siftline_edge.reports import surge
from siftline_edge.state import SiteState
from siftline_edge.updates import Updates

PARCELS_IN_FLIGHT = 4
_PATIENCE_S = 10.0
_HEARTBEAT_S = 3600.0
_FIRST_REPORT_S = 5.0
_URGENT_REPORT_S = 60.0  # from a canary, or on a surge of mistakes
_RECONNECT_S = 120.0
_FORESIGHT_S = 3600.0  # samples stay lossless if this much of the budget would clear them
_FULL_PARCEL_BYTES = 8000  # this much gains little by waiting for more
_PIECE_HEADER_BYTES = 44  # the most that fields, seal and MQTT's length add to a piece's data
_CHECK_IN_BYTES, _CHECK_IN_PART = 80, 0.02  # a typical size, and the part of the budget it may take
_REPORT_PART = 0.05
_UPDATE_PART = 0.8
_HELD_TALLIES = 4
_FROM_PRIVATE = Kind.REPORTS, Kind.UPDATES


class Sender:
    def __init__(
        self,
        state: SiteState,
        channel: Channel[Downlink],
        outbox: Outbox,
        packer: Packer,
        updates: Updates,
        limit_bytes: float,
        now: float,
        rng: random.Random,
    ) -> None:
        self._state = state
        self._channel = channel
        self._outbox = outbox
        self._packer = packer
        self._updates = updates
        self._limit_bytes = limit_bytes
        self._rng = rng
        self._now = self.wake_at = now
        self._actions: list[LinkAction] = []
        self._dialer = Dialer(now, rng, _RECONNECT_S)
        self._handshake = Cost(state.invite.endpoint.handshake_bytes, connects=True)
        self._envelope_bytes = publish_bytes(channel.topic, 0) + _PIECE_HEADER_BYTES
        self._start, self._serial = rng.getrandbits(32), 0
        self._check_in_at = now
        self._unanswered = 0
        self._news = False
        self._fetch: Fetch | None = None
        self._overdue_at: dict[bytes, float] = {}  # what is in flight, by parcel or release
        self._packed_at = dict.fromkeys(Kind, -math.inf) | {Kind.REPORTS: now - state.report_age_s}
        self._refundable = False  # a handshake was paid for, and none of it has left yet
        self._report_s = _FIRST_REPORT_S
        self.configure(now)

    def configure(self, now: float) -> None:
        """Follow the current settings. A new budget starts with the tokens of the old one."""
        settings = self._state.settings
        self._allowance = Allowance(self._state, self._limit_bytes, now)
        self._packet_bytes = self._allowance.largest_packet_bytes
        self._linger_s = settings.linger_s
        self._longest_report_s = settings.report_every_s
        earning_s = _CHECK_IN_BYTES / (_CHECK_IN_PART * self._allowance.rate_bytes_per_s)
        self._heartbeat_s = max(_HEARTBEAT_S, earning_s)

    @property
    def busy(self) -> bool:
        """Whether an answer is awaited."""
        return bool(self._unanswered or self._overdue_at)

    def spare_bytes(self, seconds: float) -> float:
        """The size of a parcel that could leave in so many seconds."""
        allowance = self._allowance
        earned = allowance.sample_bytes + _UPDATE_PART * allowance.rate_bytes_per_s * seconds
        spare = min(earned, _UPDATE_PART * (allowance.left_bytes - RESERVE_BYTES))
        return spare * (1 - self._envelope_bytes / self._packet_bytes)

    def check_in_soon(self) -> None:
        self._news = True

    def note_link(self, event: Connected | Disconnected | Overhead, now: float) -> None:
        if isinstance(event, Overhead):
            self._state.counters.count_uplink("connection", event.uplink_bytes)
            self._state.counters.count_downlink("connection", event.downlink_bytes)
            self._refundable = False
            return
        if self._refundable:
            self._allowance.refund(self._handshake)
            self._refundable = False
        self._dialer.note(event, now)
        self._news = True
        self._state.connected = self._dialer.connected
        self._state.note_problem("broker", self._dialer.problem)

    def note_received(self, kind: str, size_bytes: int) -> None:
        self._state.counters.count_downlink(kind, size_bytes)
        if kind != "releases":
            self._allowance.pay_for_answer(size_bytes)

    def note_answer(self, serial: int, now: float) -> None:
        if serial == self._serial and self._unanswered:
            self._unanswered = 0
            self._state.note_problem("coordinator", "")
            self._check_in_at = now + self._heartbeat_s * self._rng.uniform(0.75, 1.25)
            self._overdue_at.clear()
            self._fetch = None

    def note_ack(self, ack: Ack) -> None:
        if self._outbox.acknowledge(ack):
            self._overdue_at.pop(ack.parcel, None)

    def poll(self, now: float) -> list[LinkAction]:
        """All that may leave now. Afterwards `wake_at` is when something more may."""
        self._now, self.wake_at, self._actions = now, math.inf, []
        self._allowance.advance(now)
        while self._send_next():
            pass
        self._state.report_age_s = now - self._packed_at[Kind.REPORTS]
        return self._actions

    def _send_next(self) -> bool:
        if not self._dialer.connected:
            return self._due(self._dialer.due_at) and self._connect()
        if self._allowance.left_bytes < 0:  # the next ping would pass the limit
            self._actions.append(HangUp())
            self.note_link(Disconnected(LIMIT_REACHED), self._now)
            return False
        if self._fetch and not self._updates.awaits(self._fetch):
            del self._overdue_at[self._fetch.package]
            self._fetch = None
        overdue_at = min(self._overdue_at.values(), default=math.inf)
        if self._news or self._due(self._check_in_at):
            return self._check_in()
        if self._unanswered:
            return False
        if self._due(overdue_at):
            return self._check_in()
        if self._fetch is None and (request := self._updates.fetch(self._allowance.chunks)):
            fetch, size_bytes = request
            # A release that waits for its own budget holds nothing back.
            if self._due(self._now + self._allowance.release_wait_s(size_bytes)):
                return self._send_fetch(fetch, size_bytes)
        for kind in _FROM_PRIVATE if self._state.private else Kind:
            parcels = self._outbox.parcels(kind)
            unsent = [parcel for parcel in parcels if parcel.tag not in self._overdue_at]
            if parcel := unsent[0] if unsent else self._pack(kind, len(parcels)):
                return self._send_piece(parcel)
        return False

    def _connect(self) -> bool:
        if not self._affords(self._handshake):
            return False
        self._allowance.pay(self._handshake)
        self._refundable = True
        self._actions.append(self._dialer.dial(self._now))
        return True

    def _check_in(self) -> bool:
        state = self._state
        if self._unanswered and not self._news:
            state.note_problem("coordinator", "the coordinator does not answer; is it running?")
        problem = state.problems.get("release") or state.problems.get("selector", "")
        message = CheckIn(
            self._start,
            self._serial + 1,
            state.desired.number if state.desired else 0,
            state.desired_tag,
            state.release or 0,
            state.backlog,
            (discreet_problem(problem) if state.private else problem)[:MAX_PROBLEM_CHARACTERS],
            state.shadow or 0,
            state.refused,
            state.private,
        )
        if not self._publish(message, "control"):
            return False
        wait_s = backoff_s(self._unanswered, _PATIENCE_S, self._heartbeat_s, self._rng)
        self._check_in_at, self._news = self._now + wait_s, False
        self._serial += 1
        self._unanswered += 1
        return True

    def _send_fetch(self, fetch: Fetch, size_bytes: int) -> bool:
        if not self._publish(fetch, "control", release_bytes=size_bytes):
            return False
        self._fetch = fetch
        self._overdue_at[fetch.package] = self._now + 3 * _PATIENCE_S
        return True

    def _send_piece(self, parcel: Outgoing) -> bool:
        end = parcel.held + self._packet_bytes - self._envelope_bytes
        piece = Piece(
            parcel.tag, parcel.held, len(parcel.content), parcel.content[parcel.held : end]
        )
        reserve = 1 if parcel.kind in (Kind.SAMPLES, Kind.UPDATES) else 0.5
        if not self._publish(
            piece, parcel.kind.value, reserve=reserve, audit_part=parcel.audit_part
        ):
            return False
        self._overdue_at[parcel.tag] = self._now + _PATIENCE_S
        return True

    def _pack(self, kind: Kind, in_flight: int) -> Outgoing | None:
        """A new parcel of this kind, if one is due."""
        parcel = None
        lingered_at = self._packed_at[kind] + self._linger_s
        if kind is Kind.SAMPLES:
            parcel = self._pack_samples(lingered_at) if in_flight < PARCELS_IN_FLIGHT else None
        elif in_flight or kind is Kind.UPDATES:
            return None
        elif kind is Kind.REPORTS:
            parcel = self._pack_report()
        elif self._outbox.has_labels_due() and self._due(lingered_at):
            parcel = self._outbox.add_labels()
        if parcel:
            self._packed_at[kind] = self._now
        return parcel

    def _pack_report(self) -> Outgoing | None:
        # The first reports come early, so that a new site soon shows at the coordinator.
        state = self._state
        earning_s = state.report_bytes / (_REPORT_PART * self._allowance.rate_bytes_per_s)
        usual_s = max(min(self._report_s, self._longest_report_s), earning_s)
        urgent = state.shadow or surge(state)
        wait_s = max(min(usual_s, _URGENT_REPORT_S), earning_s) if urgent else usual_s
        if not (state.tallies and self._due(self._packed_at[Kind.REPORTS] + wait_s)):
            return None
        report = Report(self._rng.getrandbits(63), list(state.tallies.values()), state.duels)
        if state.private and not (report := discreet(report, state.private_fewest)).tallies:
            state.tallies = dict(list(state.tallies.items())[-_HELD_TALLIES:])
            state.duels = [duel for duel in state.duels if duel.release in state.tallies]
            return None
        self._report_s = 2 * usual_s
        if earning_s > self._longest_report_s:
            report = report.shortened(state.release or 0)
        else:
            report = replace(report, backlog=state.backlog)
        total = sum(report.tallies, Tally(0))
        state.usual_error += (total.wrong - state.usual_error * total.labelled) / (
            total.labelled + 100
        )
        state.tallies, state.duels, state.duel_offers = {}, [], 0
        content = encode_parcel(report)
        self._state.report_bytes = len(content) + self._envelope_bytes
        return self._outbox.add(Kind.REPORTS, content, 1)

    def _pack_samples(self, lingered_at: float) -> Outgoing | None:
        model, ready = self._updates.model, self._packer.ready
        if model is None or not ready:
            return None
        allowance = self._allowance
        fidelity = self._packer.fidelity(
            model, allowance.sample_bytes + allowance.rate_bytes_per_s * _FORESIGHT_S
        )
        each = self._packer.bytes_each(model, fidelity)
        one = min(each + self._envelope_bytes, self._packet_bytes)
        full = max(
            one, min(_FULL_PARCEL_BYTES, self._packet_bytes, allowance.left_bytes - RESERVE_BYTES)
        )
        if ready * each >= full and self._state.short_of_bytes:
            due = self._affords(Cost(full, reserve=1))  # small parcels would waste scarce bytes
        else:
            due = (ready * each >= full and self._affords(Cost(full, reserve=1))) or (
                self._due(lingered_at) and self._affords(Cost(one, reserve=1))
            )
        if not due:
            return None
        room_bytes = min(allowance.sample_bytes, self._packet_bytes) - self._envelope_bytes
        return self._packer.pack(model, room_bytes, fidelity)

    def _publish(
        self,
        message: Uplink,
        kind: str,
        *,
        reserve: float = 0,
        release_bytes: int = 0,
        audit_part: float = 0,
    ) -> bool:
        payload = self._channel.seal(message)
        size = publish_bytes(self._channel.topic, len(payload))
        cost = Cost(size, reserve, release_bytes)
        if not self._affords(cost):
            return False
        self._allowance.pay(cost)
        self._actions.append(Publish(self._channel.topic, payload))
        if audit_bytes := round(size * audit_part):
            self._state.counters.count_uplink("audit", audit_bytes)
        self._state.counters.count_uplink(kind, size - audit_bytes)
        return True

    def _due(self, moment: float) -> bool:
        if moment > self._now:
            self.wake_at = min(self.wake_at, moment)
        return moment <= self._now

    def _affords(self, cost: Cost) -> bool:
        return self._due(self._now + self._allowance.wait_s(cost))
