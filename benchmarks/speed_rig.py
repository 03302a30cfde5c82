"""What the parts of the speed benchmark share: projects, a Mosquitto and a live coordinator."""

import hashlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from siftline_central import config, invites
from siftline_central.brokers.embedded import HOST, free_port
from siftline_central.project import run_command
from siftline_central.store.commands import Pin
from siftline_common.config import load_settings, render_settings
from siftline_edge.sources.counts import read_counts

MB = 1e6
INITIAL = 1000  # MNIST samples that train the first release; the rest are the stream
SHARE = 0.03
# At these speeds, 3% is far more than the default budget of a day.
SENDING = {"site.share": SHARE, "site.budget": "unlimited"}
# Nothing but what is timed should run, so no policy may start a retrain or a study.
_QUIET = {"retraining.policy": "never", "tuning.start": "never"}
_BRIEFLY = "--set", "training.steps=40"


@dataclass(frozen=True)
class Bench:
    data: Path
    out: Path
    quick: bool

    def mnist(self) -> tuple[np.ndarray, np.ndarray]:
        """The stream, and its labels."""
        with np.load(self.data / "mnist.npz") as file:
            return file["x_train"][INITIAL:], file["y_train"][INITIAL:]

    def sizes(self, usual: int) -> tuple[int, int]:
        """The usual size of a job, and ten times that. A quick run takes a tenth of each."""
        return (usual // 10, usual) if self.quick else (usual, 10 * usual)

    def mnist_project(self) -> Path:
        """Release 1 is pinned. Release 2 has briefly learnt from more samples."""
        if not (folder := self._kept("mnist-quick" if self.quick else "mnist")).exists():
            with tempfile.TemporaryDirectory() as scratch, np.load(self.data / "mnist.npz") as file:
                first, more, draft = (Path(scratch, name) for name in ("1.npz", "2.npz", "project"))
                for path, rows in ((first, slice(INITIAL)), (more, slice(-INITIAL, None))):
                    np.savez(path, x_train=file["x_train"][rows], y_train=file["y_train"][rows])
                _central("init", draft, "--data", first, *(_BRIEFLY if self.quick else ()))
                _central("import", draft, more)
                configure(draft, {"training.steps": 20 if self.quick else 100})
                with suppress(subprocess.CalledProcessError):  # a pin serves a rejected one too
                    _central("retrain", draft)
                run_command(draft, Pin(1))
                shutil.copytree(draft, folder)
        return folder

    def project(self, data: Path, *options: object) -> Path:
        """The default network for `data`, hardly trained: that does not change its speed."""
        if not (folder := self._kept(data.name)).exists():
            _central("init", folder, "--data", data, *options, *_BRIEFLY)
        return folder

    def _kept(self, name: str) -> Path:
        """Projects stay under --out, and parts work on copies."""
        return self.out / "speed" / f"{name}-{_source_hash()}"


def _central(*arguments: object) -> None:
    subprocess.run(command("central", *arguments), check=True, stdout=sys.stderr)


def configure(project: Path, changes: dict[str, Any]) -> None:
    file = project / config.FILE
    file.write_text(render_settings(load_settings(config.ProjectSettings, file, changes.items())))


def _source_hash() -> str:
    """Of the code that decides a project's settings, tables and network."""
    root = Path(__file__).parents[1]
    patterns = "central/*/config.py", "central/*/store/*.py", "common/*/learning/*.py"
    files = sorted(path for pattern in patterns for path in root.glob(pattern))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:8]


