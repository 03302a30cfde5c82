"""Stored samples. A site's number and its id for a sample make a repeat harmless.

A position is never used twice, so whatever refers to a deleted sample finds nothing.
"""

import json
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import StrEnum
from itertools import chain, islice

import numpy as np

from siftline_common.protocol.parcels import LateLabel, Sample
from siftline_common.schema import Array, Layout, from_bytes, sample_bytes
from siftline_common.site_settings import LOSSLESS

# Stands in for the site of the samples that `init` was given. Those held out are its audit samples.
INITIAL = 0
MEASURING_AUDITS = 2000  # the latest labelled audit samples measure; older ones go on to teach
OPERATOR_REVISION = 2**63 - 1  # a label given at the centre outranks any from a site
_PAGE_BYTES = 1_000_000
_ROWS_AT_ONCE = 128
_TOMBSTONES = 1_000_000  # a site repeats only its last few parcels
_TRUTH = "audit_level IS NOT NULL AND labelled_by != 'teacher'"  # false without a label
_FIRST_MEASURING = f"""(SELECT max(first_measuring, coalesce((
    SELECT position FROM samples INDEXED BY samples_truth WHERE {_TRUTH}
    ORDER BY position DESC LIMIT 1 OFFSET {MEASURING_AUDITS - 1}), 0)) FROM project)"""
MEASURING = f"{_TRUTH} AND position >= {_FIRST_MEASURING}"
_AT_POSITIONS = "json_each(?) CROSS JOIN samples ON position = value"  # in the order given
# Naming each source makes a few runs of one index serve. A further index would slow ingest.
_WITH_LABEL = """samples INDEXED BY samples_source WHERE label = ?1
    AND labelled_by IN (SELECT labelled_by FROM sample_counts WHERE label = ?1)"""
_COUNT = (
    "INSERT INTO sample_counts VALUES ({}) "
    "ON CONFLICT DO UPDATE SET count = count + excluded.count;"
)


def _kind(row: str) -> str:
    return (
        f"coalesce({row}.label, ''), coalesce({row}.labelled_by, ''), "
        f"{row}.audit_level IS NOT NULL AND {row}.site != {INITIAL}"
    )


def _counted(row: str, change: int) -> str:
    """For a trigger. `add` counts for itself, as a trigger would double its time."""
    return _COUNT.format(f"{_kind(row)}, {change}")


TABLES = f"""
CREATE TABLE samples (
    position INTEGER PRIMARY KEY AUTOINCREMENT, site INTEGER NOT NULL, id INTEGER NOT NULL,
    received_at REAL NOT NULL, release INTEGER NOT NULL, fidelity TEXT NOT NULL,
    audit_level INTEGER, label TEXT, labelled_by TEXT, label_revision INTEGER NOT NULL DEFAULT 0,
    centre_serial INTEGER, raw BLOB NOT NULL, UNIQUE (site, id));
CREATE INDEX samples_centre ON samples (centre_serial) WHERE centre_serial IS NOT NULL;
CREATE INDEX samples_audit ON samples (position, site) WHERE audit_level IS NOT NULL;
CREATE INDEX samples_truth ON samples (position) WHERE {_TRUTH};
CREATE INDEX samples_selected ON samples (label IS NOT NULL) WHERE audit_level IS NULL;
CREATE INDEX samples_source ON samples (label, labelled_by) WHERE label IS NOT NULL;
CREATE INDEX samples_site ON samples (site, label, labelled_by) WHERE label IS NOT NULL;
CREATE TABLE deleted (site INTEGER NOT NULL, id INTEGER NOT NULL, UNIQUE (site, id));

CREATE TABLE sample_counts (
    label TEXT, labelled_by TEXT, audit INTEGER, count INTEGER NOT NULL,
    PRIMARY KEY (label, labelled_by, audit)) WITHOUT ROWID;
CREATE TRIGGER sample_removed AFTER DELETE ON samples BEGIN {_counted("old", -1)} END;
CREATE TRIGGER sample_labelled AFTER UPDATE OF label, labelled_by ON samples
    BEGIN {_counted("old", -1)} {_counted("new", 1)} END;
CREATE TRIGGER sample_count_gone AFTER UPDATE ON sample_counts WHEN new.count = 0 BEGIN
    DELETE FROM sample_counts
    WHERE (label, labelled_by, audit) = (new.label, new.labelled_by, new.audit);
END;
"""


class LabelledBy(StrEnum):
    INITIAL = "initial"
    SITE = "site"
    OPERATOR = "operator"
    TEACHER = "teacher"  # a model: its labels teach, and never measure


@dataclass(frozen=True)
class Stored:
    position: int
    site: int
    release: int
    sample: Sample
    labelled_by: LabelledBy | None


@dataclass(frozen=True)
class Index:
    """Labelled samples without their inputs, in order of arrival."""

    positions: Array
    sites: Array
    ids: Array
    labels: Array
    audit_levels: Array
    lossless: Array
    releases: Array  # that served when each was sent
    labelled_here: Array
    measuring: Array  # held out from training
    model_labelled: Array

    def take(self, rows: Array) -> "Index":
        return Index(*(column[rows] for column in vars(self).values()))


