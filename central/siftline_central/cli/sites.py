"""Commands about sites: letting them in, shutting them out, and their own settings."""

import dataclasses
import json
import os
import re
import shlex
from pathlib import Path
from urllib.parse import quote

import click

from siftline_central.cli.options import check_output, folder_argument
from siftline_common import console
from siftline_common.errors import InputError

commands = click.Group()
_DEFAULT = "default"


@commands.command()
@folder_argument
@click.argument("sites", metavar="SITE...", nargs=-1)
@click.option(
    "--out",
    required=True,
    type=console.PATH,
    metavar="FILE",
    help="The file to write, or a folder, as several sites need.",
)
@click.option(
    "--list",
    "listed",
    type=console.PATH,
    metavar="CSV",
    help="Sites from the column `site`, with optional columns named as the options below.",
)
@click.option(
    "--broker",
    default="",
    metavar="URL",
    help="How this site reaches the broker.  [default: as the coordinator does]",
)
@click.option(
    "--username",
    default="",
    metavar="NAME",
    help="Its login at a broker that exists. The password is asked for, or read from "
    "SIFTLINE_BROKER_PASSWORD.",
)
@click.option("--certificate", default="", metavar="FILE", help="Its client certificate, in PEM.")
@click.option("--key", default="", metavar="FILE", help="That certificate's private key.")
@click.option(
    "--client-id", default="", metavar="ID", help="Its client id, if the broker fixes it."
)
@click.option(
    "--with-model",
    is_flag=True,
    help="Include the serving release, so that the site need not download it.",
)
def invite(
    folder: Path,
    sites: tuple[str, ...],
    out: Path,
    listed: Path | None,
    broker: str,
    username: str,
    certificate: str,
    key: str,
    client_id: str,
    with_model: bool,
) -> None:
    """Write the invite with which each SITE joins. It holds the site's secret key."""
    from siftline_central import invites
    from siftline_central.brokers.access import Credentials
    from siftline_central.brokers.settings import PASSWORD
    from siftline_common.protocol.invite import Invite

    if bool(sites) == bool(listed):
        raise InputError("name the sites, or give --list CSV")
    several = len(sites) != 1
    if several and (username or certificate or key or client_id):
        raise InputError("several sites get their logins from the columns of --list CSV")
    password = username and (
        os.environ.get(PASSWORD) or click.prompt("Password", hide_input=True, err=True)
    )
    given = Credentials(broker, username, password, certificate, key, client_id)
    wanted = invites.read_site_list(listed) if listed else dict.fromkeys(sites, given)
    wanted = {n: dataclasses.replace(c, broker=c.broker or broker) for n, c in wanted.items()}
    paths = {name: out / _file_name(name) if several or out.is_dir() else out for name in wanted}
    if several:
        out.mkdir(mode=0o700, exist_ok=True)
    for path in paths.values():
        check_output(path, Invite.read)
    for each in invites.invite_sites(folder, wanted, with_model=with_model):
        each.write(paths[each.site])
    if several:
        click.echo(f"Wrote {len(paths):,} invite{'s' * (len(paths) > 1)} to {out}")
    shown = "SITE.invite" if several else shlex.quote(str(paths[sites[0]]))
    click.echo(f"At the site: siftline-edge run STATE_DIR --invite {shown}")


@commands.command()
@folder_argument
@click.argument("site")
def revoke(folder: Path, site: str) -> None:
    """Shut SITE out at once. Its samples stay, and a later invite gives it a new key."""
    from siftline_central import project
    from siftline_central.store.commands import Revoke

    project.run_command(folder, Revoke(site))
    click.echo(f"{site} is revoked. What it has sent stays in the store, until you `delete` it.")
    if project.read_settings(folder).broker.url:
        click.echo("Its key opens nothing now. Remove its login from the broker too.")


@commands.command("set")
@folder_argument
@click.argument("site")
@click.option("--budget", metavar="RATE", help=f"Such as 5MB/day, or {_DEFAULT} for the project's.")
@click.option("--selector", metavar="NAME", help=f"A built-in one, or {_DEFAULT}.")
def set_site(folder: Path, site: str, budget: str | None, selector: str | None) -> None:
    """Give SITE a budget or selector of its own."""
    from siftline_central.project import run_command
    from siftline_central.status import read_status
    from siftline_central.store.commands import SetSite

    if budget is None and selector is None:
        raise InputError("name what to change: --budget RATE, --selector NAME, or both")
    run_command(folder, SetSite(site, *("" if v == _DEFAULT else v for v in (budget, selector))))
    now = read_status(folder)["sites"][site]
    click.echo(f"{site} is to use the budget {now['budget']} and the selector {now['selector']}.")
    if now["private"] and selector:
        click.echo(f"Note: {site} is private, so it sends no samples with any selector.", err=True)


@commands.command()
@folder_argument
@console.json_option
def acl(folder: Path, as_json: bool) -> None:
    """Print what a broker must allow the coordinator and each site, as a Mosquitto ACL file."""
    from siftline_central import project
    from siftline_central.brokers import access

    settings = project.read_settings(folder).broker
    with project.open_store(folder) as store:
        rules = list(access.rules(settings, store.identity, store.sites.all()))
    if as_json:
        click.echo(json.dumps([dataclasses.asdict(rule) for rule in rules], indent=2))
    else:
        click.echo(access.mosquitto_acl(rules), nl=False)


def _file_name(site: str) -> str:
    """
    >>> _file_name("Köln-3"), _file_name("../a b")
    ('Köln-3.invite', '%2E%2E%2Fa%20b.invite')
    """
    return (
        re.sub(r"[^\w-]", lambda found: quote(found[0], safe="").replace(".", "%2E"), site)
        + ".invite"
    )
