"""A site's database, and the small state that is saved with every change to it."""

import math
import sqlite3
import zlib
from pathlib import Path

import msgspec

from siftline_common.database import DamagedError, failure_of, open_database
from siftline_common.errors import InputError, ProtocolError
from siftline_common.protocol.invite import FirstModel, Invite
from siftline_common.protocol.messages import Backlog, Desired, Offer
from siftline_common.protocol.reports import Duel, Tally
from siftline_common.site_settings import SiteSettings
from siftline_edge import shelf
from siftline_edge.local_head import storage as head_storage

FILE = "agent.db"
_FORMAT = 1
_TABLES = f"""
CREATE TABLE state (
    only INTEGER PRIMARY KEY CHECK (only = 1), checksum INTEGER NOT NULL, content BLOB NOT NULL);

{shelf.TABLES}
{head_storage.TABLES}
CREATE TABLE chunks (position INTEGER PRIMARY KEY, data BLOB NOT NULL);

CREATE TABLE spool (
    id INTEGER PRIMARY KEY, name TEXT, label TEXT, score REAL, audit_level INTEGER,
    raw BLOB NOT NULL);
CREATE INDEX spool_rank ON spool (audit_level, score DESC);
CREATE INDEX spool_name ON spool (name) WHERE name IS NOT NULL;

CREATE TABLE blocks (
    block INTEGER PRIMARY KEY AUTOINCREMENT, first_id INTEGER NOT NULL, last_id INTEGER NOT NULL,
    release INTEGER NOT NULL, size_bytes INTEGER NOT NULL, unlabelled INTEGER NOT NULL,
    ids BLOB NOT NULL, predicted BLOB NOT NULL, opinions BLOB, starts BLOB);
CREATE INDEX blocks_id ON blocks (first_id);
CREATE TABLE block_inputs (block INTEGER PRIMARY KEY, raw BLOB NOT NULL);
CREATE TABLE marks (
    id INTEGER PRIMARY KEY, block INTEGER NOT NULL, name TEXT, labelled INTEGER NOT NULL);
CREATE INDEX marks_block ON marks (block);
CREATE INDEX marks_name ON marks (name) WHERE name IS NOT NULL;

CREATE TABLE private_samples (
    position INTEGER PRIMARY KEY, id INTEGER NOT NULL UNIQUE, label TEXT NOT NULL,
    raw BLOB NOT NULL);

CREATE TABLE parcels (
    position INTEGER PRIMARY KEY, tag BLOB NOT NULL UNIQUE, kind TEXT NOT NULL,
    items INTEGER NOT NULL, audit_part REAL NOT NULL, held INTEGER NOT NULL,
    content BLOB NOT NULL);
CREATE TABLE sent (
    position INTEGER PRIMARY KEY, id INTEGER NOT NULL UNIQUE, name TEXT, label TEXT, parcel BLOB,
    block INTEGER, revision INTEGER NOT NULL DEFAULT 0, label_due INTEGER NOT NULL DEFAULT 0);
CREATE INDEX sent_block ON sent (block, position);
CREATE INDEX sent_name ON sent (name) WHERE name IS NOT NULL;
CREATE INDEX sent_parcel ON sent (parcel) WHERE parcel IS NOT NULL;
CREATE INDEX sent_label_due ON sent (label_due) WHERE label_due
"""


class Counters(msgspec.Struct):
    """Since enrolment. docs/edge.md says what each one counts."""

    seen: int = 0
    labelled: int = 0
    spooled: int = 0
    sent: int = 0
    acknowledged: int = 0
    updates: int = 0
    evicted: int = 0
    refused: int = 0
    overflowed: int = 0
    damaged: int = 0
    never_labelled: int = 0
    labels_expired: int = 0
    selector_errors: int = 0
    bad_messages: int = 0
    uplink_by_kind: dict[str, int] = {}
    downlink_by_kind: dict[str, int] = {}

    @property
    def uplink_bytes(self) -> int:
        return sum(self.uplink_by_kind.values())

    @property
    def downlink_bytes(self) -> int:
        return sum(self.downlink_by_kind.values())

    def count_uplink(self, kind: str, size_bytes: int) -> None:
        self.uplink_by_kind[kind] = self.uplink_by_kind.get(kind, 0) + size_bytes

    def count_downlink(self, kind: str, size_bytes: int) -> None:
        self.downlink_by_kind[kind] = self.downlink_by_kind.get(kind, 0) + size_bytes