class SampleStore:
    def __init__(self, database: sqlite3.Connection, layout: Layout) -> None:
        self._database = database
        self._layout = layout

    def add(
        self,
        site: int,
        release: int,
        samples: Iterable[Sample],
        wall: float,
        by: LabelledBy | None = None,
    ) -> int:
        """Store the samples that are new, and were never deleted. Returns how many those were.

        Their labels count as the site's own, unless they are `by` someone else.
        """
        by = by or (LabelledBy.INITIAL if site == INITIAL else LabelledBy.SITE)
        last, samples = self.last_position(), iter(samples)
        most = min(_ROWS_AT_ONCE, 1 + _PAGE_BYTES // sample_bytes(self._layout))
        while rows := [
            (s.id, s.fidelity, s.audit_level, s.label, s.raw) for s in islice(samples, most)
        ]:
            self._insert([site, wall, release, by.value], rows)
        counts = self._database.execute(
            f"SELECT {_kind('samples')}, count(*) FROM samples NOT INDEXED WHERE position > ? "
            "GROUP BY 1, 2, 3",
            [last],
        ).fetchall()
        self._database.executemany(_COUNT.format("?, ?, ?, ?"), counts)
        self.count_labels(sum(count for label, *_, count in counts if label))
        return sum(count for *_, count in counts)

    def _insert(self, shared: list[object], rows: Sequence[tuple[object, ...]]) -> None:
        """Many rows a statement take half the time. Few lengths keep the statements cached."""
        while rows:
            count = 1 << len(rows).bit_length() - 1
            self._database.execute(
                "INSERT OR IGNORE INTO samples SELECT NULL, ?1, column1, ?2, ?3, column2, column3, "
                "column4, iif(column4 IS NULL, NULL, ?4), 0, NULL, column5 "
                f"FROM (VALUES {', '.join(['(?, ?, ?, ?, ?)'] * count)}) "
                "WHERE NOT EXISTS (SELECT 1 FROM deleted WHERE site = ?1 AND id = column1)",
                [*shared, *chain.from_iterable(rows[:count])],
            )
            rows = rows[count:]

    def remove(self, positions: Iterable[int] | Array) -> int:
        """Delete samples for good, and return how many were found."""
        wanted = [json.dumps(sorted(map(int, positions)))]
        self.keep_taught_from_measuring()
        self._database.execute(
            f"INSERT OR IGNORE INTO deleted SELECT site, samples.id FROM {_AT_POSITIONS}", wanted
        )
        self._database.execute(
            "DELETE FROM deleted WHERE rowid <= (SELECT max(rowid) FROM deleted) - ?", [_TOMBSTONES]
        )
        return self._database.execute(
            "DELETE FROM samples WHERE position IN (SELECT value FROM json_each(?))", wanted
        ).rowcount

    def keep_taught_from_measuring(self) -> None:
        """Before labels go. Older audit samples, which have taught, would fill their places."""
        self._database.execute(f"UPDATE project SET first_measuring = {_FIRST_MEASURING}")

    def take_late_labels(self, site: int, labels: Iterable[LateLabel]) -> None:
        changed = self._database.executemany(
            "UPDATE samples SET label = ?, labelled_by = 'site', label_revision = ? "
            "WHERE site = ? AND id = ? AND label_revision < ?",
            ((late.label, late.revision, site, late.id, late.revision) for late in labels),
        )
        self.count_labels(changed.rowcount)

    def label(self, labels: Iterable[tuple[int, str]], by: LabelledBy = LabelledBy.OPERATOR) -> int:
        """Take (position, label) pairs at the centre, and return how many were taken.

        A teacher's is not taken for an audit sample, or for one that anyone else has labelled.
        """
        if by is LabelledBy.TEACHER:
            change = "WHERE coalesce(labelled_by, :by) = :by AND label_revision = 0 "
            change += "AND audit_level IS NULL AND"
        else:
            change = (
                f", label_revision = {OPERATOR_REVISION}, centre_serial = "
                "iif(label IS NULL AND audit_level IS NOT NULL, :serial, centre_serial) WHERE"
            )
        serial = self.labels_taken() + 1
        changed = self._database.executemany(
            f"UPDATE samples SET label = :label, labelled_by = :by {change} position = :position",
            (
                {"label": label, "by": by.value, "serial": serial, "position": position}
                for position, label in labels
            ),
        ).rowcount
        self.count_labels(changed)
        return changed

    def unlabel(self, positions: list[int]) -> None:
        """Take labels away. A site's repeat of its label does not bring one back."""
        self.keep_taught_from_measuring()
        self._database.execute(
            "UPDATE samples SET label = NULL, labelled_by = NULL, centre_serial = NULL, "
            f"label_revision = {OPERATOR_REVISION} "
            "WHERE position IN (SELECT value FROM json_each(?))",
            [json.dumps(positions)],
        )

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        """Within it, no other process's deletion or label shows."""
        self._database.execute("SAVEPOINT snapshot")
        try:
            yield
        finally:
            self._database.execute("RELEASE snapshot")

    def present(self, positions: Array) -> Array:
        """Those that have not been deleted."""
        return self._positions(_AT_POSITIONS, [json.dumps(positions.tolist())])

    def labels_taken(self) -> int:
        """Every label so far, with a sample or after it. Its growth is what is new to learn."""
        return int(self._database.execute("SELECT labels_taken FROM project").fetchone()[0])

    def counts(self) -> tuple[int, int, int]:
        """All samples, labelled ones, and audit samples from sites."""
        total, labelled, audits = self._database.execute(
            "SELECT total(count), total(count * (label != '')), total(count * audit) "
            "FROM sample_counts"
        ).fetchone()
        return int(total), int(labelled), int(audits)

    def labelled_count(self) -> int:
        return self.counts()[1]

    def label_counts(self, by: LabelledBy | None = None) -> dict[str, int]:
        """How many samples have each label."""
        query = (
            "SELECT label, sum(count) FROM sample_counts WHERE label != '' "
            "AND labelled_by = coalesce(?, labelled_by) GROUP BY label ORDER BY label"
        )
        return dict(self._database.execute(query, [by]))

    def labels(self) -> list[str]:
        return list(self.label_counts())

    def with_label(self, label: str, spans: list[tuple[int, int]]) -> Array:
        """Positions that are above the first number of a span, and at most its second."""
        within = "position > CAST(key AS INTEGER) AND position <= value"
        source = f"json_each(?2) CROSS JOIN {_WITH_LABEL} AND {within}"
        return np.sort(self._positions(source, [label, json.dumps(dict(spans))]))

    def latest_with_label(self, label: str, count: int) -> Array:
        source = f"(SELECT position FROM {_WITH_LABEL} ORDER BY position DESC LIMIT ?2)"
        return self._positions(source, [label, count])

    def from_site(self, site: int, after: int = 0, until: int = 2**62) -> Array:
        source = "samples WHERE site = ? AND +position > ? AND +position <= ?"
        return self._positions(source, [site, after, until])

    def measuring(self) -> Index:
        """Those that are held out from training."""
        return self._index(f"samples INDEXED BY samples_truth WHERE {MEASURING} ORDER BY position")

    def index(self, positions: Array) -> Index:
        return self._index(_AT_POSITIONS, json.dumps(positions.tolist()))

    def audits_labelled_here(self, labels_taken: int) -> Index:
        """Audit samples that got their first label at the centre, since the count was this."""
        return self._index(
            f"samples INDEXED BY samples_centre WHERE centre_serial > ? AND {_TRUTH} "
            "ORDER BY centre_serial",
            labels_taken,
        )

    def inputs(self, positions: Sequence[int] | Array) -> Array:
        inputs = np.empty((len(positions), *self._layout.shape), self._layout.dtype)
        page = 1 + _PAGE_BYTES // sample_bytes(self._layout)
        for start in range(0, len(inputs), page):
            wanted = json.dumps(np.asarray(positions[start : start + page]).tolist())
            rows = self._database.execute(f"SELECT raw FROM {_AT_POSITIONS}", [wanted])
            inputs[start : start + page] = from_bytes(
                self._layout, b"".join(raw for (raw,) in rows)
            )
        return inputs

    def after(self, position: int = 0) -> Iterator[Stored]:
        """Every sample that arrived after `position`, in order."""
        rows = self._database.execute(
            "SELECT position, site, release, id, raw, label, audit_level, fidelity, labelled_by "
            "FROM samples WHERE position > ? ORDER BY position",
            [position],
        )
        return (
            Stored(row[0], row[1], row[2], Sample(*row[3:8]), row[8] and LabelledBy(row[8]))
            for row in rows
        )

    def _positions(self, source: str, names: list[object]) -> Array:
        """As one text, which is many times faster than a row for each."""
        query = f"SELECT coalesce(group_concat(position), '') FROM {source}"
        return np.fromstring(self._database.execute(query, names).fetchone()[0], np.int64, sep=",")

    def _index(self, source: str, *names: object) -> Index:
        rows = self._database.execute(
            "SELECT label, position, site, samples.id, coalesce(audit_level, 0), fidelity = ?, "
            "release, centre_serial IS NOT NULL, "
            f"({MEASURING}) IS TRUE, labelled_by IS 'teacher' FROM {source}",
            [LOSSLESS, *names],
        ).fetchall()
        columns = np.array(rows, object).reshape(-1, 10).T
        positions, sites, ids, levels, exact, releases, *flags = columns[1:].astype(np.int64)
        marks = np.array(flags) > 0
        return Index(positions, sites, ids, columns[0], levels, exact > 0, releases, *marks)

    def last_position(self) -> int:
        """The highest that was ever given."""
        query = "SELECT total(seq) FROM sqlite_sequence WHERE name = 'samples'"
        return int(self._database.execute(query).fetchone()[0])

    def count_labels(self, count: int) -> None:
        self._database.execute("UPDATE project SET labels_taken = labels_taken + ?", [count])
