"""The coordinator's tables, and the one object through which they are reached."""

import sqlite3
from pathlib import Path

import msgspec

from siftline_central.store import edits, guesses, history, samples, studies, updates
from siftline_central.store.commands import CommandQueue
from siftline_central.store.history import History
from siftline_central.store.journal import Journal
from siftline_central.store.sites import SiteStore
from siftline_common.database import open_database
from siftline_common.errors import InputError
from siftline_common.schema import Layout

FILE = "coordinator.db"
_FORMAT = 1
_PAGE_BYTES = 16384  # samples pack closer than in 4 kB, and take fewer writes
_TABLES = f"""
CREATE TABLE project (
    identity BLOB NOT NULL, labels_taken INTEGER NOT NULL DEFAULT 0,
    first_measuring INTEGER NOT NULL DEFAULT 0, training INTEGER, rollout BLOB);

CREATE TABLE sites (number INTEGER PRIMARY KEY, record BLOB NOT NULL);
CREATE TABLE pieces (
    position INTEGER PRIMARY KEY, site INTEGER NOT NULL, parcel BLOB NOT NULL,
    reach INTEGER NOT NULL, data BLOB);
CREATE INDEX pieces_parcel ON pieces (site, parcel);
CREATE TABLE reports (
    position INTEGER PRIMARY KEY AUTOINCREMENT, site INTEGER NOT NULL, id INTEGER NOT NULL,
    received_at REAL NOT NULL, report BLOB NOT NULL, UNIQUE (site, id));
CREATE INDEX reports_site ON reports (site, position);

{samples.TABLES}
{guesses.TABLES}
{edits.TABLES}
{history.TABLES}
{studies.TABLES}
{updates.TABLE}
CREATE TABLE jobs (number INTEGER PRIMARY KEY, record BLOB NOT NULL);
CREATE TABLE periods (number INTEGER PRIMARY KEY, record BLOB NOT NULL);
CREATE TABLE decisions (number INTEGER PRIMARY KEY, kind TEXT NOT NULL, record BLOB NOT NULL);
CREATE INDEX decisions_kind ON decisions (kind, number);
CREATE TABLE memories (name TEXT PRIMARY KEY, content BLOB NOT NULL);
CREATE TABLE commands (
    number INTEGER PRIMARY KEY AUTOINCREMENT, command BLOB NOT NULL, outcome BLOB);
CREATE INDEX commands_open ON commands (number) WHERE outcome IS NULL
"""


class Identity(msgspec.Struct, frozen=True):
    """What a project is. Only `rekey` changes any of it."""

    project: str
    signing_key: bytes
    layout: Layout


class Store:
    """`with store.transaction:` commits, or rolls back. Reading needs neither."""

    def __init__(
        self, path: Path, identity: Identity | None = None, *, durable: bool = True
    ) -> None:
        """Open the store at `path`. With an `identity`, create it."""
        if identity is None and not path.is_file():
            raise InputError(
                f"{path.parent} holds no project; make one with `siftline-central init`"
            )
        self.transaction: sqlite3.Connection = open_database(
            path, _TABLES, _FORMAT, durable=durable, page_bytes=_PAGE_BYTES
        )
        # For every writer: an update, too, leaves a copy of the row behind.
        self.transaction.execute("PRAGMA secure_delete = ON")
        self.folder = path.parent
        database = self.transaction
        # Each site adds to its own leaves of several indexes, and those should stay at hand.
        database.execute("PRAGMA cache_size = -32000")
        if identity is not None:
            with database:
                content = msgspec.msgpack.encode(identity)
                database.execute("INSERT INTO project (identity) VALUES (?)", [content])
        row = database.execute("SELECT identity FROM project").fetchone()
        if row is None:
            database.close()
            raise InputError(f"{path} is empty; restore it from a backup")
        self.identity = msgspec.msgpack.decode(row[0], type=Identity)
        self.samples = samples.SampleStore(database, self.identity.layout)
        self.guesses = guesses.GuessStore(database)
        self.edits = edits.EditStore(database)
        self.sites = SiteStore(database)
        self.updates = updates.UpdateStore(database)
        self.history = History(database)
        self.journal = Journal(database)
        self.studies = studies.StudyStore(database)
        self.commands = CommandQueue(database)

    def save_identity(self, identity: Identity) -> None:
        self.identity, content = identity, msgspec.msgpack.encode(identity)
        self.transaction.execute("UPDATE project SET identity = ?", [content])

    def close(self) -> None:
        self.transaction.close()