class SiteState(msgspec.Struct):
    invite: Invite
    tokens: float = math.inf  # the balances of `allowance`, which start full
    release_tokens: float = math.inf
    cap_tokens: float = math.inf
    short_of_bytes: bool = False
    overtaken: Offer | None = None  # a release whose download goes on, though there is a newer one
    package: bytes = b""  # the tag of the one whose chunks are stored
    counters: Counters = msgspec.field(default_factory=Counters)
    desired: Desired | None = None
    desired_tag: bytes = b""
    release: int | None = None
    waiting: int = 0  # samples in the spool, or sent and not yet acknowledged
    share_credit: float = 0.0  # samples that the share allows and that have not been sent
    audit_credit: float = 0.0
    audit_level: int = 0
    report_age_s: float = 0.0  # running time since the last report
    report_bytes: int = 200  # what the last one cost
    tallies: dict[int, Tally] = {}  # by release, since the last report
    usual_error: float = 0.1  # in the last few reports
    duels: list[Duel] = []  # since the last report
    duel_offers: int = 0  # samples that those could have used
    shadow: int | None = None  # the candidate that runs beside the release
    refused: int = 0  # the last release that could not be run here
    private: bool = False
    private_fewest: int = 0  # samples that anything it sends must cover
    private_samples: int = 0
    private_trained: str = ""  # what its last update was of: "head", "network" or "class means"
    answered_call: int = 0
    connected: bool = False
    problems: dict[str, str] = {}  # by the part that has one

    @property
    def settings(self) -> SiteSettings:
        return (self.desired or self.invite).settings

    @property
    def backlog(self) -> Backlog:
        """A private site has no samples to send, and tells no small counts."""
        if self.private:
            return Backlog()
        counts = self.counters
        lost = counts.refused + counts.overflowed + counts.damaged + counts.labels_expired
        return Backlog(self.waiting, counts.evicted, lost)

    @property
    def awaits_first_release(self) -> bool:
        """Only for the bytes of one whole model, as a site may refuse every release it gets."""
        if self.release or not self.desired:
            return False
        fetched_bytes = self.counters.downlink_by_kind.get("releases", 0)
        return fetched_bytes < self.desired.release.packages[0].size_bytes

    def note_problem(self, part: str, problem: str) -> None:
        if problem:
            self.problems[part] = problem
        else:
            self.problems.pop(part, None)


class NotEnrolledError(InputError):
    def __init__(self, folder: Path) -> None:
        super().__init__(f"{folder} holds no site; the first start needs an invite (--invite FILE)")


def new_database(path: Path, *, durable: bool = True) -> sqlite3.Connection:
    return open_database(path, _TABLES, _FORMAT, durable=durable)


def open_site(folder: Path, invite: Invite | None, *, durable: bool = True) -> sqlite3.Connection:
    """The site's database. An invite enrols a new site, or updates the broker of an old one."""
    if invite is None and not (folder / FILE).exists():
        raise NotEnrolledError(folder)
    database = new_database(folder / FILE, durable=durable)
    try:
        state = stored_state(database)
        if invite is None:
            if state is None:
                raise NotEnrolledError(folder)
            return database
        state = state or SiteState(invite)
        if (state.invite.project, state.invite.address) != (invite.project, invite.address):
            raise InputError(
                f"{folder} is enrolled as {state.invite.site!r}, and this invite is for another "
                "site or project; give it a folder of its own"
            )
        state.invite = msgspec.structs.replace(invite, model=None)
        with database:
            if invite.model and state.release is None:
                _store_first_model(database, invite.model)
            save_state(database, state)
    except BaseException as error:
        database.close()
        if isinstance(error, sqlite3.DatabaseError):
            raise failure_of(error, folder / FILE) from error
        raise
    return database


def _store_first_model(database: sqlite3.Connection, model: FirstModel) -> None:
    """The core verifies it at its start, as it does any stored model."""
    models = shelf.Shelf(database)
    try:
        models.put(model.digest, models.unpack(b"", model.package))
    except ProtocolError as error:
        raise InputError(f"the model in the invite is damaged: {error}") from error
    models.note_serving(model.digest)


def load_state(database: sqlite3.Connection) -> SiteState:
    state = stored_state(database)
    assert state is not None, "open_site has checked this"
    return state


def save_state(database: sqlite3.Connection, state: SiteState) -> None:
    content = msgspec.msgpack.encode(state)
    database.execute("REPLACE INTO state VALUES (1, ?, ?)", [zlib.crc32(content), content])


def stored_state(database: sqlite3.Connection) -> SiteState | None:
    """SQLite does not notice a changed bit, which here could be a key's, or the private setting."""
    row = database.execute("SELECT checksum, CAST(content AS BLOB) FROM state").fetchone()
    if row and row[0] != zlib.crc32(row[1] or b""):
        raise DamagedError("the site's saved state is damaged; the agent mends it when it starts")
    return msgspec.msgpack.decode(row[1], type=SiteState) if row else None
