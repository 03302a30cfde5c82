"""What passes between a core and its connection to the broker.

A transport promises best-effort publish and subscribe, and never reconnects by itself: connecting
costs bytes, so the core decides when.
"""

import logging
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from siftline_common.repeats import Repeats

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Connected:
    """The broker has confirmed the subscription."""


@dataclass(frozen=True)
class Disconnected:
    """The connection ended, or the attempt failed."""

    reason: str


@dataclass(frozen=True)
class Received:
    topic: str
    payload: bytes


@dataclass(frozen=True)
class Overhead:
    """Packets other than PUBLISH crossed the link: a handshake or a ping."""

    uplink_bytes: int = 0
    downlink_bytes: int = 0


LinkEvent = Connected | Disconnected | Received | Overhead
Listener = Callable[[LinkEvent], None]


@dataclass(frozen=True)
class Connect:
    """Drop any connection, and try a new one."""


@dataclass(frozen=True)
class HangUp:
    """Drop any connection. No event follows but its Overhead."""


@dataclass(frozen=True)
class Publish:
    topic: str
    payload: bytes


LinkAction = Connect | HangUp | Publish


class Transport(Protocol):
    def send(self, action: LinkAction) -> None:
        """Never blocks. A Publish without a connection is lost."""

    def close(self) -> None: ...


def backoff_s(failures: int, first_s: float, longest_s: float, rng: random.Random) -> float:
    """A wait that doubles with each failure, with jitter so that a fleet does not act as one."""
    return min(first_s * 2.0 ** min(failures, 30), longest_s) * rng.uniform(0.75, 1.25)


class Dialer:
    """Tracks whether there is a connection, and when to try for the next."""

    _ATTEMPT_S = 60.0
    _STEADY_S = 60.0
    _FLAPS = 3

    def __init__(self, now: float, rng: random.Random, longest_wait_s: float) -> None:
        self.connected = False
        self.due_at = now
        self.problem = ""
        self._rng = rng
        self._longest_wait_s = longest_wait_s
        self._failures = 0
        self._connected_at = now
        self._flaps = 0
        self._repeats = Repeats(times=self._FLAPS)
        self._log_says_connected = False

    def note(self, event: Connected | Disconnected, now: float) -> None:
        if isinstance(event, Connected):
            if not self._log_says_connected:
                log.info("connected to the broker")
            self._log_says_connected = True
            self.connected, self.problem, self._connected_at = True, "", now
            return
        # Only a connection that lasted clears the record: clones knock each other off at once.
        if self.connected and now - self._connected_at > self._STEADY_S:
            self._failures = self._flaps = 0
        self._flaps += self.connected
        reason = event.reason
        if self.connected and self._flaps > self._FLAPS:
            reason += " again, as when two processes run with one identity"
        if reason != self.problem and self._repeats.allows(reason, now):
            log.warning("no connection to the broker: %s", reason)
            self._log_says_connected = False
        self.connected, self.problem = False, reason
        self.due_at = now + self._wait_s()

    def dial(self, now: float) -> Connect:
        self._failures += 1
        self.due_at = now + self._ATTEMPT_S + self._wait_s()
        return Connect()

    def _wait_s(self) -> float:
        return backoff_s(self._failures, 0.25, self._longest_wait_s, self._rng)
