"""When to retrain: the policies against CARA's oracle, and the default one end to end.

FOLDER holds electricity.csv.gz, gas.csv.gz and air.csv.gz. The end-to-end parts are whole
simulated runs at a share of 0.05, with default settings against --rounds 50, over three seeds.
"""

import json
from pathlib import Path
from statistics import fmean

import click
from options import benchmark_options
from retraining_scpe import scpe_figures
from runs import Runner

TABLES = ("electricity", "gas", "air")
ROUNDS = 50


def end_to_end(runner: Runner, name: str, seeds: range) -> dict[str, float]:
    ours, periodic = (
        [runner.run(name, seed, share=0.05, rounds=rounds).result for seed in seeds]
        for rounds in (None, ROUNDS)
    )
    accuracy, periodic_accuracy = (
        100 * fmean(result.stream_accuracy for result in results) for results in (ours, periodic)
    )
    retrains, recalls = (fmean(r.count(kind) for r in ours) for kind in ("retrain", "recall"))
    click.echo(
        f"{name:<12} {accuracy:.1f}% with {retrains:.1f} retrains and {recalls:.1f} recalls; "
        f"{periodic_accuracy:.1f}% with --rounds {ROUNDS}"
    )
    return {
        f"{name}_stream_accuracy": accuracy,
        f"{name}_stream_accuracy_loss": periodic_accuracy - accuracy,
        f"{name}_retrain_ratio": retrains / fmean(result.retrains for result in periodic),
    }


@click.command(help=__doc__)
@benchmark_options("scpe", *TABLES)
def main(data: Path, quick: bool, only: tuple[str, ...], out: Path) -> None:
    figures = scpe_figures(data, out, quick=quick) if "scpe" in only else {}
    runner = Runner(data, out / "cache", quick=False)
    names = [name for name in TABLES if name in only]
    for name in names:
        figures |= end_to_end(runner, name, range(1 if quick else 3))
    for key in ("retrain_ratio", "stream_accuracy_loss") if names else ():
        figures[key] = max(figures[f"{name}_{key}"] for name in names)
    click.echo(json.dumps(figures))


if __name__ == "__main__":
    main()
