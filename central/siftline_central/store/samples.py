"""Stored samples. A site's number and its id for a sample make a repeat harmless."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from siftline_common.protocol.parcels import LateLabel, Sample
from siftline_common.schema import Array, Layout
from siftline_common.site_settings import LOSSLESS

# Stands in for the site of the samples that `init` was given. Those held out are its audit samples.
INITIAL = 0
MEASURING_AUDITS = 2000  # the latest audit samples measure; older ones go on to teach
_OPERATOR_REVISION = 2**63 - 1  # a label given at the centre outranks any from a site
_FIRST_MEASURING = f"""(
    SELECT coalesce(min(position), 0) FROM (SELECT position FROM samples INDEXED BY samples_audit
    WHERE audit_level IS NOT NULL ORDER BY position DESC LIMIT {MEASURING_AUDITS}))"""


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
        self._count_labels(self._database.execute(query, [last]).fetchone()[0])
        return added

    def take_late_labels(self, site: int, labels: Iterable[LateLabel]) -> None:
        changed = self._database.executemany(
            "UPDATE samples SET label = ?, label_revision = ? "
            "WHERE site = ? AND id = ? AND label_revision < ?",
            ((late.label, late.revision, site, late.id, late.revision) for late in labels),
        )
        self._count_labels(changed.rowcount)

    def label(self, labels: Iterable[tuple[int, str]]) -> int:
        """Take (position, label) pairs from the operator, and return how many were found."""
        serial = self.labels_taken() + 1
        changed = self._database.executemany(
            "UPDATE samples SET centre_serial = iif(label IS NULL AND audit_level IS NOT NULL, ?, "
            "centre_serial), label = ?, label_revision = ? WHERE position = ?",
            ((serial, label, _OPERATOR_REVISION, position) for position, label in labels),
        ).rowcount
        self._count_labels(changed)
        return changed

    def labels_taken(self) -> int:
        """Every label so far, with a sample or after it. Its growth is what is new to learn."""
        return int(self._database.execute("SELECT labels_taken FROM project").fetchone()[0])

    def counts(self) -> tuple[int, int, int]:
        """All samples, labelled ones, and audit samples from sites."""
        query = (
            "SELECT count(*), count(label), count(audit_level) - (SELECT count(*) FROM samples "
            "WHERE site = ? AND audit_level IS NOT NULL) FROM samples"
        )
        total, labelled, audits = self._database.execute(query, [INITIAL]).fetchone()
        return total, labelled, audits

    def labelled(self) -> Index:
        return self._index("ORDER BY position")

    def audits_labelled_here(self, labels_taken: int) -> Index:
        """Audit samples that got their first label at the centre, since the count was this."""
        return self._index(f"AND centre_serial > {labels_taken:d} ORDER BY centre_serial")

    def inputs(self, positions: Sequence[int] | Array) -> Array:
        inputs = np.empty((len(positions), *self._layout.shape), self._layout.dtype)
        rows = inputs.reshape(len(inputs), int(np.prod(self._layout.shape)))
        for row, position in zip(rows, map(int, positions), strict=True):
            query = "SELECT raw FROM samples WHERE position = ?"
            row[:] = np.frombuffer(
                self._database.execute(query, [position]).fetchone()[0], row.dtype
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

    def _index(self, ending: str) -> Index:
        rows = self._database.execute(
            "SELECT label, position, site, id, coalesce(audit_level, 0), fidelity = ?, release, "
            "centre_serial IS NOT NULL, "
            f"audit_level IS NOT NULL AND position >= {_FIRST_MEASURING} "
            f"FROM samples WHERE label IS NOT NULL {ending}",
            [LOSSLESS],
        ).fetchall()
        columns = np.array(rows, object).reshape(-1, 9).T
        positions, sites, ids, levels, exact, releases, *flags = columns[1:].astype(np.int64)
        here, held = np.array(flags) > 0
        return Index(positions, sites, ids, columns[0], levels, exact > 0, releases, here, held)

    def last_position(self) -> int:
        return int(self._database.execute("SELECT max(position) FROM samples").fetchone()[0] or 0)

    def _count_labels(self, count: int) -> None:
        self._database.execute("UPDATE project SET labels_taken = labels_taken + ?", [count])
