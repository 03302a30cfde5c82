"""Commands that keep a project safe."""

from pathlib import Path

import click

from siftline_central.cli.options import folder_argument
from siftline_common import console

commands = click.Group()


@commands.command()
@folder_argument
@click.option("--out", required=True, type=console.PATH, metavar="FOLDER", help="A new folder.")
def backup(folder: Path, out: Path) -> None:
    """Copy the project, also while it runs. To restore, run the copy."""
    from siftline_central.upkeep import back_up

    back_up(folder, out)
    click.echo(f"{out} is a whole project. It holds every key, so keep it as you would a password.")


@commands.command()
@folder_argument
@click.confirmation_option(prompt="Every site will be shut out until it has a new invite. Go on?")
def rekey(folder: Path) -> None:
    """Replace the project's signing key, certificates and token, and revoke every site."""
    from siftline_central.project import read_settings
    from siftline_central.upkeep import replace_keys

    click.echo(f"The keys are new. Sites to invite again: {replace_keys(folder):,}")
    if read_settings(folder).broker.url:
        click.echo("Change the coordinator's login at the broker too, and in siftline.toml.")
