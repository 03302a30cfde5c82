"""How fast the agent and the coordinator are, and how far they scale.

FOLDER holds mnist.npz, flowers/, air.csv.gz, watch.npz and spam.svm.gz. It needs Linux, and
Mosquitto, which it starts on loopback.
"""

import json
import logging
import time
from pathlib import Path

import click
from options import benchmark_options
from speed_agent import agent_figures, thread_figures
from speed_coordinator import coordinator_figures
from speed_fleet import fleet_figures
from speed_footprint import footprint_figures
from speed_growth import folder_figures, growth_figures, simulator_figures
from speed_ingest import coarse_figures, ingest_figures
from speed_interfaces import interface_figures
from speed_rig import Bench

PARTS = {
    "agent": agent_figures,
    "threads": thread_figures,
    "footprint": footprint_figures,
    "ingest": ingest_figures,
    "coarse": coarse_figures,
    "fleet": fleet_figures,
    "simulator": simulator_figures,
    "coordinator": coordinator_figures,
    "growth": growth_figures,
    "folder": folder_figures,
    "interfaces": interface_figures,
}


@click.command(help=__doc__)
@benchmark_options(*PARTS)
def main(data: Path, quick: bool, only: tuple[str, ...], out: Path) -> None:
    logging.disable(logging.WARNING)
    figures = {}
    for name in dict.fromkeys(only):
        began = time.monotonic()
        part = PARTS[name](Bench(data.resolve(), out.resolve(), quick))
        click.echo(f"{name}, in {time.monotonic() - began:.0f} s")
        _show(part)
        figures |= part
    rows = [row for row in figures.values() if isinstance(row, dict) and "time_growth" in row]
    if rows:
        worst = {
            f"worst_{k}": max(row[k] for row in rows) for k in ("time_growth", "memory_growth")
        }
        _show(worst)
        figures |= worst
    click.echo(json.dumps(figures))


def _show(figures: dict) -> None:
    """A figure is a number, or a row of them by name."""
    columns: list[str] = []
    for key, figure in figures.items():
        row = figure if isinstance(figure, dict) else {"": figure}
        if list(row) != columns[: len(row)] and any(columns := list(row)):
            click.echo(f"  {'':<30}" + "".join(f"{name:>19}" for name in columns))
        cells = (f"{n:,.0f}" if n >= 1000 else f"{n:.3g}" for n in row.values())
        click.echo(f"  {key:<30}" + "".join(f"{cell:>19}" for cell in cells))


if __name__ == "__main__":
    main()
