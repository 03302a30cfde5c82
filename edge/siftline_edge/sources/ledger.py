"""Which files have been answered, so that a restart repeats nothing.

It has a row for each file that is there, and for the latest few that are gone: a share that
drops out for a while looks just like files that were deleted.
"""

import hashlib
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from siftline_common.database import DamagedError, is_damage, open_database, remove_database
from siftline_common.errors import SiftlineError
from siftline_edge.sources.counts import FOLDER

GONE_FILES = 200_000
_FORMAT = 1
_COLUMNS = """size INTEGER NOT NULL, modified INTEGER NOT NULL, taken_bytes INTEGER NOT NULL,
    checksum INTEGER NOT NULL, samples INTEGER NOT NULL"""
_TABLES = f"""
CREATE TABLE files (name BLOB PRIMARY KEY, {_COLUMNS}) WITHOUT ROWID;
CREATE TABLE gone (name BLOB NOT NULL UNIQUE, {_COLUMNS})
"""

Stamp = tuple[int, int]  # size, and time of the last change
UNFINISHED: Stamp = (-1, 0)


class Entry(NamedTuple):
    """The first `taken_bytes`, which have this `checksum`, gave `samples`.

    The stamp is the file's once there is no more to do, and UNFINISHED until then.
    """

    stamp: Stamp = UNFINISHED
    taken_bytes: int = 0
    checksum: int = 0
    samples: int = 0


def stamp_of(status: os.stat_result) -> Stamp:
    return status.st_size, status.st_mtime_ns % 2**63


def ledger_path(state: Path, place: str) -> Path:
    return state / FOLDER / f"{hashlib.sha256(os.fsencode(place)).hexdigest()[:16]}.db"


class Ledger:
    """Changes count at once, and reach the disk with `save`."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(mode=0o700, exist_ok=True)
        self._database = open_database(path, _TABLES, _FORMAT)
        self._unsaved: dict[str, Entry] = {}
        self._missing: list[str] = []

    def get(self, name: str) -> Entry:
        """Call it only for a file that is there."""
        if name in self._unsaved:
            return self._unsaved[name]
        key = [os.fsencode(name)]
        if row := self._database.execute("SELECT * FROM files WHERE name = ?", key).fetchone():
            return _entry(row)
        if row := self._database.execute("SELECT * FROM gone WHERE name = ?", key).fetchone():
            self.put(name, _entry(row))
        return self._unsaved.get(name, Entry())

    def put(self, name: str, entry: Entry) -> None:
        self._unsaved[name] = entry

    def after(self, name: str, count: int) -> list[tuple[str, Stamp]]:
        query = "SELECT name, size, modified FROM files WHERE name > ? ORDER BY name LIMIT ?"
        rows = self._database.execute(query, [os.fsencode(name), count])
        return [(os.fsdecode(key), (size, modified)) for key, size, modified in rows]

    def note_gone(self, name: str) -> None:
        self._missing.append(name)

    def save(self) -> str:
        """Returns what went wrong. Nothing is forgotten then, for as long as the process runs."""
        if not (self._unsaved or self._missing):
            return ""
        missing, self._missing = [[os.fsencode(name)] for name in self._missing], []
        rows = [(os.fsencode(n), *entry.stamp, *entry[1:]) for n, entry in self._unsaved.items()]
        try:
            with self._database as database:
                database.executemany(
                    "REPLACE INTO gone SELECT * FROM files WHERE name = ?", missing
                )
                database.executemany("DELETE FROM files WHERE name = ?", missing)
                database.executemany("REPLACE INTO files VALUES (?, ?, ?, ?, ?, ?)", rows)
                database.execute(
                    "DELETE FROM gone WHERE rowid <= (SELECT max(rowid) FROM gone) - ?",
                    [GONE_FILES],
                )
        except sqlite3.OperationalError as error:
            return f"cannot record what is answered, so a restart would repeat it: {error}"
        self._unsaved.clear()
        return ""

    def close(self) -> None:
        self.save()
        self._database.close()


@contextmanager
def open_ledger(path: Path) -> Iterator[Ledger]:
    """One that turns out damaged is removed, so that its source's next start succeeds."""
    try:
        with closing(Ledger(path)) as ledger:
            yield ledger
    except (DamagedError, sqlite3.DatabaseError) as error:
        if not is_damage(error):
            raise
        remove_database(path)
        raise SiftlineError(f"{path} was damaged, so everything is answered once more") from None


def _entry(row: tuple[bytes, int, int, int, int, int]) -> Entry:
    return Entry((row[1], row[2]), *row[3:])
