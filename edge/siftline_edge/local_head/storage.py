"""The head on disk.

Its weights are large, so they are written only now and then. Each label's reading is written at
once, and at a start the head learns those that came after its weights.
"""

import sqlite3
from typing import Any

import msgspec
import numpy as np

from siftline_common.schema import Array
from siftline_edge.local_head.contest import Contest

TABLES = """
CREATE TABLE head (only INTEGER PRIMARY KEY CHECK (only = 1), record BLOB NOT NULL);
CREATE TABLE head_weights (
    only INTEGER PRIMARY KEY CHECK (only = 1), labels INTEGER NOT NULL, learner BLOB NOT NULL);
CREATE TABLE head_labels (
    number INTEGER PRIMARY KEY, target INTEGER NOT NULL, reading BLOB NOT NULL);
"""
REMEMBERED = 128  # labels


class Record(msgspec.Struct):
    embedding: bytes  # a hash that stands for it
    release: bytes  # the digest of the contest's other side
    classes: tuple[str, ...]
    labels: int = 0  # learnt since it started afresh
    contest: Contest = msgspec.field(default_factory=Contest)


class Storage:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def record(self) -> Record | None:
        row = self._database.execute("SELECT record FROM head").fetchone()
        return msgspec.msgpack.decode(row[0], type=Record) if row else None

    def save_record(self, record: Record) -> None:
        self._database.execute("REPLACE INTO head VALUES (1, ?)", [msgspec.msgpack.encode(record)])

    def weights(self) -> tuple[int, bytes]:
        """The saved learner, if any, and how many labels it had learnt."""
        row = self._database.execute("SELECT labels, learner FROM head_weights").fetchone()
        return row or (0, b"")

    def save_weights(self, labels: int, learner: bytes) -> None:
        self._database.execute("REPLACE INTO head_weights VALUES (1, ?, ?)", [labels, learner])

    def remembered(self, width: int) -> tuple[Array, Array]:
        """Readings and targets, the oldest first."""
        query = "SELECT reading, target FROM head_labels ORDER BY number"
        rows = self._database.execute(query).fetchall()
        readings = np.frombuffer(b"".join(reading for reading, _ in rows), "<f4")
        return readings.reshape(-1, width), np.array([target for _, target in rows], np.int64)

    def remember(self, labels: int, readings: Array, targets: Array) -> None:
        """These are the last of `labels` in all."""
        self._database.executemany(
            "INSERT INTO head_labels VALUES (?, ?, ?)",
            (
                (labels - len(targets) + i, target, readings[i].astype("<f4").tobytes())
                for i, target in enumerate(targets.tolist())
            ),
        )
        self._database.execute("DELETE FROM head_labels WHERE number < ?", [labels - REMEMBERED])

    def clear(self) -> None:
        for table in ("head", "head_weights", "head_labels"):
            self._database.execute(f"DELETE FROM {table}")

    def status(self) -> dict[str, Any] | None:
        if (record := self.record()) is None:
            return None
        contest = record.contest
        return {
            "answering": contest.won,
            "labels": record.labels,
            "score": contest.head_score,
            "release_score": contest.release_score,
            "doubt": contest.doubt if contest.leads else "",
        }
