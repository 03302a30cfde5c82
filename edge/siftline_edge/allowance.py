"""All the limits on a site's bytes, as one question: when may this exchange begin?

| Limit          | Counts                                                        |
| uplink budget  | whole MQTT packets that the site sends                        |
| uplink limit   | the same, since enrolment                                     |
| release budget | chunks of releases, when asked for; by default not the first  |
| data cap       | both directions, with the estimates of TCP and TLS in `wire`  |

Balances live in the site's state, so a restart grants nothing.
"""

import math
from dataclasses import dataclass

from siftline_common import wire
from siftline_common.budget import RESERVE_BYTES, TokenBucket
from siftline_common.protocol.framing import (
    DISCONNECT_BYTES,
    KEEPALIVE_S,
    MAX_PACKET_BYTES,
    PING_BYTES,
)
from siftline_common.protocol.messages import CHUNK_BYTES
from siftline_edge.state import SiteState

LIMIT_REACHED = "the site has used up its uplink_limit"
_LIMIT_NEAR = "the site is near its uplink_limit, and sends only control traffic"
_ANSWER_BYTES = 500  # the most that an answer without chunks takes


@dataclass(frozen=True)
class Cost:
    """`reserve` is the part of the control reserve that the exchange must leave: 1 for samples."""

    uplink_bytes: float
    reserve: float = 0
    release_bytes: int = 0
    connects: bool = False


class Allowance:
    def __init__(self, state: SiteState, limit_bytes: float, now: float) -> None:
        settings, endpoint = state.settings, state.invite.endpoint
        self._state = state
        self._limit_bytes = limit_bytes
        self._tls = endpoint.broker.tls
        # The client chooses when to ping, and a handshake may leave later than it was paid for. So
        # pings come off the rate beforehand, and one handshake and one ping come off the burst.
        self._uplink = TokenBucket(
            settings.rate_bytes_per_s - PING_BYTES / KEEPALIVE_S,
            settings.burst_bytes - endpoint.handshake_bytes - PING_BYTES,
            state.tokens,
            now,
        )
        self._releases = TokenBucket(
            settings.downlink_bytes_per_s, settings.downlink_burst_bytes, state.release_tokens, now
        )
        self._cap = TokenBucket(*wire.cap_bucket(*settings.data_cap_terms), state.cap_tokens, now)

    @property
    def rate_bytes_per_s(self) -> float:
        """What the site can keep up sending."""
        return min(self._uplink.rate_bytes_per_s, self._cap.rate_bytes_per_s)

    @property
    def largest_packet_bytes(self) -> int:
        return int(min(MAX_PACKET_BYTES, self._uplink.capacity - RESERVE_BYTES))

    @property
    def left_bytes(self) -> float:
        """Under the uplink limit, less a last ping and the goodbye."""
        return self._limit_bytes - self._state.counters.uplink_bytes - PING_BYTES - DISCONNECT_BYTES

    @property
    def sample_bytes(self) -> float:
        """What samples may take now."""
        capped = self._cap.tokens - wire.CAP_RESERVE_BYTES - self._on_wire(Cost(0))
        capped /= wire.packet_bytes(MAX_PACKET_BYTES, self._tls) / MAX_PACKET_BYTES
        return min(self._uplink.tokens - RESERVE_BYTES, self.left_bytes - RESERVE_BYTES, capped)

    @property
    def chunks(self) -> int:
        """How many chunks to ask for now: what there are tokens for, or else one to wait for."""
        tokens = self._releases.tokens if self._is_paced else math.inf
        return max(1, int(min(tokens, self._cap.tokens / 1.2) // CHUNK_BYTES))

    @property
    def _is_paced(self) -> bool:
        return self._state.settings.paces_first_release or not self._state.awaits_first_release

    def advance(self, now: float) -> None:
        for bucket in (self._uplink, self._releases, self._cap):
            bucket.advance(now)
        self._save()

    def wait_s(self, cost: Cost) -> float:
        """How long until `cost` can be paid, the release budget aside. Infinite if never."""
        uplink_bytes = cost.uplink_bytes + cost.reserve * RESERVE_BYTES
        if uplink_bytes > self.left_bytes:
            self._state.note_problem("limit", _LIMIT_NEAR if cost.reserve else LIMIT_REACHED)
            return math.inf
        return max(
            self._uplink.wait_s(uplink_bytes),
            self._cap.wait_s(self._on_wire(cost) + cost.reserve * wire.CAP_RESERVE_BYTES),
        )

    def release_wait_s(self, size_bytes: int) -> float:
        return self._releases.wait_s(size_bytes) if self._is_paced else 0

    def pay(self, cost: Cost) -> None:
        """The cap pays for an answer when it comes. Chunks are many, and are paid beforehand."""
        self._uplink.spend(cost.uplink_bytes)
        self._releases.spend(cost.release_bytes if self._is_paced else 0)
        answer_bytes = 0 if cost.connects else wire.packet_bytes(_ANSWER_BYTES, self._tls)
        self._cap.spend(self._on_wire(cost) - answer_bytes)
        self._save()

    def pay_for_answer(self, size_bytes: int) -> None:
        self._cap.spend(wire.packet_bytes(size_bytes, self._tls))
        self._save()

    def refund(self, connect: Cost) -> None:
        """The broker was never reached. Without this, an outage would empty the buckets."""
        self._uplink.spend(-connect.uplink_bytes)
        self._cap.spend(wire.FAILED_ATTEMPT_BYTES - self._on_wire(connect))
        self._save()

    def _on_wire(self, cost: Cost) -> float:
        if cost.connects:
            return wire.connection_bytes(cost.uplink_bytes, self._tls)
        chunks = -(-cost.release_bytes // CHUNK_BYTES)
        return (
            wire.packet_bytes(cost.uplink_bytes, self._tls)
            + wire.packet_bytes(_ANSWER_BYTES, self._tls)
            + (chunks and chunks * wire.packet_bytes(cost.release_bytes / chunks + 100, self._tls))
        )

    def _save(self) -> None:
        self._state.tokens = self._uplink.tokens
        self._state.release_tokens = self._releases.tokens
        self._state.cap_tokens = self._cap.tokens
