"""Rebuilding a damaged database from the rows that can still be read.

The new one takes the old one's place only when it is whole, so a salvage that is cut short begins
again. A local head is not saved, as it learns again from the next labels.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from siftline_common.database import DamagedError, is_disk_failure, remove_database
from siftline_common.errors import SiftlineError
from siftline_common.protocol.invite import Invite
from siftline_common.protocol.messages import tag_of
from siftline_common.release.runtime import Model
from siftline_common.schema import Layout, from_bytes
from siftline_edge.outbox import Kind
from siftline_edge.spares import Spares
from siftline_edge.state import FILE, SiteState, new_database, save_state, stored_state

_SAMPLE_TABLES = ("spool", "private_samples")
_TABLES = (*_SAMPLE_TABLES, "parcels", "sent", "blocks", "block_inputs", "marks")
_MODEL_TABLES = ("models", "file_blocks", "chunks")  # a model's hash judges these
_TYPES = {"INTEGER": int, "REAL": float, "TEXT": str, "BLOB": bytes}
_WITHOUT_COMPANIONS = f"""
DELETE FROM parcels WHERE tag != tag_of(content) OR kind NOT IN {tuple(map(str, Kind))};
DELETE FROM sent WHERE parcel NOT IN (SELECT tag FROM parcels) AND parcel IS NOT NULL;
DELETE FROM blocks WHERE block NOT IN (SELECT block FROM block_inputs);
DELETE FROM block_inputs WHERE block NOT IN (SELECT block FROM blocks);
DELETE FROM marks WHERE block NOT IN (SELECT block FROM blocks);
UPDATE sent SET block = NULL WHERE block NOT IN (SELECT block FROM blocks);
"""


def salvage(folder: Path, spares: Spares, invite: Invite | None) -> str:
    """Returns what was lost, in words. No connection to the database may be open."""
    path, draft = folder / FILE, folder / f"{FILE}.draft"
    path.touch(mode=0o600)
    remove_database(draft)
    try:
        with closing(sqlite3.connect(path)) as old, closing(new_database(draft)) as new:
            with suppress(sqlite3.DatabaseError):
                old.execute("PRAGMA writable_schema = ON")  # reads a file that is cut short, too
            state = _state(path, old, spares, invite)
            for table in (*_TABLES, *_MODEL_TABLES):
                _copy(old, new, table)
            new.create_function("tag_of", 1, tag_of)
            new.executescript(_WITHOUT_COMPANIONS)
            with new:
                _drop_misshapen(new, spares)
                lost = _recount(new, state)
                save_state(new, state)
            new.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # closing would hide a full disk
        remove_database(path, keep_file=True)
        draft.replace(path)
    finally:
        remove_database(draft)
    kept = state.waiting + state.private_samples
    return f"{path} was damaged, and is mended: {kept:,} samples were saved, and {lost:,} lost"


def _state(path: Path, old: sqlite3.Connection, spares: Spares, invite: Invite | None) -> SiteState:
    try:
        if state := stored_state(old):
            return state
    except (DamagedError, sqlite3.DatabaseError, UnicodeDecodeError) as error:
        if is_disk_failure(error):
            raise
    afresh = SiteState(replace(invite, model=None)) if invite else None
    if (state := spares.state() or afresh) is None:
        raise DamagedError(f"{path} is damaged, and so is its spare; start with --invite FILE")
    state.private |= spares.private
    # What was spent since the copy is not known, and damage must grant nothing.
    state.tokens = state.release_tokens = state.cap_tokens = state.share_credit = 0
    return state


def _copy(old: sqlite3.Connection, new: sqlite3.Connection, table: str) -> None:
    kinds = [_TYPES[column[2]] for column in new.execute(f"PRAGMA table_info({table})")]
    insert = f"INSERT OR IGNORE INTO {table} VALUES ({', '.join('?' * len(kinds))})"
    # A scan ends at the first bad page. Another direction, or an index, may lead past it.
    scans = ["NOT INDEXED ORDER BY rowid", "NOT INDEXED ORDER BY rowid DESC"]
    for _, index, _, _, partial in new.execute(f"PRAGMA index_list({table})").fetchall():
        scans += [] if partial else [f"INDEXED BY {index}"]
    ids = {id_ for scan in scans for (id_,) in _rows(old, f"SELECT rowid FROM {table} {scan}")}
    with new:
        for id_ in sorted(id_ for id_ in ids if isinstance(id_, int)):
            for row in _rows(old, f"SELECT * FROM {table} WHERE rowid = ?", id_):
                if len(row) == len(kinds) and all(map(_fits, row, kinds)):
                    new.execute(insert, row)


def _fits(value: object, kind: type) -> bool:
    return value is None or isinstance(value, kind)


def _rows(old: sqlite3.Connection, query: str, *values: object) -> Iterator[tuple[Any, ...]]:
    """As far as they can be read."""
    try:
        yield from old.execute(query, values)
    except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
        if is_disk_failure(error):  # it may pass, and the rows are not lost yet
            raise


def _drop_misshapen(new: sqlite3.Connection, spares: Spares) -> None:
    with suppress(SiftlineError):
        layout = Model(spares.model() or b"").schema.layout
        new.create_function("is_sample", 1, lambda raw: _is_sample(layout, raw))
        for table in _SAMPLE_TABLES:
            new.execute(f"DELETE FROM {table} WHERE NOT is_sample(raw)")


def _is_sample(layout: Layout, raw: bytes) -> bool:
    try:
        return len(from_bytes(layout, raw)) == 1
    except (ValueError, SiftlineError):
        return False


def _recount(new: sqlite3.Connection, state: SiteState) -> int:
    before = state.waiting + state.private_samples
    state.waiting, state.private_samples = new.execute(
        "SELECT (SELECT count(*) FROM spool) + coalesce(sum(items), 0), "
        "(SELECT count(*) FROM private_samples) FROM parcels WHERE kind = ?",
        [Kind.SAMPLES.value],
    ).fetchone()
    lost: int = max(0, before - state.waiting - state.private_samples)
    state.counters.damaged += lost
    return lost
