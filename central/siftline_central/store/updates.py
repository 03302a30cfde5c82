"""The latest update of each private site.

One that a retrain has used stays, as it still tells which classes its site holds.
"""

import sqlite3
from typing import NamedTuple

import msgspec

from siftline_common.protocol.parcels import Update

MOMENTS = "moments"  # the journal's name for what FedAdam keeps of earlier updates
TABLE = """
CREATE TABLE updates (
    position INTEGER PRIMARY KEY AUTOINCREMENT, site INTEGER NOT NULL UNIQUE,
    used INTEGER NOT NULL, content BLOB NOT NULL);
"""


class Held(NamedTuple):
    update: Update
    used: bool


class UpdateStore:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def put(self, site: int, update: Update) -> None:
        content = msgspec.msgpack.encode(update)
        self._database.execute("REPLACE INTO updates VALUES (NULL, ?, 0, ?)", [site, content])

    def drop(self, site: int) -> None:
        self._database.execute("DELETE FROM updates WHERE site = ?", [site])

    def get(self, site: int, until: int) -> Held | None:
        """One that came after position `until` is for the next retrain, and counts as used."""
        query = "SELECT content, used OR position > ? FROM updates WHERE site = ?"
        row = self._database.execute(query, [until, site]).fetchone()
        return Held(msgspec.msgpack.decode(row[0], type=Update), bool(row[1])) if row else None

    def last_position(self) -> int:
        return int(self._database.execute("SELECT max(position) FROM updates").fetchone()[0] or 0)

    def mark_used(self, until: int) -> None:
        self._database.execute(
            "UPDATE updates SET used = 1 WHERE position <= ? AND NOT used", [until]
        )
