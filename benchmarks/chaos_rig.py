"""Real processes to inflict faults on, steady traffic for them, and a ledger to judge them by."""

import http.client
import json
import resource
import shutil
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from speed_rig import command, wait_until

from siftline_central import config, invites, project
from siftline_central.brokers.embedded import HOST, free_port
from siftline_central.store.commands import Command, Outcome, Pin, Retrain, Unpin
from siftline_central.store.samples import INITIAL
from siftline_common.config import load_settings, render_settings
from siftline_common.samples.readers import Dataset
from siftline_common.schema import Images
from siftline_edge.state import open_site
from siftline_edge.status import read_status
from siftline_sim.invariants import require

SIDE = 12
_BATCH, _PAUSE_S = 4, 0.05
_LAST_WORDS = 15
# Every sample is sent, at once, and only the operator retrains.
_SETTINGS = {
    "site.selector": "all",
    "site.budget": "unlimited",
    "site.downlink": "unlimited",
    "site.linger": "0.2s",
    "model.width": 8,
    "training.steps": 20,
    "retraining.policy": "never",
    "tuning.start": "never",
}


def bars(count: int, rng: np.random.Generator) -> tuple[np.ndarray, list[str]]:
    """Images with a bright bar in one of three places. By their noise, no two are the same."""
    places = rng.integers(3, size=count)
    images = rng.integers(0, 140, (count, SIDE, SIDE), dtype=np.uint8)
    for image, place in zip(images, places, strict=True):
        image[4 * place + 1 : 4 * place + 3] += 100
    return images, [str(place) for place in places]


def bars_project(scratch: Path) -> Path:
    images, labels = bars(150, np.random.default_rng(0))
    data = Dataset(Images((SIDE, SIDE)), images, np.array(labels, object))
    settings = load_settings(config.ProjectSettings, None, _SETTINGS.items())
    project.create_project(scratch / "made", data, settings, time.time())
    return scratch / "made"


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Program:
    """`siftline-ROLE run FOLDER`. `lines` has what it and its children said, over all starts."""

    def __init__(self, role: str, folder: Path) -> None:
        self.folder = folder
        self.options: list[object] = []
        self.lines: list[str] = []
        self.process: psutil.Popen | None = None
        self._role = role
        self._full = False

    def launch(self) -> None:
        arguments = command(self._role, "run", self.folder, *self.options)
        self.process = psutil.Popen(arguments, stderr=subprocess.PIPE, text=True)
        self.fill_disk(self._full)
        self._reader = threading.Thread(target=self._read, args=[self.process.stderr], daemon=True)
        self._reader.start()

    def said(self, words: str) -> int:
        return sum(words in line for line in self.lines)

    def children(self, word: str = "") -> list[psutil.Process]:
        """Those at any depth that live, and have `word` in their command."""
        found = []
        with suppress(psutil.NoSuchProcess):
            for child in self.process.children(recursive=True) if self.process else []:
                with suppress(psutil.NoSuchProcess):
                    found += [child] * any(word in part for part in child.cmdline())
        return found

    def fill_disk(self, full: bool = True) -> None:
        """To it and its children, no file has room for a byte. This needs no privilege."""
        self._full, (_, most) = full, resource.getrlimit(resource.RLIMIT_FSIZE)
        for process in [self.process, *self.children()] if self.process else []:
            with suppress(psutil.NoSuchProcess):
                process.rlimit(resource.RLIMIT_FSIZE, (0 if full else most, most))

    def stop(self) -> float:
        """By SIGTERM, which must leave nothing behind. Returns how long it took."""
        assert self.process
        children, began = self.children(), time.monotonic()
        self.process.terminate()
        code = self.process.wait(60)
        taken_s, left = time.monotonic() - began, sum(map(is_alive, children))
        self.await_end(children)
        require(code == 0, f"SIGTERM gave the exit code {code}")
        require(not left, f"SIGTERM left {left} children behind")
        return taken_s

    def kill(self) -> None:
        """By SIGKILL. Its children must notice, and end by themselves."""
        if self.process:
            children = self.children()
            with suppress(psutil.NoSuchProcess):
                self.process.kill()
            self.await_end(children)

    def await_end(self, children: list[psutil.Process] | None = None) -> int:
        """Of it, and of all that hold its stderr."""
        assert self.process
        code, self.process = self.process.wait(60), None
        wait_until(lambda: not (self._reader.is_alive() or any(map(is_alive, children or []))), 60)
        return code

    def _read(self, stream: Any) -> None:
        with stream:
            for line in stream:
                self.lines.append(line.rstrip())


class Coordinator(Program):
    def start(self) -> None:
        before = self.said("connected to the broker")
        self.launch()
        wait_until(lambda: self.said("connected to the broker") > before, 120)

    def submit(self, order: Command) -> int:
        with project.open_store(self.folder) as store:
            return store.commands.submit(order)

    def outcome(self, number: int) -> Outcome:
        with project.open_store(self.folder) as store:
            return wait_until(lambda: store.commands.outcome(number))

    def release(self) -> int:
        """Issue a new one, and return its number. What the gate rejects, the operator pins."""
        outcome = self.outcome(self.submit(Retrain()))
        require(not outcome.failure, f"a retrain failed: {outcome.failure}")
        with project.open_store(self.folder) as store:
            number = store.history.numbers()[0]
        for order in (Pin(number), Unpin()) if outcome.rejection else ():
            self.outcome(self.submit(order))
        return number


