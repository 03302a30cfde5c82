"""Taking each unlabelled sample to the teacher, oldest first, and outlasting its faults.

When a batch fails, its samples are tried one by one. One that fails while the teacher answers for
another is left to people. While the teacher answers for none, nothing is passed over, and the tries
grow rarer.
"""

import logging
import queue
import random
import threading
import time
from pathlib import Path

import msgspec

from siftline_central.labelling.classes import offered_classes
from siftline_central.labelling.guessing import batch_limit
from siftline_central.labelling.settings import LabellingSettings, is_onnx
from siftline_central.labelling.teacher_worker import Reply
from siftline_central.store import database
from siftline_central.store.database import Store
from siftline_central.store.guesses import UNMARKED
from siftline_central.store.samples import LabelledBy
from siftline_common.children import Child
from siftline_common.samples.labels import respelled
from siftline_common.units import format_duration

log = logging.getLogger(__name__)
_NAME = "teacher"
_BATCH_SAMPLES, _BATCH_S = 256, 2.0
_FIRST_REST_S, _LONGEST_REST_S = 0.5, 120.0
_LOADING_S = 600.0  # it may have weights to download
_POLL_S = 0.05
_UNASKED = f"""FROM samples INDEXED BY samples_selected WHERE audit_level IS NULL
    AND (label IS NOT NULL) = 0 AND position > ? AND {UNMARKED} ORDER BY position LIMIT ?"""


class Progress(msgspec.Struct):
    """Of one teacher at one confidence. Every sample up to `reached` has had its turn."""

    teacher: str = ""
    setup: str = ""
    reached: int = 0
    unsure: int = 0
    failed: int = 0
    last_failure: str = ""
    strangers: int = 0  # answers that are no class
    last_stranger: str = ""
    problem: str = ""  # at present

    @classmethod
    def of(cls, store: Store) -> "Progress":
        saved = store.journal.memory(_NAME)
        return msgspec.msgpack.decode(saved, type=cls) if saved else cls()

    def save(self, store: Store) -> None:
        store.journal.remember(_NAME, msgspec.msgpack.encode(self))

    def backlog(self, store: Store, most: int) -> tuple[int, float | None]:
        """How many samples wait, and when the first of them came."""
        database = store.transaction
        query = f"SELECT count(*) FROM (SELECT 1 {_UNASKED})"
        (count,) = database.execute(query, [self.reached, most]).fetchone()
        first = database.execute(f"SELECT received_at {_UNASKED}", [self.reached, 1]).fetchone()
        return count, first[0] if first else None


class _Process:
    """Started when it is needed, and again after it has been ended."""

    def __init__(self, store: Store, settings: LabellingSettings, stop: threading.Event) -> None:
        self._arguments = [str(store.folder / database.FILE), settings.teacher]
        self._timeout_s = settings.teacher_timeout_s
        self._stop = stop
        self._child: Child | None = None
        self._replies: queue.Queue[Reply | None] = queue.Queue()

    def start(self) -> str:
        """Returns why it cannot, or nothing."""
        if self._child is not None and self._child.exit_code is None:
            return ""
        self.close()
        self._replies = queue.Queue()
        module = "siftline_central.labelling.teacher_worker"
        self._child = Child(module, self._arguments, Reply, self._replies.put)
        if problem := self._reply("load", max(_LOADING_S, self._timeout_s)).problem:
            self.close()
        return problem

    def ask(self, positions: list[int]) -> Reply:
        if problem := self.start():
            return Reply(problem=problem)
        assert self._child is not None
        self._child.send(positions)
        return self._reply("answer", self._timeout_s)

    def close(self) -> None:
        if self._child is not None:
            self._child.close()
            self._child = None

    def _reply(self, verb: str, timeout_s: float) -> Reply:
        assert self._child is not None
        deadline = time.monotonic() + timeout_s
        while time.monotonic() < deadline and not self._stop.is_set():
            try:
                reply = self._replies.get(timeout=_POLL_S)
            except queue.Empty:
                continue
            return reply or Reply(problem=f"its process ended with code {self._child.exit_code}")
        self.close()
        if self._stop.is_set():
            raise InterruptedError
        return Reply(problem=f"it did not {verb} within {format_duration(timeout_s)}")


