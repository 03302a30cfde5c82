"""Commands that show what the coordinator holds and has decided."""

import json
from pathlib import Path

import click

from siftline_central.cli.options import folder_argument
from siftline_common import console

commands = click.Group()


@commands.command()
@folder_argument
@console.json_option
def status(folder: Path, as_json: bool) -> None:
    """Show the serving release, the store, every site and the latest decisions."""
    from siftline_central.status import print_status, read_status

    if as_json:
        click.echo(json.dumps(read_status(folder), indent=2))
    else:
        print_status(read_status(folder))


@commands.command()
@folder_argument
@click.option(
    "--last",
    type=click.IntRange(1, 10**9),
    default=50,
    show_default=True,
    metavar="N",
    help="How many.",
)
@console.json_option
def decisions(folder: Path, last: int, as_json: bool) -> None:
    """Show each alarm, keep, retrain, rejection, recall and rollback, with its reason."""
    from siftline_central.logbook import describe_entries, entry_status
    from siftline_central.project import open_store

    with open_store(folder) as store:
        entries = [entry_status(entry) for entry in store.journal.entries(last=last).values()]
    lines = describe_entries(entries) or ["Nothing has been decided yet."]
    click.echo(json.dumps(entries, indent=2) if as_json else "\n".join(lines))
