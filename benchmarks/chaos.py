"""What breaks under faults. Nothing in FOLDER is read: the data is made here.

Mosquitto must be installed. Every server is started by this program, on loopback.
"""

import json
import logging
import tempfile
import time
from pathlib import Path

import click
from chaos_drills import DRILLS, drill_figures
from chaos_kills import kill_figures
from chaos_simulations import simulation_figures
from chaos_stops import stop_figures
from chaos_swaps import swap_figures
from options import benchmark_options

PARTS = {
    "simulations": (simulation_figures, 1000, 10),
    "kills": (kill_figures, 100, 5),
    "drills": (drill_figures, len(DRILLS), 3),
    "stops": (stop_figures, 10, 1),
    "swaps": (swap_figures, 500, 20),
}


@click.command(help=__doc__)
@benchmark_options(*PARTS)
@click.option("--seed", type=click.IntRange(0), help="The first seed. Alone, it is the only one.")
@click.option("--count", type=click.IntRange(1), help="How many simulations, kills and so on.")
def main(
    data: Path, quick: bool, only: tuple[str, ...], out: Path, seed: int | None, count: int | None
) -> None:
    if seed is None or count:
        logging.disable(logging.CRITICAL)  # one seed's log is worth reading, and a thousand's not
    figures: dict[str, float] = {}
    for name in dict.fromkeys(only):
        began, (run, full, short) = time.monotonic(), PARTS[name]
        first, many = seed or 0, count or (1 if seed is not None else short if quick else full)
        with tempfile.TemporaryDirectory(prefix="siftline-chaos-") as scratch:
            part = run(range(first, first + many), Path(scratch))
        click.echo(f"{name}, in {time.monotonic() - began:.0f} s")
        for key, figure in part.items():
            click.echo(f"  {key:<44} {figure:>14,.6g}")
        figures |= part
    click.echo(json.dumps(figures))


if __name__ == "__main__":
    main()
