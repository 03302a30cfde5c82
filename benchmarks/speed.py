"""How fast the agent and the coordinator are, and how far they scale.

FOLDER holds mnist.npz. Mosquitto must be installed; it is started on loopback.
"""

import json
import time
from pathlib import Path

import click
from options import benchmark_options
from speed_agent import agent_figures, thread_figures
from speed_ingest import ingest_figures
from speed_rig import Bench

PARTS = {
    "agent": agent_figures,
    "threads": thread_figures,
    "ingest": ingest_figures,
}


@click.command(help=__doc__)
@benchmark_options(*PARTS)
def main(data: Path, quick: bool, only: tuple[str, ...], out: Path) -> None:
    figures: dict[str, float] = {}
    for name in dict.fromkeys(only):
        began = time.monotonic()
        part = PARTS[name](Bench(data.resolve(), out.resolve(), quick))
        click.echo(f"{name}, in {time.monotonic() - began:.0f} s")
        for key, figure in part.items():
            click.echo(f"  {key:<44} {figure:>14,.3f}")
        figures |= part
    click.echo(json.dumps(figures))


if __name__ == "__main__":
    main()
