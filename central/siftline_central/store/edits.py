"""What people do to samples on the Labelling page: their commands, and what undoes those."""

import enum
import sqlite3
from typing import NamedTuple

import msgspec

from siftline_central.store.samples import MEASURING_AUDITS

KEPT_EDITS = 1000
# The mark of a deleted audit sample stays, as a count of what the gate's evidence leaves out.
TABLES = f"""
CREATE TABLE edits (
    number INTEGER PRIMARY KEY, at REAL NOT NULL, labels_taken INTEGER NOT NULL,
    lessons INTEGER NOT NULL, record BLOB NOT NULL);
CREATE INDEX edits_taken ON edits (labels_taken, lessons, at);
CREATE TABLE marks (
    position INTEGER PRIMARY KEY, mark TEXT NOT NULL, at REAL NOT NULL, audit INTEGER NOT NULL);
CREATE INDEX marks_kind ON marks (mark, at);
CREATE INDEX marks_audit ON marks (mark) WHERE audit;
CREATE TRIGGER mark_labelled AFTER UPDATE OF label ON samples BEGIN
    DELETE FROM marks WHERE position = new.position AND mark != 'deleted';
END;
CREATE TRIGGER mark_removed AFTER DELETE ON samples
WHEN old.position IN (SELECT position FROM marks) BEGIN
    UPDATE marks SET mark = 'gone'
    WHERE position = old.position AND audit AND mark IN ('skipped', 'deleted');
    DELETE FROM marks WHERE position = old.position AND mark != 'gone';
    DELETE FROM marks WHERE position IN (SELECT position FROM marks WHERE audit AND mark = 'gone'
    ORDER BY position DESC LIMIT -1 OFFSET {MEASURING_AUDITS});
END;
"""


class Mark(enum.StrEnum):
    DRAWN = "drawn"  # an audit sample that is in the queue until someone answers it
    SKIPPED = "skipped"
    CHECKED = "checked"  # someone has looked at its label again, so it is not doubted any more
    DELETED = "deleted"  # and may yet be restored


class Action(enum.StrEnum):
    LABEL = "label"
    SKIP = "skip"
    DELETE = "delete"


class Change(msgspec.Struct, frozen=True, array_like=True):
    """`was` is the label that its maker saw."""

    position: int
    action: Action = Action.LABEL
    label: str | None = None
    was: str | None = None


class EditSamples(msgspec.Struct, frozen=True, tag=True):
    changes: list[Change]


class UndoEdit(msgspec.Struct, frozen=True, tag=True):
    edit: int  # the number of its command


class NameClass(msgspec.Struct, frozen=True, tag=True):
    """Offer a class to those who label, or no longer."""

    name: str
    offered: bool = True


Editing = EditSamples | UndoEdit | NameClass


class State(msgspec.Struct, frozen=True, array_like=True):
    """All that an edit can change of a sample."""

    label: str | None
    labelled_by: str | None
    revision: int
    centre_serial: int | None
    mark: Mark | None


class Step(msgspec.Struct, frozen=True, array_like=True):
    position: int
    before: State
    after: State


class Edit(msgspec.Struct, frozen=True):
    at: float
    steps: list[Step]
    conflicts: list[int]  # samples that someone else had changed first
    undone: bool = False


class Effort(NamedTuple):
    lessons: int  # labels that were given, changed or deleted
    first_at: float
    last_at: float


class EditStore:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def state(self, position: int) -> State | None:
        row = self._database.execute(
            "SELECT label, labelled_by, label_revision, centre_serial, mark FROM samples "
            "LEFT JOIN marks USING (position) WHERE position = ?",
            [position],
        ).fetchone()
        return State(row[0], row[1], row[2], row[3], row[4] and Mark(row[4])) if row else None

    def set_state(self, position: int, state: State, wall: float) -> None:
        self._database.execute(
            "UPDATE samples SET label = ?, labelled_by = ?, label_revision = ?, centre_serial = ? "
            "WHERE position = ?",
            [state.label, state.labelled_by, state.revision, state.centre_serial, position],
        )
        self.mark(position, state.mark, wall)

    def mark(self, position: int, mark: Mark | None, wall: float) -> None:
        if mark is None:
            self._database.execute("DELETE FROM marks WHERE position = ?", [position])
            return
        self._database.execute(
            "REPLACE INTO marks SELECT position, ?, ?, audit_level IS NOT NULL FROM samples "
            "WHERE position = ?",
            [mark, wall, position],
        )

    def marked(self, mark: Mark, count: int, until: float = 1e300) -> list[int]:
        """The earliest first."""
        rows = self._database.execute(
            "SELECT position FROM marks WHERE mark = ? AND at <= ? ORDER BY at, position LIMIT ?",
            [mark, until, count],
        )
        return [position for (position,) in rows]

    def drawn_in_vain(self, until: float) -> list[int]:
        """Audit samples that were drawn by then, and after the last edit."""
        rows = self._database.execute(
            "SELECT position FROM marks WHERE mark = ? AND at <= ? "
            "AND at > (SELECT coalesce(max(at), -1) FROM edits)",
            [Mark.DRAWN, until],
        )
        return [position for (position,) in rows]

    def undraw(self, positions: list[int]) -> None:
        query = "DELETE FROM marks WHERE position = ? AND mark = ?"
        self._database.executemany(query, ((position, Mark.DRAWN) for position in positions))

    def save(self, number: int, edit: Edit, imported: int = 0) -> None:
        """Labels that people have `imported` count as effort too, and have no steps to undo."""
        steps = () if edit.undone else edit.steps
        lessons = imported + sum(step.before.label != step.after.label for step in steps)
        self._database.execute(
            "INSERT INTO edits SELECT ?, ?, labels_taken, ?, ? FROM project WHERE true "
            "ON CONFLICT DO UPDATE SET lessons = excluded.lessons, record = excluded.record",
            [number, edit.at, lessons, msgspec.msgpack.encode(edit)],
        )
        self._database.execute(
            "DELETE FROM edits WHERE number IN "
            "(SELECT number FROM edits ORDER BY number DESC LIMIT -1 OFFSET ?)",
            [KEPT_EDITS],
        )

    def edit(self, number: int) -> Edit | None:
        query = "SELECT record FROM edits WHERE number = ?"
        row = self._database.execute(query, [number]).fetchone()
        return msgspec.msgpack.decode(row[0], type=Edit) if row else None

    def latest(self) -> int:
        return int(self._database.execute("SELECT max(number) FROM edits").fetchone()[0] or 0)

    def effort(self, labels_taken: int) -> Effort:
        """Since the store's count was this."""
        lessons, first_at, last_at = self._database.execute(
            "SELECT total(lessons), min(at), max(at) FROM edits WHERE labels_taken > ?",
            [labels_taken],
        ).fetchone()
        return Effort(int(lessons), first_at or 0, last_at or 0)

    def labelled_since(self, labels_taken: int, most: int) -> list[int]:
        """The latest first."""
        positions: list[int] = []
        for (record,) in self._database.execute(
            "SELECT record FROM edits WHERE labels_taken > ? ORDER BY labels_taken DESC",
            [labels_taken],
        ):
            positions += (s.position for s in msgspec.msgpack.decode(record, type=Edit).steps)
            if len(positions) >= most:
                break
        return positions[:most]
