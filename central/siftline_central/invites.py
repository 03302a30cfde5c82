"""Adding sites, and writing their invites."""

import secrets
from pathlib import Path

import msgspec

from siftline_central.config import ProjectSettings
from siftline_central.project import open_store, read_settings, run_command
from siftline_central.store.commands import AddSite
from siftline_central.store.database import Identity
from siftline_central.store.sites import Site
from siftline_common.errors import InputError
from siftline_common.protocol.invite import FirstModel, Invite
from siftline_common.protocol.sealing import KEY_BYTES, public_key_of

_MAX_NAME_CHARACTERS = 100


def new_site(name: str) -> AddSite:
    if not 0 < len(name) <= _MAX_NAME_CHARACTERS or not name.isprintable() or name != name.strip():
        raise InputError(
            f"a site's name is 1 to {_MAX_NAME_CHARACTERS} printable characters, with no space at "
            f"either end: {name!r}"
        )
    return AddSite(name, secrets.token_urlsafe(6), secrets.token_bytes(KEY_BYTES))


def invite_for(
    site: Site, identity: Identity, settings: ProjectSettings, broker: str = ""
) -> Invite:
    return Invite(
        format=1,
        site=site.name,
        project=identity.project,
        address=site.address,
        broker=broker or settings.broker.effective_url,
        prefix=settings.broker.prefix,
        key=site.key,
        coordinator_key=public_key_of(identity.signing_key),
        settings=settings.site,
    )


def invite_site(folder: Path, name: str, broker: str = "", *, with_model: bool = False) -> Invite:
    """Add a site if it is new. Inviting one again gives the same key."""
    run_command(folder, new_site(name))
    with open_store(folder) as store:
        site = next(site for site in store.sites.all() if site.name == name)
        invite = invite_for(site, store.identity, read_settings(folder), broker)
        if not with_model:
            return invite
        offer = store.history.current().offer
        model = FirstModel(offer.digest, store.history.package(offer.packages[0].tag))
        return msgspec.structs.replace(invite, model=model)
