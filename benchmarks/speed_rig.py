"""What the parts of the speed benchmark share: projects, a Mosquitto and a live coordinator."""

import hashlib
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from siftline_central import config, invites
from siftline_central.brokers.embedded import HOST, free_port
from siftline_common.config import load_settings, render_settings

MB = 1e6
INITIAL = 1000  # MNIST samples that train the first release; the rest are the stream
SHARE = 0.03
# At these speeds, 3% is far more than the default budget of a day.
SENDING = {"site.share": SHARE, "site.budget": "unlimited"}
# Nothing but what is timed should run, so no policy may start a retrain or a study.
_QUIET = {"retraining.policy": "never", "tuning.start": "never"}


@dataclass(frozen=True)
class Bench:
    data: Path
    out: Path
    quick: bool

    def mnist(self) -> tuple[np.ndarray, np.ndarray]:
        """The stream, and its labels."""
        with np.load(self.data / "mnist.npz") as file:
            return file["x_train"][INITIAL:], file["y_train"][INITIAL:]

    def mnist_project(self) -> Path:
        first = self.out / "speed" / "mnist-initial.npz"
        first.parent.mkdir(parents=True, exist_ok=True)
        with np.load(self.data / "mnist.npz") as file:
            np.savez(first, x_train=file["x_train"][:INITIAL], y_train=file["y_train"][:INITIAL])
        return self.project("mnist", "--data", first)

    def project(self, name: str, *options: object) -> Path:
        """A project as `init` makes it. It is kept under --out, and parts work on copies."""
        folder = self.out / "speed" / f"{name}-{_source_hash()}"
        if not (folder / config.FILE).exists():
            subprocess.run(command("central", "init", folder, *options), check=True, stdout=2)
        return folder


def _source_hash() -> str:
    """Of the code that decides a project's tables and its network."""
    root = Path(__file__).parents[1]
    files = sorted([*root.glob("central/*/store/*.py"), *root.glob("common/*/learning/*.py")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:8]


@dataclass(frozen=True)
class Centre:
    folder: Path
    scratch: Path
    port: int
    coordinator: psutil.Popen
    broker: psutil.Popen

    def invite(self, name: str) -> Path:
        path = self.scratch / f"{name}.invite"
        invites.invite_site(self.folder, name).write(path)
        return path


@contextmanager
def centre(project: Path, settings: dict[str, Any]) -> Iterator[Centre]:
    """`siftline-central run` on a copy of `project`, over a Mosquitto on loopback."""
    with tempfile.TemporaryDirectory(prefix="siftline-speed-") as name:
        scratch, port = Path(name), free_port()
        folder = Path(shutil.copytree(project, scratch / "project"))
        changes = _QUIET | {"broker.url": f"mqtt://{HOST}:{port}"} | settings
        changed = load_settings(config.ProjectSettings, folder / config.FILE, changes.items())
        (folder / config.FILE).write_text(render_settings(changed))
        with (
            mosquitto(scratch, port) as broker,
            running(command("central", "run", folder), scratch / "coordinator.log") as coordinator,
        ):
            wait_until(lambda: "connected" in (scratch / "coordinator.log").read_text())
            yield Centre(folder, scratch, port, coordinator, broker)


@contextmanager
def mosquitto(scratch: Path, port: int) -> Iterator[psutil.Popen]:
    path = scratch / "mosquitto.conf"
    lines = ["allow_anonymous true", "set_tcp_nodelay true", "max_queued_messages 0"]
    path.write_text("\n".join([f"listener {port} {HOST}", *lines, ""]))
    program = shutil.which("mosquitto") or "/usr/sbin/mosquitto"
    with running([program, "-c", path], scratch / "mosquitto.log") as broker:
        wait_until(lambda: listens(port))
        yield broker


@contextmanager
def running(arguments: list[Any], log: Path) -> Iterator[psutil.Popen]:
    with log.open("a") as file, psutil.Popen(arguments, stdout=file, stderr=file) as process:
        try:
            yield process
        except Exception:
            print(f"The end of {log.name}:\n{log.read_text()[-2000:]}", file=sys.stderr)
            raise
        finally:
            with suppress(psutil.NoSuchProcess):
                process.terminate()


def command(role: str, *arguments: object) -> list[str]:
    return [str(Path(sys.executable).with_name(f"siftline-{role}")), *map(str, arguments)]


def listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def wait_until(condition: Callable[[], Any], timeout_s: float = 300, poll_s: float = 0.02) -> Any:
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout_s} s in vain")
        time.sleep(poll_s)
    return value


def cpu_s(process: psutil.Process) -> float:
    """Of all its threads, in user space and in the kernel."""
    return sum(process.cpu_times()[:2])
