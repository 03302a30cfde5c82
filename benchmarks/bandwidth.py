"""Accuracy against bytes: what selection, the codecs and patched releases save.

FOLDER holds mnist.npz, cifar10.npz, electricity.csv.gz, gas.csv.gz and air.csv.gz. Every figure
comes from whole simulated runs with default settings, 4 sites (air has its own 12) and 10 rounds.
Runs are cached under a hash of the source, so an interrupted pass resumes.
"""

import json
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import click
import numpy as np
import plotly.io
from options import benchmark_options
from runs import SHOWINGS, Run, Runner

from siftline_sim.charts import Curve, against_bytes
from siftline_sim.results import Result

Figures = dict[str, float | None]
SHARE = 0.0333
RULES = ("confidence", "margin", "entropy", "wrong-first", "loss", "boundary")
SHORT_STEPS = 600
CURVE_ROUNDS = 5  # for every arm alike, to keep 33 runs within an hour
CURVE_BUDGETS = ("40kB", "80kB", "200kB", "600kB")


@dataclass(frozen=True)
class Bench:
    runner: Runner
    seeds: range
    table_seeds: range
    rules: tuple[str, ...]
    out: Path

    def mnist(self, twist: str = "", **options: Any) -> list[Run]:
        return [self.runner.run("mnist", seed, twist, **options) for seed in self.seeds]


def accuracy(result: Result) -> float:
    """In percent: on the test data, or on the stream where there is none."""
    return 100 * (result.accuracy or result.stream_accuracy or 0)


def mean(runs: list[Run], figure: Callable[[Result], float] = accuracy) -> float:
    return fmean(figure(run.result) for run in runs)


def headline(bench: Bench) -> Figures:
    runs, png = bench.mnist(uplink="80kB"), bench.runner.png_bytes_each("mnist")
    return {
        "mnist_80kb_accuracy": mean(runs),
        "mnist_80kb_uplink_bytes": mean(runs, lambda r: r.uplink_bytes),
        "mnist_80kb_samples": mean(runs, lambda r: r.samples_sent),
        "first_release_bytes_each": mean(runs, lambda r: r.first_release_bytes / len(r.sites)),
        "later_downlink_bytes_each": mean(
            runs, lambda r: (r.downlink_bytes - r.first_release_bytes) / len(r.sites)
        ),
        "codec_saving": mean(runs, lambda r: png * r.samples_sent / r.uplink_bytes),
        "uplink_saving": mean(runs, lambda r: png * r.samples_seen / r.uplink_bytes),
        "total_saving": mean(
            runs, lambda r: png * r.samples_seen / (r.uplink_bytes + r.downlink_bytes)
        ),
    }


def noise(bench: Bench) -> Figures:
    return {"mnist_noisy_accuracy": mean(bench.mnist(share=SHARE, label_noise=0.1))}


def unlabelled(bench: Bench) -> Figures:
    return {"mnist_central_accuracy": mean(bench.mnist(share=SHARE, labels="central"))}


def repeats(bench: Bench) -> Figures:
    return {
        "mnist_clean_accuracy": mean(bench.mnist(share=SHARE)),
        "mnist_repeated_accuracy": mean(bench.mnist("repeated", share=SHARE / SHOWINGS)),
    }


def rare(bench: Bench) -> Figures:
    figures: Figures = {}
    for selector in ("auto", "random"):
        runs = bench.mnist("rare", share=0.02, labels="central", selector=selector)
        figures[f"rare_sent_{selector}"] = fmean(run.rare_sent for run in runs)
        figures[f"rare_missed_{selector}"] = fmean(run.rare_missed for run in runs)
    return figures


def photos(bench: Bench) -> Figures:
    ours = bench.runner.run("cifar10", 0, uplink="4MB").result
    everything = bench.runner.run("cifar10", 0, selector="all").result
    figures = {"cifar_4mb_accuracy": accuracy(ours), "cifar_all_accuracy": accuracy(everything)}
    return figures | training_time(bench)


