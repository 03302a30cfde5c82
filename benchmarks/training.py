"""How fast training is, and how well sequences and photos are learnt through the fleet.

FOLDER holds mnist.npz, watch.npz and flowers/. Times are the CPU time of one thread, so other work
on the machine changes them little.
"""

import json
from pathlib import Path

import click
from options import benchmark_options
from training_flowers import flowers_figures
from training_growth import growth_figures
from training_sample_and_learn import sample_and_learn_figures
from training_trainer import trainer_figures
from training_watch import watch_figures


@click.command(help=__doc__)
@benchmark_options("sample-and-learn", "growth", "trainer", "watch", "flowers")
def main(data: Path, quick: bool, only: tuple[str, ...], out: Path) -> None:
    parts = {
        "sample-and-learn": lambda: sample_and_learn_figures(quick=quick),
        "growth": lambda: growth_figures(data, quick=quick),
        "trainer": lambda: trainer_figures(data, quick=quick),
        "watch": lambda: watch_figures(data, out, quick=quick),
        "flowers": lambda: flowers_figures(data, out, quick=quick),
    }
    figures: dict[str, float] = {}
    for name in dict.fromkeys(only):
        figures |= parts[name]()
    for key, figure in figures.items():
        click.echo(f"{key:<40} {figure:>14,.4f}")
    click.echo(json.dumps(figures))


if __name__ == "__main__":
    main()
