"""The live coordinator: the shell that joins the core to MQTT, the clock and child processes."""

import logging
import queue
import random
import sqlite3
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from siftline_central.brokers.access import coordinator_endpoint
from siftline_central.brokers.kept import KeptBroker
from siftline_central.config import ProjectSettings
from siftline_central.core import CoordinatorCore, Event
from siftline_central.jobs import CancelJob, Interim, Job, JobFailed, JobNews, TrainJob, TuneJob
from siftline_central.labelling.background import labelling
from siftline_central.store import database
from siftline_central.store.database import Store
from siftline_central.store.sites import keys_by_address
from siftline_central.training.features import FeatureCache
from siftline_central.training.remembering import RememberingLoader
from siftline_common.children import Child
from siftline_common.database import explain, has_room, is_disk_failure, naming_failures
from siftline_common.mqtt import MqttTransport
from siftline_common.repeats import Repeats
from siftline_common.steady import SteadyClock
from siftline_common.transport import LinkEvent, Received

log = logging.getLogger(__name__)
_POLL_S = 0.1  # how soon a command or a signal is noticed
_RECOVERY_S = 5.0
_IDLE_WORKER_S = 120.0  # a worker holds hundreds of MB, and takes seconds to start
_SILENT_WORKER_H = 12  # a user's own model may hang, and would hold up every later retrain
_QUEUED_MESSAGES = 5000
_MESSAGES_PER_COMMIT = 200


class Trainer:
    """Runs one job at a time in a worker process, which is kept for a while after each."""

    def __init__(self, store_path: Path, listener: Callable[[JobNews], None]) -> None:
        self._store_path = store_path
        self._listener = listener
        self._worker: Child | None = None
        self._replies: queue.SimpleQueue[JobNews | None] = queue.SimpleQueue()
        self._idle_since: float | None = time.monotonic()
        self._heard_at: float | None = None  # of a retrain; a study limits its trials itself

    def start(self, job: Job) -> None:
        if self._worker is None or self._worker.exit_code is not None:
            self.close()
            self._replies = queue.SimpleQueue()
            module = "siftline_central.training.worker"
            self._worker = Child(module, [str(self._store_path)], JobNews, self._replies.put)
        self._idle_since = None
        self._heard_at = time.monotonic() if isinstance(job, TrainJob) else None
        self._worker.send(job)

    def poll(self) -> None:
        if self._idle_since is not None and time.monotonic() - self._idle_since > _IDLE_WORKER_S:
            self.close()
        while self._worker and self._idle_since is None and not self._replies.empty():
            died = f"the training worker ended with code {self._worker.exit_code}"
            self._tell(self._replies.get() or JobFailed(died, crashed=True))
        if self._heard_at and time.monotonic() - self._heard_at > _SILENT_WORKER_H * 3600:
            self.close()
            self._tell(JobFailed(f"training made no progress for {_SILENT_WORKER_H} hours"))

    def _tell(self, news: JobNews) -> None:
        self._listener(news)
        if not isinstance(news, Interim):
            self._idle_since, self._heard_at = time.monotonic(), None
        elif self._heard_at:
            self._heard_at = time.monotonic()

    def close(self) -> None:
        """End the worker, and any job with it."""
        if self._worker is not None:
            self._worker.close()
            self._worker = self._heard_at = None


def serve(
    folder: Path,
    settings: ProjectSettings,
    done: Callable[[], bool],
    *,
    online: bool = True,
    wall: Callable[[], float] = time.time,
    pulse: Callable[[bool], None] = lambda _: None,
) -> None:
    """Run the coordinator until `done()`. The caller owns `folder`. Offline, it serves commands.

    `pulse` is told after each turn whether the broker is connected.
    """
    with naming_failures(folder / database.FILE), ExitStack() as resources:
        store = resources.enter_context(closing(Store(folder / database.FILE)))
        broker = None
        if online and not settings.broker.url:
            admitted = keys_by_address(store.sites.all())
            broker = KeptBroker(folder, settings.broker, store.identity, admitted)
            resources.callback(broker.close)
        if online:
            resources.enter_context(labelling(folder, settings.labelling, wall))
            log.info("serving through %s", settings.broker.address)
        repeats = Repeats()
        while not done():
            try:
                _serve_core(folder, store, settings, done, broker, online, wall, pulse)
            except (sqlite3.DatabaseError, OSError) as error:
                if not (online and is_disk_failure(error)):
                    raise
                # Nothing was acknowledged, so sites keep their samples until this passes.
                cause = explain(error, folder / database.FILE)
                if repeats.allows(cause, time.monotonic()):
                    log.error("cannot work for now, and will try again: %s", cause)
                _wait_for_room(folder, done)


def _wait_for_room(folder: Path, done: Callable[[], bool]) -> None:
    """A new core greets every site, and each then sends again what could not be stored."""
    while True:
        retry_at = time.monotonic() + _RECOVERY_S
        while not done() and time.monotonic() < retry_at:
            time.sleep(_POLL_S)
        if done() or has_room(folder):
            return


def _serve_core(
    folder: Path,
    store: Store,
    settings: ProjectSettings,
    done: Callable[[], bool],
    broker: KeptBroker | None,
    online: bool,
    wall: Callable[[], float],
    pulse: Callable[[bool], None],
) -> None:
    # Not a SimpleQueue: in Python 3.11 its `get` waits for ever if a signal outlasts the timeout.
    inbox: queue.Queue[Event] = queue.Queue()

    def hear(event: LinkEvent) -> None:
        if inbox.qsize() < _QUEUED_MESSAGES or not isinstance(event, Received):
            inbox.put(event)  # a site repeats a message that is dropped in a flood

    load_model = RememberingLoader(FeatureCache(folder))
    clock = SteadyClock(time.monotonic, time.time)
    core = CoordinatorCore(
        store, settings, clock(), random.Random(), deciding=online, load_model=load_model
    )
    endpoint = coordinator_endpoint(settings.broker, store.identity)
    with (
        closing(MqttTransport(endpoint, hear)) as transport,
        closing(Trainer(folder / database.FILE, inbox.put)) as trainer,
    ):
        events: list[Event] = []
        while not done():
            for action in core.step(events, clock(), wall()):
                if isinstance(action, TrainJob | TuneJob):
                    trainer.start(action)
                elif isinstance(action, CancelJob):
                    trainer.close()
                elif online:
                    transport.send(action)
            pulse(core.connected)
            trainer.poll()
            if broker:
                broker.poll(core.admitted)
            events = []
            with suppress(queue.Empty):
                events.append(inbox.get(timeout=_POLL_S))
                while len(events) < _MESSAGES_PER_COMMIT:
                    events.append(inbox.get_nowait())