class Centre(ExitStack):
    """`siftline-central run` on a copy of `project`, over a Mosquitto on loopback."""

    def __init__(self, project: Path, settings: dict[str, Any]) -> None:
        super().__init__()
        with ExitStack() as stack:
            self.scratch = Path(stack.enter_context(tempfile.TemporaryDirectory("", "siftline-")))
            self.folder = Path(shutil.copytree(project, self.scratch / "project"))
            self.port = free_port()
            url = f"mqtt://{HOST}:{self.port}"
            configure(self.folder, _QUIET | {"broker.url": url} | settings)
            self._broker_run, self._run = (stack.enter_context(ExitStack()) for _ in range(2))
            self.restart_broker()
            self.restart()
            self.push(stack.pop_all())

    def restart_broker(self) -> None:
        self._broker_run.close()
        self.broker = self._broker_run.enter_context(mosquitto(self.scratch, self.port))

    def restart(self) -> None:
        self._run.close()
        (log := self.scratch / "coordinator.log").write_text("")
        run = command("central", "run", self.folder, "--http", f"{HOST}:{free_port()}")
        self.coordinator = self._run.enter_context(running(run, log))
        wait_until(lambda: "connected" in log.read_text())

    def invite(self, name: str) -> Path:
        path = self.scratch / f"{name}.invite"
        invites.invite_site(self.folder, name, with_model=True).write(path)
        return path


@contextmanager
def mosquitto(scratch: Path, port: int) -> Iterator[psutil.Popen]:
    path = scratch / f"mosquitto-{port}.conf"
    lines = ["allow_anonymous true", "set_tcp_nodelay true", "max_queued_messages 0"]
    path.write_text("\n".join([f"listener {port} {HOST}", *lines, ""]))
    program = shutil.which("mosquitto") or "/usr/sbin/mosquitto"
    with running([program, "-c", path], path.with_suffix(".log")) as broker:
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
    """Of all its threads, by Linux's clock for that process. `cpu_times` counts in 10 ms ticks."""
    return time.clock_gettime(~process.pid << 3 | 2)


def idle_percent(process: psutil.Process, seconds: float) -> float:
    """Of one core."""
    before = cpu_s(process)
    time.sleep(seconds)
    return 100 * (cpu_s(process) - before) / seconds


def peak_mb(process: psutil.Process) -> float:
    """The most memory that it has had resident."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024 / MB


class Run(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_mb: float


@contextmanager
def watching(process: psutil.Process, runs: dict[str, Run], job: str) -> Iterator[None]:
    """Notes in `runs` what a process that goes on running has spent meanwhile."""
    began, before = time.perf_counter(), cpu_s(process)
    yield
    runs[job] = Run(time.perf_counter() - began, cpu_s(process) - before, peak_mb(process))


def growth(usual: dict[str, Run], tenfold: dict[str, Run]) -> dict[str, dict[str, float]]:
    """A row for each job, at its usual size and at ten times that."""
    return {
        job: {
            "cpu_s": small.cpu_s,
            "tenfold_cpu_s": (large := tenfold[job]).cpu_s,
            "time_growth": large.cpu_s / small.cpu_s,
            "mb": small.peak_mb,
            "tenfold_mb": large.peak_mb,
            "memory_growth": large.peak_mb / small.peak_mb,
        }
        for job, small in usual.items()
    }


def timed(arguments: list[Any]) -> Run:
    """A command that ends by itself."""
    began, peak = time.perf_counter(), 0.0
    with psutil.Popen(arguments, stdout=subprocess.DEVNULL) as process:
        # The peak that `wait4` gives would start from this process's own.
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            with suppress(IndexError):  # it has just ended
                peak = peak_mb(process)
            time.sleep(0.004)
    assert ended[1] == 0, f"{arguments} failed"
    return Run(time.perf_counter() - began, ended[2].ru_utime + ended[2].ru_stime, peak)


def run_until_answered(
    live: Centre, site: str, *inputs: object, samples: int = -1
) -> tuple[Run, int]:
    """A new site's daemon, until its input ends or has given `samples`. Also how many it gave."""
    folder = live.scratch / site
    run, runs = command("edge", "run", folder, "--invite", live.invite(site), *inputs), {}

    def answered() -> int:
        assert daemon.poll() is None, f"{run} ended"
        counts = read_counts(folder).values()
        return sum(c.answered for c in counts if c.state == "finished" or c.answered == samples)

    with running(run, live.scratch / f"{site}.log") as daemon, watching(daemon, runs, site):
        count = wait_until(answered)
    return runs[site], count
