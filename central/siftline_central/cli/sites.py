"""Commands about sites."""

import shlex
from pathlib import Path

import click

from siftline_central.cli.options import check_output, folder_argument
from siftline_common import console

commands = click.Group()


@commands.command()
@folder_argument
@click.argument("site")
@click.option("--out", required=True, type=console.PATH, metavar="FILE", help="The file to write.")
@click.option(
    "--broker",
    default="",
    metavar="URL",
    help="How this site reaches the broker.  [default: as the coordinator does]",
)
@click.option(
    "--with-model",
    is_flag=True,
    help="Include the serving release, so that the site need not download it.",
)
def invite(folder: Path, site: str, out: Path, broker: str, with_model: bool) -> None:
    """Write the invite with which SITE joins. It holds the site's secret key."""
    from siftline_central import invites
    from siftline_common.protocol.framing import Broker
    from siftline_common.protocol.invite import Invite

    if broker:
        Broker.from_url(broker)
    check_output(out, Invite.read)
    invites.invite_site(folder, site, broker, with_model=with_model).write(out)
    click.echo(f"At the site: siftline-edge run STATE_DIR --invite {shlex.quote(str(out))}")
