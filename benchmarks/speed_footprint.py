"""Memory, idle CPU and starting times, each of a process of its own."""

import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import click
import numpy as np
import psutil
from speed_rig import (
    SENDING,
    SHARE,
    Bench,
    Centre,
    command,
    cpu_s,
    idle_percent,
    peak_mb,
    running,
    timed,
    wait_until,
)

import siftline_central.cli
import siftline_edge.cli
import siftline_sim.cli
from siftline_central.project import run_command
from siftline_central.store.commands import Pin
from siftline_edge.sources.counts import read_counts
from siftline_edge.status import read_status

_ROLES = {"edge": siftline_edge.cli, "central": siftline_central.cli, "sim": siftline_sim.cli}
_SOURCE = """
import numpy
def stream(feed):
    with open(__file__ + ".raw", "rb") as file:
        while len(pixels := numpy.fromfile(file, numpy.uint8, 64 * 28 * 28)):
            feed.predict_batch(pixels.reshape(-1, 28, 28))
"""


def footprint_figures(bench: Bench) -> dict:
    """The daemon answers all of MNIST at full speed, takes a new release, and then idles.

    A release has the full spool scored again, and starts find it full too.
    The daemon reads a batch at a time, where `--replay` would hold the whole file.
    """
    with Centre(bench.mnist_project(), SENDING) as live:
        site, source, (images, _) = live.scratch / "site", live.scratch / "own.py", bench.mnist()
        source.write_text(_SOURCE)
        images.tofile(f"{source}.raw")
        run = command("edge", "run", site, "--invite", live.invite("site"))
        with running([*run, "--source", f"{source}:stream"], live.scratch / "log") as daemon:
            wait_until(lambda: read_counts(site))
            wait_until(
                lambda: read_status(site)["acknowledged"] >= SHARE * len(images) - 1, poll_s=0.2
            )
            run_command(live.folder, Pin(2))
            wait_until(lambda: read_status(site)["release"] == 2, poll_s=0.2)
            idle, rss_mb = idle_percent(daemon, 5 if bench.quick else 30), peak_mb(daemon)
        np.savez(one := live.scratch / "one.npz", x_train=images[:1], y_train=[0])
        starts = [_first_prediction_s(site, one) for _ in range(5)]
    helps = {path: min(timed(command(*path, "--help")) for _ in range(2)) for path in _commands()}
    return {
        "edge_rss_mb": rss_mb,
        "idle_cpu_percent": idle,
        "first_prediction_s": np.median([wall_s for wall_s, _ in starts]),
        "first_prediction_cpu_s": np.median([spent_s for _, spent_s in starts]),
        "help_commands": len(helps),
        "help_s": max(run.wall_s for run in helps.values()),
        "help_cpu_s": max(run.cpu_s for run in helps.values()),
    }


def _first_prediction_s(site: Path, data: Path) -> tuple[float, float]:
    """From before the daemon's Python starts, until it has printed an answer. Also CPU time."""
    run = command("edge", "run", site, "--replay", data, "--predictions", "-")
    began = time.perf_counter()
    with psutil.Popen(run, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as daemon:
        answer, taken_s = daemon.stdout.readline(), time.perf_counter() - began
        spent_s = cpu_s(daemon)
        daemon.terminate()
    assert b"probabilities" in answer
    return taken_s, spent_s


def _commands() -> Iterator[tuple[str, ...]]:
    for role, module in _ROLES.items():
        yield (role,)
        yield from ((role, name) for name in module.main.list_commands(click.Context(module.main)))
