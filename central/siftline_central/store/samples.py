"""Stored samples. A site's number and its id for a sample make a repeat harmless."""

import json
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from siftline_common.protocol.parcels import LateLabel, Sample
from siftline_common.schema import Array, Layout, from_bytes, sample_bytes
from siftline_common.site_settings import LOSSLESS

# Stands in for the site of the samples that `init` was given. Those held out are its audit samples.
INITIAL = 0
MEASURING_AUDITS = 2000  # the latest audit samples measure; older ones go on to teach
_PAGE_BYTES = 1_000_000
_OPERATOR_REVISION = 2**63 - 1  # a label given at the centre outranks any from a site
_FIRST_MEASURING = f"""(
    SELECT coalesce(min(position), 0) FROM (SELECT position FROM samples INDEXED BY samples_audit
    WHERE audit_level IS NOT NULL ORDER BY position DESC LIMIT {MEASURING_AUDITS}))"""
_AT_POSITIONS = "json_each(?) CROSS JOIN samples ON position = value"  # in the order given


@dataclass(frozen=True)
class Stored:
    position: int
    site: int
    release: int
    sample: Sample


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

    def take(self, rows: Array) -> "Index":
        return Index(*(column[rows] for column in vars(self).values()))


class SampleStore:
    def __init__(self, database: sqlite3.Connection, layout: Layout) -> None:
        self._database = database
        self._layout = layout

    def add(self, site: int, release: int, samples: Iterable[Sample], wall: float) -> int:
        """Store the samples that are new, and return how many those were."""
        last = self.last_position()
        added = self._database.executemany(
            "INSERT OR IGNORE INTO samples VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, 0, NULL, ?)",
            (
                (site, s.id, wall, release, s.fidelity, s.audit_level, s.label, s.raw)
                for s in samples
            ),
        ).rowcount
        query = "SELECT count(label) FROM samples NOT INDEXED WHERE position > ?"
        labelled = self._database.execute(query, [last]).fetchone()[0]
        self.count_labels(labelled)
        self._database.execute("UPDATE project SET labelled = labelled + ?", [labelled])
        return added

    def take_late_labels(self, site: int, labels: Iterable[LateLabel]) -> None:
        changed = self._database.executemany(
            "UPDATE samples SET label = ?, label_revision = ? "
            "WHERE site = ? AND id = ? AND label_revision < ?",
            ((late.label, late.revision, site, late.id, late.revision) for late in labels),
        )
        self.count_labels(changed.rowcount)

    def label(self, labels: Iterable[tuple[int, str]]) -> int:
        """Take (position, label) pairs from the operator, and return how many were found."""
        serial = self.labels_taken() + 1
        changed = self._database.executemany(
            "UPDATE samples SET centre_serial = iif(label IS NULL AND audit_level IS NOT NULL, ?, "
            "centre_serial), label = ?, label_revision = ? WHERE position = ?",
            ((serial, label, _OPERATOR_REVISION, position) for position, label in labels),
        ).rowcount
        self.count_labels(changed)
        return changed

    def labels_taken(self) -> int:
        """Every label so far, with a sample or after it. Its growth is what is new to learn."""
        return int(self._database.execute("SELECT labels_taken FROM project").fetchone()[0])

    def counts(self) -> tuple[int, int, int]:
        """All samples, labelled ones, and audit samples from sites."""
        total, labelled, audits = self._database.execute(
            "SELECT (SELECT count(*) FROM samples), labelled, (SELECT count(*) FROM samples "
            "INDEXED BY samples_audit WHERE audit_level IS NOT NULL AND site != ?) FROM project",
            [INITIAL],
        ).fetchone()
        return total, labelled, audits

    def labelled_count(self) -> int:
        return int(self._database.execute("SELECT labelled FROM project").fetchone()[0])

    def labels(self) -> list[str]:
        """Each that a sample has, found by one look-up."""
        rows = self._database.execute(
            "WITH RECURSIVE found (name) AS (SELECT min(label) FROM samples "
            "WHERE label IS NOT NULL UNION ALL "
            "SELECT (SELECT min(label) FROM samples WHERE label > name) FROM found "
            "WHERE name IS NOT NULL) SELECT name FROM found WHERE name IS NOT NULL"
        )
        return [label for (label,) in rows]

    def with_label(self, label: str, spans: list[tuple[int, int]]) -> Array:
        """Positions that are above the first number of a span, and at most its second."""
        return self._positions(
            "json_each(?) CROSS JOIN samples INDEXED BY samples_label WHERE label = ? "
            "AND position > CAST(key AS INTEGER) AND position <= value",
            [json.dumps(dict(spans)), label],
        )

    def latest_with_label(self, label: str, count: int) -> Array:
        source = "(SELECT position FROM samples WHERE label = ? ORDER BY position DESC LIMIT ?)"
        return self._positions(source, [label, count])

    def from_site(self, site: int, after: int = 0, until: int = 2**62) -> Array:
        source = "samples WHERE site = ? AND +position > ? AND +position <= ?"
        return self._positions(source, [site, after, until])

    def measuring(self) -> Index:
        """Those that are held out from training."""
        return self._index(
            "samples INDEXED BY samples_audit WHERE audit_level IS NOT NULL "
            f"AND position >= {_FIRST_MEASURING} AND label IS NOT NULL ORDER BY position"
        )

    def index(self, positions: Array) -> Index:
        return self._index(_AT_POSITIONS, json.dumps(positions.tolist()))

    def audits_labelled_here(self, labels_taken: int) -> Index:
        """Audit samples that got their first label at the centre, since the count was this."""
        return self._index(
            "samples WHERE centre_serial > ? AND label IS NOT NULL ORDER BY centre_serial",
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
            "SELECT position, site, release, id, raw, label, audit_level, fidelity FROM samples "
            "WHERE position > ? ORDER BY position",
            [position],
        )
        return (Stored(row[0], row[1], row[2], Sample(*row[3:])) for row in rows)

    def _positions(self, source: str, names: list[object]) -> Array:
        """As one text, which is many times faster than a row for each."""
        query = f"SELECT coalesce(group_concat(position), '') FROM {source}"
        return np.fromstring(self._database.execute(query, names).fetchone()[0], np.int64, sep=",")

    def _index(self, source: str, *names: object) -> Index:
        rows = self._database.execute(
            "SELECT label, position, site, samples.id, coalesce(audit_level, 0), fidelity = ?, "
            "release, centre_serial IS NOT NULL, "
            f"audit_level IS NOT NULL AND position >= {_FIRST_MEASURING} "
            f"FROM {source}",
            [LOSSLESS, *names],
        ).fetchall()
        columns = np.array(rows, object).reshape(-1, 9).T
        positions, sites, ids, levels, exact, releases, *flags = columns[1:].astype(np.int64)
        here, held = np.array(flags) > 0
        return Index(positions, sites, ids, columns[0], levels, exact > 0, releases, here, held)

    def last_position(self) -> int:
        return int(self._database.execute("SELECT max(position) FROM samples").fetchone()[0] or 0)

    def count_labels(self, count: int) -> None:
        self._database.execute("UPDATE project SET labels_taken = labels_taken + ?", [count])
