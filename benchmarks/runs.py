"""Whole simulated runs for the benchmarks, each in a worker process, and their cache."""

import dataclasses
import functools
import hashlib
import io
import logging
import sys
import threading
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from PIL import Image

from siftline_common.release.runtime import Model
from siftline_common.release.scoring import answers
from siftline_common.samples.readers import Data, class_names
from siftline_sim.engine import simulate
from siftline_sim.plan import Plan, make_plan, read_scenario_data
from siftline_sim.results import Result
from siftline_sim.scenario import Scenario, load_scenario

SHOWINGS = 10
DATA: dict[str, dict[str, Any]] = {
    "mnist": {"data": "mnist.npz", "initial": 1000},
    "cifar10": {"data": "cifar10.npz", "initial": 5000},
    "electricity": {
        "data": "electricity.csv.gz",
        "initial": 1000,
        "label": "class",
        "ignore": ["date"],
    },
    "gas": {"data": "gas.csv.gz", "initial": 445, "label": "gas", "ignore": ["batch"]},
    "watch": {"data": "watch.npz", "initial": 200},
    "air": {
        "data": "air.csv.gz",
        "initial": 2000,
        "label": "air_in_6h",
        "ignore": ["time"],
        "site_column": "station",
    },
}
_QUICK = {"rounds": 2, "initial": 300, "training.steps": 20, "training.flips": False}
_QUICK_SAMPLES = 1000
_RARE_SHARE = 0.01
_AUTO_FILES = ("auto.py", "neighbours.py")


class Run(msgspec.Struct):
    """`rare_sent` and `rare_missed` are of the thinned class, where there is one."""

    result: Result
    rare_sent: int = 0
    rare_missed: int = 0


class Runner:
    """Any thread may ask for a run. Without `workers`, it is made in this process."""

    def __init__(
        self, folder: Path, cache: Path, *, quick: bool, workers: Executor | None = None
    ) -> None:
        self._folder = folder
        self._cache = cache
        self._quick = quick
        self._workers = workers

    def run(self, name: str, seed: int, twist: str = "", **options: Any) -> Run:
        """`twist` is "repeated" or "rare". `options` are a scenario's."""
        scenario = self._scenario(name, seed=seed, **options)
        described = msgspec.json.encode(
            [msgspec.structs.replace(scenario, data=name), twist, self._quick]
        )
        source = _source_hash(with_auto=scenario.selector == "auto")
        path = self._cache / f"{hashlib.sha256(source + described).hexdigest()[:20]}.json"
        if not path.exists():
            print(f"running {name} {twist} {options}, seed {seed}", file=sys.stderr)
            self._cache.mkdir(parents=True, exist_ok=True)
            make = functools.partial(_simulate, scenario, self._scenario(name), self._quick, twist)
            run = self._workers.submit(make).result() if self._workers else make()
            draft = path.with_suffix(f".{threading.get_native_id()}")
            draft.write_bytes(msgspec.json.encode(run))
            draft.replace(path)
        return msgspec.json.decode(path.read_bytes(), type=Run)

    def data(self, name: str) -> Data:
        return _read(self._scenario(name), self._quick)

    def png_bytes_each(self, name: str) -> float:
        file, images = io.BytesIO(), self.data(name).train.inputs[:1000]
        for image in images:
            Image.fromarray(image).save(file, "PNG")
        return file.tell() / len(images)

    def _scenario(self, name: str, **options: Any) -> Scenario:
        chosen = {"rounds": 10, **DATA[name], **options, **(_QUICK if self._quick else {})}
        chosen["data"] = str(self._folder / chosen["data"])
        return load_scenario(None, chosen.items())


@functools.lru_cache(maxsize=2)
def _read(source: Scenario, quick: bool) -> Data:
    data, part = read_scenario_data(source), slice(_QUICK_SAMPLES if quick else None)
    return Data(data.train.take(part), data.test and data.test.take(part))


def _simulate(scenario: Scenario, source: Scenario, quick: bool, twist: str) -> Run:
    logging.disable(logging.CRITICAL)
    data, rng = _read(source, quick), np.random.default_rng(scenario.seed)
    train, rare = data.train, None
    if twist == "rare":
        rare = str(rng.choice(class_names(train.labels)))
        rows = np.flatnonzero(train.labels == rare)
        kept = round(_RARE_SHARE * (len(train) - len(rows)) / (1 - _RARE_SHARE))
        train = train.take(np.setdiff1d(np.arange(len(train)), rng.permutation(rows)[kept:]))
    plan = make_plan(train, scenario)
    outcome = simulate(scenario, _repeated(plan, rng) if twist == "repeated" else plan, data)
    if rare is None or data.test is None:
        return Run(outcome.result)
    tested = data.test.inputs[data.test.labels == rare]
    missed = int((answers(Model(outcome.model), tested) != rare).sum())
    return Run(outcome.result, outcome.result.samples_by_class.get(rare, 0), missed)


def _repeated(plan: Plan, rng: np.random.Generator) -> Plan:
    """Each image several times in a row at its site, up to a pixel off and a little dimmer."""
    rows = np.repeat(np.arange(len(plan.stream)), SHOWINGS)
    stream = plan.stream.take(rows)
    shifts, gains = rng.integers(-1, 2, (len(rows), 2)), rng.uniform(0.9, 1, len(rows))
    for image, shift, gain in zip(stream.inputs, shifts, gains, strict=True):
        image[:] = np.roll(image, shift, axis=(0, 1)) * gain
    return dataclasses.replace(
        plan, stream=stream, given=plan.given[rows], site_of=plan.site_of[rows]
    )


@functools.cache
def _source_hash(*, with_auto: bool) -> bytes:
    """Work on `auto` leaves the cached runs of every other selector valid."""
    files = sorted(Path(__file__).parents[1].glob("*/siftline_*/**/*.py"))
    files = [path for path in files if with_auto or path.name not in _AUTO_FILES]
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).digest()
