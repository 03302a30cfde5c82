"""The commands that run the coordinator, and lead to its dashboard."""

import logging
import sys
from contextlib import closing
from pathlib import Path

import click

from siftline_central.cli.options import folder_argument
from siftline_common import console

log = logging.getLogger(__name__)
commands = click.Group()
_OFF = "off"


@commands.command()
@folder_argument
@click.option(
    "--http",
    metavar="HOST:PORT",
    help=f'Where to serve the dashboard and the API, or "{_OFF}".  '
    "[default: 127.0.0.1:8750, or the next free port]",
)
@click.option(
    "--allow-host",
    "hosts",
    metavar="NAME",
    multiple=True,
    help="A name by which browsers reach the dashboard, such as a proxy's. Repeats.",
)
@click.option("--no-token", is_flag=True, help="Let in everyone on this machine. Loopback only.")
def run(folder: Path, http: str | None, hosts: tuple[str, ...], no_token: bool) -> None:
    """Run the coordinator and its dashboard, until Ctrl-C or SIGTERM."""
    stop = console.stop_on_signal()
    from siftline_central.project import read_settings
    from siftline_central.service import serve
    from siftline_central.web.keeper import ADDRESS_FILE, Dashboard, sign_in_link
    from siftline_common.database import own_folder
    from siftline_common.web_guard import is_loopback, parse_address

    address = None if http is None or http == _OFF else parse_address(http)
    settings = read_settings(folder)
    console.start_logging()
    with own_folder(folder):
        (folder / ADDRESS_FILE).unlink(missing_ok=True)  # a coordinator that was killed leaves it
        if http == _OFF:
            serve(folder, settings, stop.is_set)
            return
        web = Dashboard(folder, settings, address, hosts=hosts, guarded=not no_token)
        with closing(web):
            how = f"`siftline-central dashboard {folder}` prints a link that signs you in"
            log.info("the dashboard is at %s; %s", web.url, "it has no token" if no_token else how)
            if sys.stdout.isatty() and not no_token:  # so the token gets into no log
                click.echo(f"Sign in: {sign_in_link(folder)}")
            if address and not is_loopback(address[0]):
                log.warning("it is plain HTTP; on a network that you do not trust, add a TLS proxy")
            serve(folder, settings, stop.is_set, pulse=web.pulse)


@commands.command()
@folder_argument
def dashboard(folder: Path) -> None:
    """Print a link that signs a browser in to the running coordinator's dashboard."""
    from siftline_central.project import read_settings
    from siftline_central.web.keeper import sign_in_link

    read_settings(folder)
    click.echo(sign_in_link(folder))
