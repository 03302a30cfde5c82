"""The command that runs the coordinator."""

from pathlib import Path

import click

from siftline_central.cli.options import folder_argument
from siftline_common import console

commands = click.Group()


@commands.command()
@folder_argument
def run(folder: Path) -> None:
    """Run the coordinator, until Ctrl-C or SIGTERM."""
    stop = console.stop_on_signal()
    from siftline_central.project import read_settings
    from siftline_central.service import serve
    from siftline_common.database import own_folder

    settings = read_settings(folder)
    console.start_logging()
    with own_folder(folder):
        serve(folder, settings, stop.is_set)
