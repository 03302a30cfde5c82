"""What a release makes of the latest stored samples, and the order in which people get them.

All of it is derived, and written in the background, so that a page only has to look it up.
"""

import json
import sqlite3
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from siftline_common.schema import Array

REACH = 50_000  # the latest unlabelled samples have guesses, and as many labelled ones
_FORGOTTEN = 2000  # in one transaction
# Audit samples have no row here, so no query can show a guess for one, or pick one by a guess.
TABLES = """
CREATE TABLE guesses (
    position INTEGER PRIMARY KEY, release INTEGER NOT NULL, labelled INTEGER NOT NULL, guess TEXT,
    confidence REAL, value REAL NOT NULL, doubt REAL, point BLOB NOT NULL);
CREATE INDEX guesses_kind ON guesses (labelled);
CREATE INDEX guesses_value ON guesses (release, value) WHERE NOT labelled;
CREATE INDEX guesses_doubt ON guesses (doubt) WHERE doubt IS NOT NULL;
CREATE TABLE queue (place INTEGER PRIMARY KEY, position INTEGER NOT NULL);
CREATE TRIGGER guess_labelled AFTER UPDATE OF label ON samples BEGIN
    UPDATE guesses SET labelled = new.label IS NOT NULL, doubt = NULL WHERE position = new.position;
END;
CREATE TRIGGER guess_removed AFTER DELETE ON samples BEGIN
    DELETE FROM guesses WHERE position = old.position;
END;
"""
_LATEST = """(SELECT position FROM samples INDEXED BY samples_selected WHERE audit_level IS NULL
    AND (label IS NOT NULL) = :labelled AND position > :after
    ORDER BY position DESC LIMIT :reach)"""
UNMARKED = "position NOT IN (SELECT position FROM marks)"


class Guess(NamedTuple):
    position: int
    label: str | None  # that the sample had when it was read
    guess: str | None
    confidence: float | None
    value: float  # of its label, from 0 to 1
    doubt: float | None  # about the label that it has, if that is probably wrong
    point: bytes


class Candidates(NamedTuple):
    positions: Array
    values: Array
    points: Array


class GuessStore:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def lacking(self, release: int, labelled: bool, after: int) -> list[int]:
        """Positions within reach, in order, that `release` has not guessed."""
        rows = self._database.execute(
            f"SELECT position FROM {_LATEST} LEFT JOIN guesses USING (position) "
            "WHERE release IS NOT :release ORDER BY position",
            {"labelled": labelled, "after": after, "reach": REACH, "release": release},
        )
        return [position for (position,) in rows]

    def save(self, release: int, guesses: Iterable[Guess]) -> None:
        """A sample may have been labelled or deleted since it was read."""
        self._database.executemany(
            "REPLACE INTO guesses SELECT position, ?8, label IS NOT NULL, ?3, ?4, ?5, "
            "iif(label IS ?2, ?6, NULL), ?7 FROM samples "
            "WHERE position = ?1 AND audit_level IS NULL",
            ((*guess, release) for guess in guesses),
        )

    def out_of_reach(self, labelled: bool) -> list[int]:
        """Some of them."""
        rows = self._database.execute(
            "SELECT position FROM guesses WHERE labelled = ? ORDER BY position DESC "
            "LIMIT ? OFFSET ?",
            [labelled, _FORGOTTEN, REACH],
        )
        return [position for (position,) in rows]

    def forget(self, positions: list[int]) -> None:
        query = "DELETE FROM guesses WHERE position IN (SELECT value FROM json_each(?))"
        self._database.execute(query, [json.dumps(positions)])

    def candidates(self, release: int, count: int) -> Candidates:
        """The `count` most valuable unlabelled samples, and as many others, for variety."""
        waiting = "FROM guesses INDEXED BY guesses_value WHERE release = :release AND NOT labelled"
        return self._candidates(
            f"position IN (SELECT position FROM (SELECT position {waiting} AND {UNMARKED} "
            "ORDER BY value DESC LIMIT :count) UNION "
            f"SELECT position FROM (SELECT position {waiting} AND {UNMARKED} "
            # A fixed shuffle, so that the order holds still from one look to the next.
            "ORDER BY position * 40503 % 65521 LIMIT :count))",
            {"release": release, "count": count},
        )

    def points(self, release: int, positions: list[int]) -> Array:
        """Of those that are labelled."""
        return self._candidates(
            "position IN (SELECT value FROM json_each(:positions)) AND +labelled "
            "AND release = :release",
            {"release": release, "positions": json.dumps(positions)},
        ).points

    def set_queue(self, positions: Iterable[int]) -> None:
        self._database.execute("DELETE FROM queue")
        self._database.executemany("INSERT INTO queue VALUES (?, ?)", enumerate(positions))

    def queue(self, count: int) -> list[int]:
        """Unlabelled samples. After the ranked ones come the latest, which may lack a guess."""
        ranked = self._database.execute(
            "SELECT position FROM queue CROSS JOIN samples USING (position) "
            f"WHERE label IS NULL AND {UNMARKED} ORDER BY place"
        ).fetchall()
        latest = self._database.execute(
            f"SELECT position FROM {_LATEST} WHERE {UNMARKED} LIMIT :count",
            {"labelled": False, "after": 0, "reach": -1, "count": count},
        ).fetchall()
        return list(dict.fromkeys(position for (position,) in ranked + latest))[:count]

    def doubted(self, count: int) -> list[int]:
        """Samples whose labels are probably wrong, the likeliest first."""
        rows = self._database.execute(
            f"SELECT position FROM guesses WHERE doubt IS NOT NULL AND {UNMARKED} "
            "ORDER BY doubt DESC LIMIT ?",
            [count],
        )
        return [position for (position,) in rows]

    def _candidates(self, condition: str, names: dict[str, object]) -> Candidates:
        rows = self._database.execute(
            f"SELECT position, value, point FROM guesses WHERE {condition} ORDER BY position DESC",
            names,
        ).fetchall()
        if not rows:
            return Candidates(np.zeros(0, int), np.zeros(0), np.zeros((0, 0), np.float32))
        positions, values, points = zip(*rows, strict=True)
        table = np.frombuffer(b"".join(points), "<f4").reshape(len(rows), -1)
        return Candidates(np.array(positions), np.array(values), table)
