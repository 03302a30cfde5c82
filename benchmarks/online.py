"""The online learners' stability and speed, and the local head.

FOLDER holds spam.svm.gz, news20-train.svm.gz, news20-test.svm.gz, mnist.npz, watch.npz and
electricity.csv.gz. Times are this process's CPU time, so other work on the machine matters little.
"""

import json
import logging
from pathlib import Path

import click
from online_head import head_figures
from online_speed import speed_figures
from online_stability import stability_figures
from options import benchmark_options

PARTS = {"stability": stability_figures, "speed": speed_figures, "head": head_figures}


@click.command(help=__doc__)
@benchmark_options(*PARTS)
def main(data: Path, quick: bool, only: tuple[str, ...], out: Path) -> None:
    logging.disable(logging.CRITICAL)
    figures = {}
    for name, part in PARTS.items():
        if name in only:
            figures |= part(data, quick=quick)
    click.echo(json.dumps(figures))


if __name__ == "__main__":
    main()