class Teaching:
    def __init__(self, store: Store, settings: LabellingSettings, stop: threading.Event) -> None:
        self._store = store
        self._settings = settings
        self._process = _Process(store, settings, stop)
        self._progress = Progress.of(store)
        self._batch = 1
        self._singly_to = 0  # the end of a batch that failed
        self._rest_s = _FIRST_REST_S
        self._loaded = False

    def close(self) -> None:
        self._process.close()

    def step(self, _: float) -> float | None:
        """Returns how long to rest, or None if all is done."""
        if not self._loaded:  # now, so that a wrong name shows before any sample comes
            self._begin("it is loading")
            if problem := self._process.start():
                return self._suffer(problem)
            self._loaded = True
            self._begin("")
        if not (waiting := self._waiting()):
            return None
        size = 1 if waiting[0] <= self._singly_to else self._batch
        batch, began = waiting[:size], time.monotonic()
        reply = self._process.ask(batch)
        if not reply.problem:
            wanted_s = min(_BATCH_S, self._settings.teacher_timeout_s / 10)
            fitting = int(len(batch) * wanted_s / (time.monotonic() - began))
            self._batch = max(1, min(fitting, 4 * self._batch))
        elif len(batch) > 1:
            self._singly_to = batch[-1]
            return self._suffer(reply.problem)
        else:
            self._suffer(reply.problem)  # the next tries may take long
            if not waiting[1:] or self._process.ask([random.choice(waiting[1:])]).problem:
                return self._rest_s
            reply = self._process.ask(batch)
        self._take(batch, reply)
        return 0

    def _begin(self, problem: str) -> None:
        """Another teacher, or the same after a change, is asked about all that are unlabelled."""
        name = self._settings.teacher
        file = Path(name if is_onnx(name) else name.rpartition(":")[0])
        changed = file.stat().st_mtime if file.is_file() else 0
        setup = f"{self._settings.teacher_confidence} {changed}"
        if (self._progress.teacher, self._progress.setup) != (name, setup):
            self._progress = Progress(name, setup)
        if not (problem and self._progress.problem):
            self._progress.problem = problem
        with self._store.transaction:
            self._progress.save(self._store)

    def _waiting(self) -> list[int]:
        most = max(2, batch_limit(self._store, _BATCH_SAMPLES))
        query = f"SELECT position {_UNASKED}"
        return [
            p for (p,) in self._store.transaction.execute(query, [self._progress.reached, most])
        ]

    def _suffer(self, problem: str) -> float:
        if problem != self._progress.problem:
            log.warning("the teacher failed, and will be tried again: %s", problem)
            self._progress.problem = problem
            with self._store.transaction:
                self._progress.save(self._store)
        self._rest_s = min(2 * self._rest_s, _LONGEST_REST_S)
        return self._rest_s

    def _take(self, batch: list[int], reply: Reply) -> None:
        progress, classes = msgspec.structs.replace(self._progress), offered_classes(self._store)
        if reply.problem:
            progress.failed, progress.last_failure = progress.failed + 1, reply.problem
        labels, names = [], respelled((label for _, label, _ in reply.opinions), classes)
        for (position, _, confidence), name in zip(reply.opinions, names, strict=True):
            if name is None or confidence < self._settings.teacher_confidence:
                progress.unsure += 1
            elif name not in classes:
                progress.strangers, progress.last_stranger = progress.strangers + 1, name
            else:
                labels.append((position, name))
        progress.reached, progress.problem = batch[-1], ""
        with self._store.transaction:
            self._store.samples.label(labels, LabelledBy.TEACHER)
            progress.save(self._store)
        self._progress, self._rest_s = progress, _FIRST_REST_S
