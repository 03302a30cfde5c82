"""Damaged and better candidates, each on its way through a simulated fleet's gate and canary."""

import itertools
import shutil
import tempfile
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from siftline_central.store.commands import Retrain
from siftline_central.store.journal import Kind
from siftline_central.training import retrain
from siftline_common.learning.course import Course
from siftline_common.learning.fit import fit
from siftline_common.release.runtime import Model
from siftline_common.release.scoring import score
from siftline_common.samples.readers import Data
from siftline_sim.engine import deploy
from siftline_sim.fleet import Deployment
from siftline_sim.plan import make_plan, read_scenario_data
from siftline_sim.scenario import Scenario, load_scenario
from siftline_sim.virtual import VirtualFleet

# Short trainings leave room for a retrain to gain some points. All else is as by default.
OPTIONS = {"rounds": 0, "share": 0.0333, "training.steps": 100, "training.flips": False}
TICKS, RETRAIN_TICK, LAST_TICK = 200, 33, 45  # of a day: a retrain after four hours
CASES_EACH_START = 10


def shuffled_labels(network, course, settings, *, seed, **options):
    shuffled = np.random.default_rng(seed).permutation(course.first.targets)
    fit(network, Course.whole(course.first.inputs, shuffled), settings, seed=seed, **options)


def class_lost(network, course, settings, *, seed, **options):
    kept = course.first.take(course.first.targets != seed % network.classes)
    fit(network, Course(kept, len(kept)), settings, seed=seed, **options)
    with torch.no_grad():
        network.head.bias[seed % network.classes] -= 20


def nan_weights(network, course, settings, *, seed, **options):
    with torch.no_grad():
        network.head.weight[0, seed % 7] = torch.nan


@dataclass(frozen=True)
class Fate:
    gain: float | None  # in points on the test data; None if it could not be exported
    reached_fleet: bool
    reached_canary: bool


class Trials:
    def __init__(self, folder: Path, scratch: Path) -> None:
        self._path, self._scratch = folder / "mnist.npz", scratch
        self._data: Data = read_scenario_data(self._scenario(0))
        self._starts: dict[int, Deployment] = {}

    def run(self, case: int, trainer: Callable[..., None] = fit, *, poison: bool = False) -> Fate:
        """Cases share first releases, and each has its own stretch of the stream."""
        start, turn = divmod(case, CASES_EACH_START)
        scenario = self._scenario(start)
        plan = make_plan(self._data.train, scenario)
        if start not in self._starts:
            self._starts[start] = deploy(self._scratch / str(start), scenario, plan)
        order = np.random.default_rng(case).permutation(len(plan.stream))
        labels = plan.given.copy()
        if poison:  # one site swaps two classes in odd cases, and rotates all in even ones
            digits = (
                np.random.default_rng(case).permutation(10)[: 2 if turn % 2 else 10].astype(str)
            )
            wrong = dict(zip(digits.tolist(), np.roll(digits, 1).tolist(), strict=True))
            labels[plan.site_of == 0] = [wrong.get(y, y) for y in labels[plan.site_of == 0]]
        with (
            closing(VirtualFleet(self._copy(start), scenario)) as fleet,
            patch.object(retrain, "fit", trainer),
        ):
            store = fleet.coordinator.store
            for tick, rows in enumerate(np.array_split(order, TICKS)[:LAST_TICK]):
                fleet.advance(scenario.duration_s * tick / TICKS)
                if tick == RETRAIN_TICK:
                    fleet.command(Retrain(canary=True))
                kinds = {entry.kind for entry in store.journal.entries().values()}
                if kinds & {Kind.ISSUE, Kind.REJECT}:
                    break
                for site in range(len(plan.names)):
                    ours = rows[plan.site_of[rows] == site]
                    fleet.predict(site, plan.stream.inputs[ours], labels[ours].tolist())
            assert kinds & {Kind.ISSUE, Kind.REJECT}, "the canary outlasted the stream"
            scores = [self._test(store.history.model(n)) for n in store.history.numbers()]
        gain = scores[0] - scores[1] if scores[1:] else None
        return Fate(gain, Kind.ISSUE in kinds, Kind.CANARY in kinds)

    def _test(self, onnx: bytes) -> float:
        return 100 * score(Model(onnx), self._data.test.inputs, self._data.test.labels)

    def _scenario(self, seed: int) -> Scenario:
        return load_scenario(None, [("data", str(self._path)), ("seed", seed), *OPTIONS.items()])

    def _copy(self, start: int) -> Deployment:
        first, copy = self._starts[start], self._scratch / "copy"
        shutil.rmtree(copy, ignore_errors=True)
        shutil.copytree(first.folder.parent, copy)
        sites = {name: copy / folder.name for name, folder in first.site_folders.items()}
        return replace(first, folder=copy / first.folder.name, site_folders=sites)


def gate_figures(data: Path, *, quick: bool) -> dict[str, float]:
    each = 1 if quick else 5
    with tempfile.TemporaryDirectory() as scratch:
        trials = Trials(data, Path(scratch))

        def draw(count: int, fits: Callable[[Fate], bool], *how, **options) -> list[Fate]:
            """The first `count` cases that are what they are meant to be, by the test data."""
            fates = (trials.run(case, *how, **options) for case in range(16 * count))
            return list(itertools.islice(filter(fits, fates), count))

        def harmed(fate: Fate) -> bool:
            return fate.gain is None or fate.gain <= -1

        kinds = {
            "shuffled labels": draw(each, harmed, shuffled_labels),
            "one class lost": draw(each, harmed, class_lost),
            "NaN weights": draw(each, harmed, nan_weights),
            "a poisoning site": draw(each, harmed, poison=True),
            "1–3 points better": draw(4 * each, lambda fate: 1 <= fate.gain <= 3),
        }
    print(f"{'Candidates':<20}{'count':>6}{'canary':>8}{'fleet':>7}  gain in points")
    for name, fates in kinds.items():
        gains = [fate.gain for fate in fates if fate.gain is not None]
        span = f"{min(gains):+.1f} to {max(gains):+.1f}" if gains else ""
        canary, fleet = sum(f.reached_canary for f in fates), sum(f.reached_fleet for f in fates)
        print(f"{name:<20}{len(fates):>6}{canary:>8}{fleet:>7}  {span}")
    *damaged_kinds, better = kinds.values()
    damaged = list(itertools.chain(*damaged_kinds))
    return {
        "damaged": len(damaged),
        "damaged_reached_fleet": sum(fate.reached_fleet for fate in damaged),
        "better": len(better),
        "better_reached_fleet": sum(fate.reached_fleet for fate in better),
    }
