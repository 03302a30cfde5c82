"""A default retrain from the store, and the same with ten times the stored samples."""

import multiprocessing
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from pathlib import Path

import click
import numpy as np
from training_rows import add_samples, rows

from siftline_central.config import ProjectSettings
from siftline_central.jobs import plan_job
from siftline_central.project import create_project, open_store
from siftline_central.store import database
from siftline_central.training.job import run_job
from siftline_common.samples.readers import Dataset, read_data

_INITIAL = 1000
_REPEATS = 3
_ROWS, _DIGITS = (20_000, 200_000, 2_000_000), (20_000, 200_000)


def growth_figures(data: Path, *, quick: bool) -> dict[str, float]:
    """The worst ratio of any case."""
    digits = read_data(data / "mnist.npz").train
    ratios = _ratios("rows", rows, _ROWS[:2] if quick else _ROWS, 1 if quick else _REPEATS)
    if not quick:
        # MNIST has only 60,000, so the larger store holds each several times.
        ratios += _ratios(
            "digits", lambda n: digits.take(np.arange(n) % len(digits)), _DIGITS, repeats=1
        )
    seconds, memory = np.max(ratios, axis=0).tolist()
    return {
        "growth_10x": max(seconds, memory),
        "growth_10x_time": seconds,
        "growth_10x_memory": memory,
    }


def _ratios(
    name: str, make: Callable[[int], Dataset], counts: tuple[int, ...], repeats: int
) -> list[list[float]]:
    """Of time and of memory, from each count to the next."""
    costs = []
    with tempfile.TemporaryDirectory() as scratch:
        first = Path(scratch, "first")
        create_project(first, make(_INITIAL), ProjectSettings(), wall=0)
        for count in counts:
            folder = shutil.copytree(first, Path(scratch, str(count)))
            add_samples(folder / database.FILE, make(count).take(slice(_INITIAL, None)))
            costs.append(np.median([_in_a_new_process(folder) for _ in range(repeats)], axis=0))
            seconds, peak, before = costs[-1]
            click.echo(
                f"a retrain with {count:>9,} {name:<6} {seconds:5.2f} s, and {peak:.0f} MB at the "
                f"peak, {before:.0f} MB of it before the job"
            )
    return [(large / small)[:2].tolist() for small, large in pairwise(costs)]


def _in_a_new_process(folder: Path) -> tuple[float, float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        return worker.submit(_retrain, folder).result()


def _retrain(folder: Path) -> tuple[float, float, float]:
    before, began = _peak_megabytes(), time.process_time()
    with open_store(folder) as store:
        run_job(store, plan_job(ProjectSettings(), 2, base=1))
    return time.process_time() - began, _peak_megabytes(), before


def _peak_megabytes() -> float:
    """From Linux's /proc, as the peak that getrusage gives is inherited from the parent."""
    fields = Path("/proc/self/status").read_text().split()
    return int(fields[fields.index("VmHWM:") + 1]) * 1024 / 1e6
