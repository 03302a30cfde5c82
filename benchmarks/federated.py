"""Sample selection and private sites against stock Flower FedAvg, in bytes to a given accuracy.

FOLDER holds mnist.npz. Every arm has 4 sites, the same split, network and first model, and one
seed. An arm's bytes are those of both directions, less the first model's delivery, until its sites
first serve a model that reaches the target on the test set.

FedAvg's sites hold all of their data from the start, and it pays for no control traffic. Siftline's
sites get theirs as a stream over a day, and pay for everything. A FedAvg arm that has not reached
the target when its rounds are used up is credited with reaching it in the next. If that arm is the
cheapest, the ratios are lower bounds, and `fedavg_reached` is false.
"""

import functools
import hashlib
import json
import logging
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import msgspec
import numpy as np
from options import benchmark_options
from runs import DATA, Runner

from siftline_common.release.runtime import Model
from siftline_common.release.scoring import answers
from siftline_sim.engine import simulate
from siftline_sim.fedavg import FedAvgRun
from siftline_sim.plan import make_plan, read_scenario_data
from siftline_sim.results import Round
from siftline_sim.scenario import Scenario, load_scenario

Figures = dict[str, float | None]
LOCAL_EPOCHS = 1, 2, 5
SELECTION = {"rounds": 2, "uplink": "80kB"}
PRIVATE = {"rounds": 4, "budget": "50kB/day", "site.burst": "20kB"}
QUICK = {"initial": 300, "training.steps": 150, "training.flips": False, "federation.steps": 40}
QUICK_SAMPLES, QUICK_TARGET = 4000, 0.965
TARGET = 0.993
# The sites that share the other classes, and what private sites train.
CLASS_CASES = {
    "private_class": (4, "auto"),
    "private_class_head": (4, "head"),
    "private_class_disjoint": (2, "auto"),  # private sites hold nothing else, and send only means
}
_BASELINE_SOURCE = (
    "sim/siftline_sim/fedavg.py",
    "sim/siftline_sim/plan.py",
    "common/siftline_common/learning/*.py",
)


@dataclass(frozen=True)
class Bench:
    """`folder` holds the mnist.npz to use."""

    folder: Path
    cache: Path
    quick: bool
    fedavg_rounds: int

    @property
    def target(self) -> float:
        return QUICK_TARGET if self.quick else TARGET

    def options(self, **options: Any) -> dict[str, Any]:
        return options | (QUICK if self.quick else {})

    def scenario(self, data: Path, **options: Any) -> Scenario:
        chosen = DATA["mnist"] | self.options(data=str(data), **options)
        return load_scenario(None, chosen.items())

    def siftline(self, **options: Any) -> list[Round]:
        runner = Runner(self.folder, self.cache, quick=False)
        return runner.run("mnist", 0, **self.options(**options)).result.rounds

    def fedavg(self, **options: Any) -> dict[int, list[Round]]:
        """By local epochs. An arm ends at the target, or once it cannot be the cheapest."""
        root = Path(__file__).parents[1]
        source = [
            path.read_bytes() for each in _BASELINE_SOURCE for path in sorted(root.glob(each))
        ]

        @functools.cache
        def run() -> FedAvgRun:
            scenario = self.scenario(self.folder / "mnist.npz", **options)
            data = read_scenario_data(scenario)
            return FedAvgRun(scenario, make_plan(data.train, scenario), data)

        arms, most = {}, self.fedavg_rounds
        for epochs in LOCAL_EPOCHS:
            key = msgspec.msgpack.encode(
                [source, self.options(**options), self.target, epochs, most]
            )
            path = self.cache / f"fedavg-{hashlib.sha256(key).hexdigest()[:20]}.json"
            if not path.exists():
                rounds = []
                for each in run().rounds(most, epochs, ahead=True):
                    click.echo(f"FedAvg, local epochs {epochs}: {each.accuracy:.2%}", err=True)
                    rounds.append(each)
                    if each.accuracy >= self.target:
                        break
                self.cache.mkdir(parents=True, exist_ok=True)
                path.write_bytes(msgspec.json.encode(rounds))
            arms[epochs] = msgspec.json.decode(path.read_bytes(), type=list[Round])
            if (last := arms[epochs][-1]).accuracy >= self.target:
                most = max(1, last.round - 1)
        return arms

    def cost(self, name: str, rounds: list[Round]) -> int | None:
        """Print an arm's row. None if it did not reach the target."""
        reached = next((each for each in rounds if each.accuracy >= self.target), None)
        last = reached or rounds[-1]
        spent = last.uplink_bytes + last.downlink_bytes - rounds[0].downlink_bytes
        course = " ".join(f"{100 * each.accuracy:.2f}" for each in rounds)
        click.echo(f"  {name:<26}{' ' if reached else '>'}{spent / 1000:>9,.0f} kB   {course}")
        return spent if reached else None


