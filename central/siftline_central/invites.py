"""Adding sites, and making their invites."""

import secrets
from collections.abc import Iterator, Mapping
from dataclasses import fields
from pathlib import Path

from msgspec.structs import replace

from siftline_central.brokers import access
from siftline_central.brokers.access import Credentials
from siftline_central.config import ProjectSettings
from siftline_central.project import open_store, read_settings, run_command
from siftline_central.store.commands import AddSite
from siftline_central.store.database import Identity
from siftline_central.store.sites import Site
from siftline_common.config import suggest
from siftline_common.errors import InputError
from siftline_common.protocol.framing import Broker
from siftline_common.protocol.invite import FirstModel, Invite
from siftline_common.protocol.sealing import KEY_BYTES, public_key_of
from siftline_common.samples.labels import tidy
from siftline_common.samples.sheets import read_sheet

_MAX_NAME_CHARACTERS = 100
_COLUMNS = ("site", *(field.name for field in fields(Credentials)))
# Any other is refused, or a login under a wrong heading would be lost without a word.
_FOR_PEOPLE = ("comment", "description", "location", "note", "remark")


def new_site(name: str) -> AddSite:
    if not 0 < len(name) <= _MAX_NAME_CHARACTERS or not name.isprintable() or name != name.strip():
        raise InputError(
            f"a site's name is 1 to {_MAX_NAME_CHARACTERS} printable characters, with no space at "
            f"either end: {name!r}"
        )
    return AddSite(name, secrets.token_urlsafe(6), secrets.token_bytes(KEY_BYTES))


def invite_for(
    site: Site, identity: Identity, settings: ProjectSettings, broker: Broker | None = None
) -> Invite:
    """Without a `broker` of its own, the site gets the coordinator's, login and all."""
    if settings.broker.serve:
        broker = access.with_served_login(broker or settings.broker.address, site, identity)
    broker = broker or access.coordinator_endpoint(settings.broker, identity).broker
    return Invite(
        format=1,
        site=site.name,
        project=identity.project,
        address=site.address,
        broker=broker.url,
        prefix=settings.broker.prefix,
        key=site.key,
        coordinator_key=public_key_of(identity.signing_key),
        settings=site.settings(settings.site),
        client_id=site.client_id,
        ca=broker.ca,
        certificate=broker.certificate,
    )


def invite_sites(
    folder: Path, wanted: Mapping[str, Credentials], *, with_model: bool = False
) -> Iterator[Invite]:
    """Add the sites that are new or revoked, or none if there is a mistake in any."""
    settings, brokers, commands = read_settings(folder), {}, []
    with open_store(folder) as store:
        taken = {site.client_id: site.name for site in store.sites.all() if not site.revoked}
        taken = {id_: name for id_, name in taken.items() if name not in wanted}
        taken[settings.broker.client_id] = "the coordinator"
        for name, given in wanted.items():
            added = new_site(name)
            try:
                brokers[name] = access.site_broker(settings.broker, given)
                if given.client_id and (other := taken.setdefault(given.client_id, name)) != name:
                    raise InputError(f"its client id is also that of {other}")
            except InputError as error:
                raise InputError(f"site {name!r}: {error}") from error
            login = access.login_of(brokers[name])
            commands.append(replace(added, login=login, client_id=given.client_id))
        store.commands.submit_all(commands[:-1])
        run_command(folder, commands[-1])
        offer, model = store.history.current().offer, None
        if with_model:
            model = FirstModel(offer.digest, store.history.package(offer.packages[0].tag))
        for site in store.sites.all():
            if site.name in wanted:
                invite = invite_for(site, store.identity, settings, brokers[site.name])
                yield replace(invite, model=model)


def invite_site(folder: Path, name: str, broker: str = "", *, with_model: bool = False) -> Invite:
    (invite,) = invite_sites(folder, {name: Credentials(broker)}, with_model=with_model)
    return invite


def read_site_list(path: Path) -> dict[str, Credentials]:
    """A CSV file with a column `site`. Paths in it are meant from its own folder."""
    try:
        columns = {}
        for column in read_sheet(path, _COLUMNS).columns:
            name = column.name.casefold().replace(" ", "_").replace("-", "_")
            if name and name in columns:
                raise InputError(f"two columns are named {name!r}")
            columns[name] = column
        if "site" not in columns:
            raise InputError(f"it needs a header with site, and any of {', '.join(_COLUMNS[1:])}")
        for name, column in columns.items():
            known = name in _COLUMNS or name.removesuffix("s") in _FOR_PEOPLE
            if not known and any(map(str.strip, column.texts)):
                hint = suggest(name, (*_COLUMNS, "notes"))
                raise InputError(f"unknown column {column.name!r}; {hint}")
        wanted = {}
        for row, line in enumerate(columns["site"].lines):
            cells = {n: c.texts[c.codes[row]].strip() for n, c in columns.items() if n in _COLUMNS}
            if not (site := tidy(cells.pop("site"))) or site in wanted:
                raise InputError(
                    f"line {line}: " + (f"{site!r} is listed twice" if site else "no site is named")
                )
            files = {n: str(path.parent / cells[n]) for n in ("certificate", "key") if cells.get(n)}
            wanted[site] = Credentials(**cells | files)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    return wanted
