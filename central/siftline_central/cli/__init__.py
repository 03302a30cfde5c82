"""The `siftline-central` command. Heavy imports wait for the subcommand that needs them."""

import click

from siftline_central.cli import init, releases, run, samples, sites, status, upkeep
from siftline_common import console


@click.group(cls=console.Commands)
@click.version_option(package_name="siftline")
def main() -> None:
    """Coordinate a fleet: store what sites send, retrain, and release."""


for _module in (init, sites, run, status, releases, samples, upkeep):
    main.commands.update(_module.commands.commands)