class Site(Program):
    """From `start` until it is ended, it is asked about new images, and must answer."""

    def __init__(self, name: str, folder: Path, shown: dict[int, bytes]) -> None:
        super().__init__("edge", folder)
        self.name = name
        self.answered = self.unanswered = self.release = 0
        self._shown = shown
        self._port = free_port()
        self.options = ["--http", f"{HOST}:{self._port}"]
        self._rng = np.random.default_rng()
        self._quiet = threading.Event()
        self._traffic: threading.Thread | None = None

    def start(self, *, traffic: bool = True) -> None:
        self.launch()
        wait_until(self.ask, 120, 0.1)
        if traffic:
            self._quiet.clear()
            self._traffic = threading.Thread(target=self._keep_asking, daemon=True)
            self._traffic.start()

    def ask(self, count: int = _BATCH) -> bool:
        images, labels = bars(count, self._rng)
        body = json.dumps({"samples": images.tolist(), "labels": labels})
        try:
            with closing(http.client.HTTPConnection(HOST, self._port, timeout=60)) as connection:
                connection.request("POST", "/predict", body)
                response = connection.getresponse()
                answers = json.loads(response.read()) if response.status == 200 else []
        except (OSError, http.client.HTTPException):
            return False
        for answer, image in zip(answers, images, strict=False):
            self._shown[int(answer["id"], 16)], self.release = image.tobytes(), answer["release"]
        self.answered += len(answers)
        return bool(answers)

    def await_answers(self, count: int = 40) -> None:
        enough = self.answered + count
        wait_until(lambda: self.answered >= enough, 120)

    def status(self) -> dict[str, Any]:
        return read_status(self.folder)

    def hush(self) -> None:
        self._quiet.set()
        if self._traffic:
            self._traffic.join()

    def stop(self) -> float:
        self._quiet.set()
        return super().stop()

    def kill(self) -> None:
        self._quiet.set()  # a request may be under way
        super().kill()

    def await_end(self, children: list[psutil.Process] | None = None) -> int:
        self.hush()
        return super().await_end(children)

    def _keep_asking(self) -> None:
        while not self._quiet.wait(_PAUSE_S):
            self.unanswered += not (self.ask() or self._quiet.is_set())


class Field:
    """A coordinator and its sites. `acknowledged` gathers the ids that sites have let go of."""

    def __init__(self, scratch: Path, made: Path, sites: int, settings: dict[str, Any]) -> None:
        self.scratch = scratch
        self.acknowledged: set[int] = set()
        self.forgiven: set[int] = set()  # those of them that a restore may lose
        self._shown: dict[int, bytes] = {}
        folder = Path(shutil.copytree(made, scratch / "project"))
        changes = {"broker.port": free_port()} | settings
        changed = load_settings(config.ProjectSettings, folder / config.FILE, changes.items())
        (folder / config.FILE).write_text(render_settings(changed))
        self.coordinator = Coordinator("central", folder)
        self.coordinator.options = ["--http", f"{HOST}:{free_port()}"]
        self.sites: list[Site] = []
        for name in (f"site-{number + 1}" for number in range(sites)):
            invite = scratch / f"{name}.invite"
            invites.invite_site(folder, name, with_model=True).write(invite)
            self.add_site(name, scratch / name).options += ["--invite", invite]

    def add_site(self, name: str, folder: Path) -> Site:
        self.sites.append(Site(name, folder, self._shown))
        return self.sites[-1]

    def start(self) -> None:
        self.coordinator.start()
        for site in self.sites:
            site.start()
        self.await_samples()

    def stored(self, *sites: Site) -> int:
        names = {site.name for site in sites or self.sites}
        with project.open_store(self.coordinator.folder) as store:
            return sum(site.samples for site in store.sites.all() if site.name in names)

    def await_samples(self, *sites: Site) -> None:
        """Until more are stored: of these sites, or else of any."""
        before = self.stored(*sites)
        wait_until(lambda: self.stored(*sites) > before, poll_s=0.1)

    def note_acknowledged(self, site: Site) -> None:
        with closing(open_site(site.folder, None)) as database:
            rows = database.execute("SELECT id FROM sent WHERE parcel IS NULL")
            self.acknowledged.update(id_ for (id_,) in rows)

    def drain(self) -> None:
        """End the traffic, and stop each site once it has nothing left to send."""
        for site in [site for site in self.sites if site.process]:
            site.hush()
            wait_until(lambda site=site: not site.status()["waiting"], poll_s=0.1)
            site.stop()
            self.note_acknowledged(site)

    def ledger(self) -> dict[str, int]:
        """By content too, so that a sample stored again under another id would show."""
        with project.open_store(self.coordinator.folder) as store:
            samples = [item.sample for item in store.samples.after() if item.site != INITIAL]
            (soundness,) = store.transaction.execute("PRAGMA integrity_check").fetchone()
        require(soundness == "ok", f"the store is damaged: {soundness}")
        # The answer for a sample may have been lost with its agent.
        intact = {each.id for each in samples if self._shown.get(each.id, each.raw) == each.raw}
        return {
            "acknowledged": len(self.acknowledged),
            "acknowledged_lost": len(self.acknowledged - self.forgiven - intact),
            "duplicates": sum(n - 1 for n in Counter(each.raw for each in samples).values()),
            "unanswered": sum(site.unanswered for site in self.sites),
        }


@contextmanager
def field_of(
    scratch: Path, made: Path, sites: int = 1, settings: dict[str, Any] | None = None
) -> Iterator[Field]:
    """Nothing runs yet. No process may print a traceback."""
    field = Field(scratch, made, sites, settings or {})
    try:
        yield field
        for program in (field.coordinator, *field.sites):
            require(not program.said("Traceback"), f"{program.folder.name} printed a traceback")
    except Exception:
        for program in (field.coordinator, *field.sites):
            last = [f"The last words of {program.folder.name}:", *program.lines[-_LAST_WORDS:]]
            print("\n    ".join(last), file=sys.stderr)
        raise
    finally:
        for program in (*field.sites, field.coordinator):
            program.kill()
