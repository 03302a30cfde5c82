"""A site's jobs and the simulator, each at its usual size and at ten times that.

Every job is a process of its own. Its time is CPU time, and includes its start.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image
from speed_interfaces import encoded
from speed_rig import (
    SENDING,
    Bench,
    Centre,
    Run,
    command,
    cpu_s,
    growth,
    idle_percent,
    run_until_answered,
    running,
    timed,
    wait_until,
)

from siftline_edge.status import read_status

_ONE_CALL = """
import sys, numpy
from siftline_edge import Agent
with Agent.open(sys.argv[1], sys.argv[2]) as agent, numpy.load(sys.argv[3]) as file:
    answers = agent.predict_batch(file["x_train"])
    if sys.argv[4:]:
        assert all(agent.label_batch(zip([each.id for each in answers], file["y_train"])))
"""
_NEW_FILES = 5


def growth_figures(bench: Bench) -> dict:
    with Centre(bench.mnist_project(), SENDING) as live:
        return growth(*(_jobs(bench, live, count) for count in bench.sizes(20_000)))


def folder_figures(bench: Bench) -> dict:
    """A watched folder that is full at the start, and the same after a restart."""
    files = [encoded(Image.fromarray(pixels), "PNG") for pixels in bench.mnist()[0][:500]]
    runs = []
    with Centre(bench.mnist_project(), {}) as live:
        for count in bench.sizes(10_000):
            (watched := live.scratch / f"files-{count}").mkdir()
            for number in range(count):
                (watched / f"{number}.png").write_bytes(files[number % len(files)])
            run, _ = run_until_answered(live, str(count), "--watch", watched, samples=count)
            runs.append({"folder_backlog": run})
        site, delays = live.scratch / str(count), []
        with running(command("edge", "run", site, "--watch", watched), site / "log") as daemon:
            for number in range(1, 2 + _NEW_FILES):
                began = time.monotonic()
                (watched / f"new-{number}.png").write_bytes(files[0])
                wait_until(lambda seen=count + number: read_status(site)["seen"] >= seen)
                delays.append(time.monotonic() - began)
                if number == 1:
                    restart_s = cpu_s(daemon)
            time.sleep(2 if bench.quick else 5)
            idle = idle_percent(daemon, 3 if bench.quick else 15)
        assert read_status(site)["seen"] == count + len(delays), "files were answered again"
    return growth(*runs) | {
        "folder_files": count,
        "folder_restart_cpu_s": restart_s,
        "folder_idle_cpu_percent": idle,
        "folder_new_file_s": np.median(delays[1:]),
    }


def simulator_figures(bench: Bench) -> dict:
    """20 sites and 200, with 300 samples each, or 30 in a quick run. Retrains take 60 steps."""
    runs = []
    for sites in (20, 200):
        with tempfile.TemporaryDirectory() as scratch:
            data = _stream(bench, Path(scratch), 1000 + sites * (30 if bench.quick else 300))
            options = "--sites", sites, "--initial", 1000, "--rounds", 1 if bench.quick else 4
            options += "--share", 0.03, "--set", "training.steps=60", "--out", Path(scratch, "out")
            runs.append({"simulator": timed(command("sim", "run", "--data", data, *options))})
    return growth(*runs) | {"sim_rss_mb": runs[-1]["simulator"].peak_mb}


def _jobs(bench: Bench, live: Centre, count: int) -> dict[str, Run]:
    data, runs = _stream(bench, live.scratch, count), {}
    runs["edge_replay"], _ = run_until_answered(live, f"replay-{count}", "--replay", data)
    for name in ("status", "doctor"):
        runs[f"edge_{name}"] = timed(command("edge", name, live.scratch / f"replay-{count}"))
    for job, *more in (["one_batch"], ["one_batch_labelled_later", "label"]):
        site = live.scratch / f"{job}-{count}"
        program = sys.executable, "-c", _ONE_CALL, site, live.invite(site.name), data, *more
        runs[job] = timed(list(program))
    return runs


def _stream(bench: Bench, folder: Path, count: int) -> Path:
    """MNIST, repeated if it is too short."""
    images, labels = bench.mnist()
    rows = np.arange(count) % len(images)
    np.savez(path := folder / f"{count}.npz", x_train=images[rows], y_train=labels[rows])
    return path
