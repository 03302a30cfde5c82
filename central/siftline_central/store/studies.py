"""The tuner's studies and their trials."""

import enum
import sqlite3

import msgspec

from siftline_central.tuning.records import Findings, Trial

KEPT_STUDIES = 20
TABLES = """
CREATE TABLE studies (number INTEGER PRIMARY KEY, record BLOB NOT NULL);
CREATE TABLE trials (position INTEGER PRIMARY KEY, study INTEGER NOT NULL, record BLOB NOT NULL);
"""


class Stage(enum.StrEnum):
    SEARCHING = "searching"
    DEPLOYING = "deploying"
    ENDED = "ended"


class Study(msgspec.Struct, kw_only=True):
    """`changes` are to the `[tuning]` settings. `command` asked for it, unless drift did."""

    number: int
    began_at: float
    command: int = 0
    changes: dict[str, str] = {}
    canary: bool = True
    stage: Stage = Stage.SEARCHING
    findings: Findings = Findings()
    outcome: str = ""  # in plain words


class StudyStore:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def save(self, study: Study) -> None:
        execute, gone = self._database.execute, [study.number - KEPT_STUDIES]
        execute("REPLACE INTO studies VALUES (?, ?)", [study.number, msgspec.msgpack.encode(study)])
        execute("DELETE FROM studies WHERE number <= ?", gone)
        execute("DELETE FROM trials WHERE study <= ?", gone)

    def all(self) -> list[Study]:
        """The latest first."""
        rows = self._database.execute("SELECT record FROM studies ORDER BY number DESC")
        return [msgspec.msgpack.decode(record, type=Study) for (record,) in rows]

    def latest(self) -> Study | None:
        query = "SELECT record FROM studies ORDER BY number DESC LIMIT 1"
        row = self._database.execute(query).fetchone()
        return msgspec.msgpack.decode(row[0], type=Study) if row else None

    def add_trial(self, study: int, trial: Trial) -> None:
        record = msgspec.msgpack.encode(trial)
        self._database.execute("INSERT INTO trials VALUES (NULL, ?, ?)", [study, record])

    def trials(self, study: int) -> list[Trial]:
        query = "SELECT record FROM trials WHERE study = ? ORDER BY position"
        rows = self._database.execute(query, [study])
        return [msgspec.msgpack.decode(record, type=Trial) for (record,) in rows]