def training_time(bench: Bench) -> Figures:
    """Until the accuracy at which `all` ends, on its shortest schedule that is nearly its best."""
    schedules = [
        bench.runner.run("cifar10", 0, selector="all", **options).result
        for options in ({}, {"training.steps": SHORT_STEPS})
    ]
    best = max(map(accuracy, schedules))
    near = (result for result in schedules if accuracy(result) >= best - 0.3)
    everything = min(near, key=lambda result: result.train_seconds)
    rounds = bench.runner.run("cifar10", 0, uplink="4MB").result.rounds
    seconds = [each.train_seconds for each in rounds if each.accuracy >= everything.accuracy]
    return {
        "cifar_all_train_seconds": everything.train_seconds,
        "cifar_4mb_train_seconds": rounds[-1].train_seconds,
        "cifar_time_ratio": seconds[0] / everything.train_seconds if seconds else None,
    }


def against_rules(name: str) -> Callable[[Bench], Figures]:
    """`auto` less uniform and less the best fixed rule, in points, with paired standard errors."""

    def part(bench: Bench) -> Figures:
        seeds = bench.seeds if name == "mnist" else bench.table_seeds
        scores = {
            selector: np.array(
                [
                    accuracy(bench.runner.run(name, seed, share=0.05, selector=selector).result)
                    for seed in seeds
                ]
            )
            for selector in ("auto", "random", "margin", "loss", "boundary")
        }
        figures: Figures = {f"{name}_{selector}": each.mean() for selector, each in scores.items()}
        best = max(("margin", "loss", "boundary"), key=lambda rule: scores[rule].mean())
        for rival, selector in (("uniform", "random"), ("best_rule", best)):
            lead = scores["auto"] - scores[selector]
            figures[f"{name}_lead_on_{rival}"] = lead.mean()
            figures[f"{name}_lead_on_{rival}_error"] = (
                stdev(lead) / len(lead) ** 0.5 if len(lead) > 1 else None
            )
        return figures

    return part


def curves(bench: Bench) -> Figures:
    def point(**options: Any) -> tuple[float, float]:
        result = bench.runner.run("mnist", 0, rounds=CURVE_ROUNDS, **options).result
        return result.uplink_bytes, accuracy(result) / 100

    points = {
        selector: [point(selector=selector, uplink=size) for size in CURVE_BUDGETS]
        for selector in ("auto", "random", *bench.rules)
    }
    points["all"] = [point(selector="all")]
    figure = against_bytes([Curve(*item) for item in points.items()], "Bytes sent up")
    plotly.io.write_html(
        figure, bench.out / "curves.html", {"displayModeBar": False}, validate=False
    )

    # What uniform sampling needs, with the same codecs, for the accuracy that auto has at 80 kB.
    spent, reached = points["auto"][CURVE_BUDGETS.index("80kB")]
    sizes, accuracies = np.array(points["random"] + points["all"]).T
    accuracies = np.maximum.accumulate(accuracies)
    within = accuracies[0] <= reached <= accuracies[-1]
    needed = np.exp(np.interp(reached, accuracies, np.log(sizes)))
    return {"selection_saving": needed / spent if within else None}


PARTS: dict[str, Callable[[Bench], Figures]] = {
    **{
        part.__name__: part for part in (photos, curves, headline, noise, unlabelled, repeats, rare)
    },
    **{name: against_rules(name) for name in ("mnist", "electricity", "gas", "air")},
}


@click.command(help=__doc__)
@benchmark_options(*PARTS)
@click.option("--jobs", type=click.IntRange(1), default=2, help="Parts to run at a time.")
def main(data: Path, quick: bool, only: tuple[str, ...], out: Path, jobs: int) -> None:
    extent = (range(1), range(1), ()) if quick else (range(3), range(10), RULES)
    figures: Figures = {}
    with (
        ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as workers,
        ThreadPoolExecutor(jobs) as parts,
    ):
        bench = Bench(Runner(data, out / "cache", quick=quick, workers=workers), *extent, out)
        for measured in parts.map(lambda name: PARTS[name](bench), only):
            for key, value in measured.items():
                click.echo(f"{key:<40}{'' if value is None else format(value, ',.2f'):>14}")
            figures |= measured
    click.echo(json.dumps(figures))


if __name__ == "__main__":
    main()