def against_fedavg(bench: Bench, prefix: str, **split: Any) -> Figures:
    click.echo(f"{split or 'Even sites'}: bytes to {bench.target:.1%}, and accuracy by round")
    costs = []
    for epochs, rounds in bench.fedavg(**split).items():
        spent = bench.cost(f"FedAvg, local epochs {epochs}", rounds)
        round_bytes = rounds[1].uplink_bytes + rounds[1].downlink_bytes - rounds[0].downlink_bytes
        costs.append((spent or len(rounds) * round_bytes, spent is None))
    fedavg, is_bound = min(costs)
    selection = bench.cost("Sample selection", bench.siftline(**split, **SELECTION))
    private = bench.cost("All sites private", bench.siftline(**split, **PRIVATE, private=["all"]))
    return {
        f"{prefix}fedavg_bytes": fedavg,
        f"{prefix}fedavg_reached": not is_bound,
        f"{prefix}selection_bytes": selection,
        f"{prefix}private_bytes": private,
        f"{prefix}bytes_ratio_vs_fedavg": selection and fedavg / selection,
        f"{prefix}private_bytes_ratio": private and fedavg / private,
    }


def private_classes(bench: Bench) -> Figures:
    """Site 3 alone has the eights, and site 4 the nines. Both are private."""
    click.echo("Classes that only private sites hold: test accuracy on them, and on the others")
    arrays, figures = dict(np.load(bench.folder / "mnist.npz")), {}
    digits = arrays["y_train"]
    for key, (holders, training) in CLASS_CASES.items():
        sites = np.where(digits >= 8, digits - 5, 1 + np.arange(len(digits)) % holders)
        with tempfile.TemporaryDirectory() as scratch:
            np.savez(path := Path(scratch) / "sites.npz", **arrays, site_train=sites)
            options = PRIVATE | {"private": ["3", "4"], "agent.private_training": training}
            scenario = bench.scenario(path, **options | ({"rounds": 2} if bench.quick else {}))
            data = read_scenario_data(scenario)
        outcome = simulate(scenario, make_plan(data.train, scenario), data)
        right = answers(Model(outcome.model), data.test.inputs) == data.test.labels
        theirs = np.isin(data.test.labels, ["8", "9"])
        sent = sum(site.samples_sent for site in outcome.result.sites if site.name in ("3", "4"))
        click.echo(
            f"  {key:<30}{right[theirs].mean():.2%}  {right[~theirs].mean():.2%}  "
            f"{outcome.result.releases} releases, {sent} samples from private sites"
        )
        figures[f"{key}_accuracy"] = 100 * right[theirs].mean()
        figures[f"{key}_others_accuracy"] = 100 * right[~theirs].mean()
        figures[f"{key}_samples_sent"] = sent
    return figures


PARTS = {
    "skewed": lambda bench: against_fedavg(bench, "", skew=0.3),
    "even": lambda bench: against_fedavg(bench, "even_"),
    "classes": private_classes,
}


@click.command(help=__doc__)
@benchmark_options(*PARTS)
@click.option(
    "--fedavg-rounds",
    default=3,
    show_default=True,
    type=click.IntRange(min=1),
    help="The most for a FedAvg arm. More can only raise a ratio that is a lower bound.",
)
def main(data: Path, quick: bool, only: tuple[str, ...], out: Path, fedavg_rounds: int) -> None:
    logging.disable(logging.CRITICAL)
    cache = out / ("federated-quick" if quick else "federated")
    if quick:
        cache.mkdir(parents=True, exist_ok=True)
        arrays = np.load(data / "mnist.npz")
        np.savez(cache / "mnist.npz", **{name: arrays[name][:QUICK_SAMPLES] for name in arrays})
    bench = Bench(cache if quick else data, cache, quick, fedavg_rounds)
    figures: Figures = {"target_accuracy": 100 * bench.target}
    for part in only:
        figures |= PARTS[part](bench)
    click.echo(json.dumps(figures))


if __name__ == "__main__":
    main()
