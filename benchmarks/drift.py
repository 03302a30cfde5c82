"""Drift alarms, and the release gate.

FOLDER holds mnist.npz and the tables. The alarms are measured on reports of 200 samples, beside
River's ADWIN and DDM. The gate is measured in simulated fleets, at default audit sizes.
"""

import json
import logging
from pathlib import Path

import click
from drift_detection import detection_figures
from drift_gate import gate_figures
from options import benchmark_options


@click.command(help=__doc__)
@benchmark_options("alarms", "gate")
def main(data: Path, quick: bool, only: tuple[str, ...], out: Path) -> None:
    logging.disable(logging.CRITICAL)
    figures = {}
    if "alarms" in only:
        figures |= detection_figures(data, out, quick=quick)
    if "gate" in only:
        figures |= gate_figures(data, quick=quick)
    click.echo(json.dumps(figures))


if __name__ == "__main__":
    main()
