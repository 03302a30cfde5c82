"""The broker that the coordinator runs, embedded or served, started again if it dies."""

import logging
import os
import queue
import signal
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from siftline_central.brokers import embedded, mosquitto
from siftline_central.brokers.readiness import find_mosquitto
from siftline_central.brokers.settings import BrokerSettings
from siftline_central.store.database import Identity
from siftline_common.children import Child
from siftline_common.errors import SiftlineError

log = logging.getLogger(__name__)
_START_S = 60.0
_RECOVERY_S = 5.0


class KeptBroker:
    """`admitted` maps the address of each site that may log in to its key."""

    def __init__(
        self,
        folder: Path,
        settings: BrokerSettings,
        identity: Identity,
        admitted: Mapping[str, bytes],
    ) -> None:
        self._folder = folder / mosquitto.FOLDER
        self._settings = settings
        self._identity = identity
        self._admitted = admitted
        self._retry_at = 0.0
        self._child: Child | None = None
        self._start()

    def poll(self, admitted: Mapping[str, bytes]) -> None:
        if self._child and self._child.exit_code is None:
            if self._settings.serve and admitted is not self._admitted:
                mosquitto.write_passwords(self._folder, self._identity, admitted)
                self._child.send(mosquitto.RELOAD)
            self._admitted = admitted
        elif time.monotonic() >= self._retry_at:
            log.warning("the broker ended; starting it again")
            self.close()
            self._admitted, self._retry_at = admitted, time.monotonic() + _RECOVERY_S
            try:
                self._start()
            except SiftlineError as error:
                log.error("%s", error)

    def close(self) -> None:
        if child := self._child:
            self._child = None
            _end(child)

    def _start(self) -> None:
        settings = self._settings
        if not settings.serve:
            self._child = start_embedded(settings.port)
            return
        arguments = [find_mosquitto(), str(self._folder)]
        mosquitto.write_files(self._folder, settings, self._identity)
        mosquitto.write_passwords(self._folder, self._identity, self._admitted)
        self._child = _start("Mosquitto", settings.address.port, mosquitto.__name__, arguments)


def start_embedded(port: int) -> Child:
    return _start("the embedded broker", port, embedded.__name__, [str(port)])


def _start(name: str, port: int, module: str, arguments: list[str]) -> Child:
    """Returns once the broker listens."""
    replies: queue.SimpleQueue[str | None] = queue.SimpleQueue()
    child = Child(module, arguments, str, replies.put)
    try:
        problem = replies.get(timeout=_START_S)
    except queue.Empty:
        problem = "it did not answer"
    if problem != "":
        _end(child)
        raise SiftlineError(f"{name} did not start on port {port}: {problem or 'it ended'}")
    return child


def _end(child: Child) -> None:
    child.close()
    with suppress(ProcessLookupError):  # Mosquitto is still there if its keeper was killed
        os.killpg(child.pid, signal.SIGKILL)
