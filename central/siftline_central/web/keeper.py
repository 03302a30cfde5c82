"""The coordinator's side of its web server: a child process, which is started again if it dies.

It is a process of its own so that pages and ingest never wait on each other.
"""

import logging
import queue
import socket
import threading
import time
from pathlib import Path
from urllib.parse import quote

import msgspec

from siftline_central.config import ProjectSettings
from siftline_central.web.access import Access, project_token
from siftline_common.children import Child
from siftline_common.database import is_owned, write_private
from siftline_common.errors import InputError, SiftlineError
from siftline_common.web_guard import is_loopback

log = logging.getLogger(__name__)
ADDRESS_FILE = "dashboard.url"
_HOST, _PORTS = "127.0.0.1", (*range(8750, 8760), 0)  # with 0, the system picks one
STALLED_S = 30.0
_START_S, _PULSE_S, _AGAIN_S = 60.0, 0.5, 5.0


class Serve(msgspec.Struct, frozen=True, tag=True):
    """Listen on the first free one of `ports`. The answer is that port, or why there is none."""

    folder: str
    settings: ProjectSettings
    access: Access
    host: str
    ports: tuple[int, ...]


class Pulse(msgspec.Struct, frozen=True, tag=True):
    """`at` is the coordinator's last turn, on the machine's monotonic clock."""

    at: float | None = None
    connected: bool = False

    @property
    def problem(self) -> str | None:
        if self.at is None:
            return "the coordinator has not begun its work"
        if (idle_s := time.monotonic() - self.at) > STALLED_S:
            return f"the coordinator has done no work for {idle_s:.0f} s; see its log"
        return None if self.connected else "the coordinator is not connected to its broker"


class Dashboard:
    """It listens once it is made. Without an `address`, it takes a free port on loopback."""

    def __init__(
        self,
        folder: Path,
        settings: ProjectSettings,
        address: tuple[str, int] | None = None,
        *,
        hosts: tuple[str, ...] = (),
        guarded: bool = True,
    ) -> None:
        host, ports = (address[0], (address[1],)) if address else (_HOST, _PORTS)
        if not is_loopback(host):
            if not guarded:
                raise InputError("--no-token is for loopback only, as anyone could replace models")
            hosts = (*hosts, host, socket.gethostname())
        access = Access(project_token(folder) if guarded else None, hosts)
        self._order = Serve(str(folder), settings, access, host, ports)
        self._pulse, self._closing = Pulse(), threading.Event()
        self._child = self._start()
        host = {"0.0.0.0": _HOST, "::": "::1"}.get(host, host)
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self._order.ports[0]}"
        self._file = folder / ADDRESS_FILE
        write_private(self._file, f"{self.url}\n".encode())
        self._thread = threading.Thread(target=self._keep, name="dashboard", daemon=True)
        self._thread.start()

    @property
    def connected(self) -> bool:
        return self._pulse.connected

    def pulse(self, connected: bool) -> None:
        """The coordinator has taken a turn. This never waits."""
        self._pulse = Pulse(time.monotonic(), connected)

    def close(self) -> None:
        self._closing.set()
        self._thread.join(_AGAIN_S)
        self._child.close()
        self._file.unlink(missing_ok=True)

    def _start(self) -> Child:
        replies: queue.SimpleQueue[int | str | None] = queue.SimpleQueue()
        child = Child("siftline_central.web.server", [], int | str, replies.put)
        child.send(order := self._order)
        try:
            reply = replies.get(timeout=_START_S)
        except queue.Empty:
            reply = None
        if isinstance(reply, int):
            self._order = msgspec.structs.replace(order, ports=(reply,))
            return child
        child.close()
        if reply is None:
            raise SiftlineError("the dashboard did not start")
        raise InputError(f"the dashboard cannot listen on {order.host}:{order.ports[-1]}: {reply}")

    def _keep(self) -> None:
        again_at = 0.0
        while not self._closing.wait(_PULSE_S):
            if self._child.exit_code is None:
                self._child.send(self._pulse)
            elif time.monotonic() >= again_at:
                log.warning("the dashboard ended; starting it again")
                self._child.close()
                try:
                    self._child = self._start()
                except (SiftlineError, OSError) as error:
                    log.error("%s", error)
                again_at = time.monotonic() + _AGAIN_S


def sign_in_link(folder: Path) -> str:
    """The token follows a "#", so a browser sends it to no server and into no log."""
    if not (is_owned(folder) and (folder / ADDRESS_FILE).is_file()):
        raise SiftlineError(
            f"no dashboard runs for {folder}; start `siftline-central run {folder}`"
        )
    url = (folder / ADDRESS_FILE).read_text().strip()
    return f"{url}/login#{quote(project_token(folder), safe='')}"
