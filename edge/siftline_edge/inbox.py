"""The bounded queue between callers' threads and the one thread that owns the core."""

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

from siftline_common.errors import SiftlineError
from siftline_common.schema import batch_bytes
from siftline_common.transport import Received
from siftline_edge.core import AgentCore, Event, Overflowed
from siftline_edge.predictor import Observed, merged

QUEUE_BYTES = 64_000_000
_ENTRY_BYTES = 600  # the Python objects around one batch
_GATHER_S = 0.1  # predictions wait this long for company, and a crash can lose that much
_LINK_EVENTS = 1000
_LONGEST_WAIT_S = 600.0

Result = TypeVar("Result")


@dataclass(frozen=True)
class Request:
    call: Callable[[AgentCore], Any]
    reply: Future[Any]


class Inbox:
    def __init__(self, first_id: int) -> None:
        self.closed = False
        self._process = os.getpid()
        self._next_id = first_id
        self._lock = threading.Lock()
        self._anything = threading.Event()
        self._urgent = threading.Event()
        self._observed: list[Observed] = []
        self._observed_bytes = 0
        self.overflowed = 0
        self._link: list[Event] = []
        self._requests: list[Request] = []

    @property
    def forked(self) -> bool:
        return os.getpid() != self._process

    def take_ids(self, count: int) -> int:
        """The first of `count` consecutive ids."""
        self._refuse_if_forked()
        with self._lock:
            self._next_id += count
            return self._next_id - count

    def put_observed(self, batch: Observed) -> None:
        """Prediction never waits: overflow is counted."""
        with self._lock:
            self._refuse_if_closed()
            if self._observed_bytes >= QUEUE_BYTES:
                self.overflowed += len(batch.inputs)
                return
            if not self._observed:
                self._anything.set()
            self._observed.append(batch)
            self._observed_bytes += batch_bytes(batch.inputs) + batch.embeddings.nbytes
            self._observed_bytes += _ENTRY_BYTES
            if self._observed_bytes >= QUEUE_BYTES // 8:  # joining them takes as much again
                self._hurry()

    def put(self, event: Event) -> None:
        with self._lock:
            if len(self._link) < _LINK_EVENTS or not isinstance(event, Received):
                self._link.append(event)  # the protocol makes up for a message dropped in a flood
            self._hurry()

    def ask(self, call: Callable[[AgentCore], Result]) -> Future[Result]:
        """Have the core's thread run `call`, after all that is queued now."""
        self._refuse_if_forked()
        reply: Future[Result] = Future()
        with self._lock:
            self._refuse_if_closed()
            self._requests.append(Request(call, reply))
            self._hurry()
        return reply

    def close(self) -> None:
        with self._lock:
            self.closed = True
            self._hurry()

    def wait(self, timeout_s: float) -> None:
        if self._anything.wait(min(timeout_s, _LONGEST_WAIT_S)):
            self._urgent.wait(_GATHER_S)

    def drain(self) -> tuple[list[Event], list[Request]]:
        with self._lock:
            observed, link, overflowed = self._observed, self._link, self.overflowed
            self._observed, self._link, self.overflowed, self._observed_bytes = [], [], 0, 0
            requests = self._take_requests()
        return [*merged(observed), Overflowed(overflowed), *link], requests

    def take_requests(self) -> list[Request]:
        """Only the requests. Samples stay queued for when the core is back."""
        with self._lock:
            self._link.clear()
            return self._take_requests()

    def count_lost(self, events: Iterable[Event]) -> None:
        """The core failed to commit `events`."""
        with self._lock:
            for event in events:
                if isinstance(event, Observed):
                    self.overflowed += len(event.inputs)
                elif isinstance(event, Overflowed):
                    self.overflowed += event.samples

    def _take_requests(self) -> list[Request]:
        requests, self._requests = self._requests, []
        self._anything.clear()
        self._urgent.clear()
        return requests

    def _hurry(self) -> None:
        self._anything.set()
        self._urgent.set()

    def _refuse_if_forked(self) -> None:
        if self.forked:
            raise SiftlineError(
                "an agent does not survive a fork; open it in the process that uses it"
            )

    def _refuse_if_closed(self) -> None:
        if self.closed:
            raise SiftlineError("this agent is closed")
