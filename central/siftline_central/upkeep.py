"""Backing a project up, and replacing its keys."""

import secrets
import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from msgspec.structs import replace

from siftline_central import config
from siftline_central.project import open_store
from siftline_central.store import database
from siftline_central.web.access import TOKEN_FILE
from siftline_common.database import check_sound, naming_failures, own_folder
from siftline_common.errors import InputError
from siftline_common.protocol.sealing import KEY_BYTES


def back_up(folder: Path, out: Path) -> None:
    """Make `out` a project as `folder` is at this moment. It appears whole, or not at all."""
    if out.exists():
        raise InputError(f"{out} exists; name a new folder, so that no backup is overwritten")
    out.parent.mkdir(parents=True, exist_ok=True)
    with open_store(folder) as store, tempfile.TemporaryDirectory(dir=out.parent) as scratch:
        draft = Path(scratch) / "backup"
        draft.mkdir(mode=0o700)
        shutil.copy(folder / config.FILE, draft)
        (draft / database.FILE).touch(mode=0o600)
        with closing(sqlite3.connect(draft / database.FILE)) as copy:
            store.transaction.backup(copy)  # in one step: one snapshot, and no writer waits
            with naming_failures(folder / database.FILE):  # or it might displace a sound backup
                check_sound(copy, folder / database.FILE)
        draft.rename(out)


def replace_keys(folder: Path) -> int:
    """Replace the signing key and the dashboard's token. Returns how many sites it revokes."""
    with open_store(folder) as store, own_folder(folder), store.transaction:
        (folder / TOKEN_FILE).unlink(missing_ok=True)  # the next start makes another
        store.save_identity(replace(store.identity, signing_key=secrets.token_bytes(KEY_BYTES)))
        sites = [site for site in store.sites.all() if not site.revoked]
        for site in sites:
            site.revoke()
            store.sites.save(site)
    return len(sites)
