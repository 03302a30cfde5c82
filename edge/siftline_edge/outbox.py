"""The outbox: parcels that the coordinator has yet to acknowledge, and the ids of sent samples.

A sample moves from the spool into a parcel in one transaction. A parcel's bytes never change, so a
large one resumes where it stopped, also after a restart.
"""

import enum
import logging
import sqlite3
from collections.abc import Sequence
from dataclasses import dataclass

from siftline_common.protocol.messages import Ack, tag_of
from siftline_common.protocol.parcels import Labels, LateLabel, Sample, encode_parcel
from siftline_edge.state import SiteState

log = logging.getLogger(__name__)
REMEMBERED_SAMPLES = 100_000
_LABELS_PER_PARCEL = 1000
_LABELS_DUE = "FROM sent INDEXED BY sent_label_due WHERE label_due AND parcel IS NULL"


class Kind(enum.StrEnum):
    """In the order in which they leave."""

    REPORTS = "reports"
    LABELS = "labels"
    SAMPLES = "samples"
    UPDATES = "updates"


@dataclass
class Outgoing:
    tag: bytes
    kind: Kind
    items: int
    audit_part: float  # of its bytes
    held: int  # bytes that the coordinator has
    content: bytes


class Outbox:
    def __init__(self, database: sqlite3.Connection, state: SiteState) -> None:
        self._database = database
        self._state = state
        rows = database.execute(
            "SELECT tag, kind, items, audit_part, held, content FROM parcels ORDER BY position"
        )
        self._parcels = {tag: Outgoing(tag, Kind(kind), *rest) for tag, kind, *rest in rows}

    def parcels(self, kind: Kind) -> list[Outgoing]:
        return [parcel for parcel in self._parcels.values() if parcel.kind is kind]

    def add(self, kind: Kind, content: bytes, items: int, audit_part: float = 0) -> Outgoing:
        tag = tag_of(content)
        self._database.execute(
            "INSERT INTO parcels VALUES (NULL, ?, ?, ?, ?, 0, ?)",
            [tag, kind.value, items, audit_part, content],
        )
        self._parcels[tag] = Outgoing(tag, kind, items, audit_part, 0, content)
        return self._parcels[tag]

    def add_samples(
        self,
        content: bytes,
        samples: Sequence[Sample],
        names: Sequence[str | None],
        audit_part: float,
    ) -> Outgoing:
        parcel = self.add(Kind.SAMPLES, content, len(samples), audit_part)
        # While a sample's block is in the label window, a label may come and must find it here.
        self._database.executemany(
            "REPLACE INTO sent (id, name, label, parcel, block) VALUES (:id, :name, :label, :tag, "
            "(SELECT iif(last_id >= :id, block, NULL) FROM blocks WHERE first_id <= :id "
            "ORDER BY first_id DESC LIMIT 1))",
            (
                {"id": s.id, "name": name, "label": s.label, "tag": parcel.tag}
                for s, name in zip(samples, names, strict=True)
            ),
        )
        self._database.execute(
            "DELETE FROM sent WHERE block IS NULL AND NOT label_due "
            "AND position <= (SELECT max(position) FROM sent) - ?",
            [REMEMBERED_SAMPLES],
        )
        self._state.counters.sent += len(samples)
        return parcel

    def relabel(self, id_: int, label: str) -> bool:
        """If this sample has been sent, queue its label to travel alone."""
        row = self._database.execute("SELECT label FROM sent WHERE id = ?", [id_]).fetchone()
        if row and row[0] != label:
            self._database.execute(
                "UPDATE sent SET label = ?, revision = revision + 1, label_due = 1 WHERE id = ?",
                [label, id_],
            )
        return row is not None

    def has_labels_due(self) -> bool:
        """A label waits for its sample's acknowledgement, so that it never arrives first."""
        return self._database.execute(f"SELECT 1 {_LABELS_DUE} LIMIT 1").fetchone() is not None

    def add_labels(self) -> Outgoing:
        rows = self._database.execute(
            f"SELECT id, label, revision {_LABELS_DUE} LIMIT ?", [_LABELS_PER_PARCEL]
        ).fetchall()
        self._database.executemany(
            "UPDATE sent SET label_due = 0 WHERE id = ?", (row[:1] for row in rows)
        )
        content = encode_parcel(Labels([LateLabel(*row) for row in rows]))
        return self.add(Kind.LABELS, content, len(rows))

    def acknowledge(self, ack: Ack) -> bool:
        """False if `ack` is a repeat, which must not set off another piece."""
        parcel = self._parcels.get(ack.parcel)
        if parcel is None or (ack.held == parcel.held and not ack.refusal):
            return False
        if not ack.refusal and ack.held < len(parcel.content):
            parcel.held = ack.held
            self._database.execute(
                "UPDATE parcels SET held = ? WHERE tag = ?", [ack.held, parcel.tag]
            )
            return True
        del self._parcels[parcel.tag]
        self._database.execute("DELETE FROM parcels WHERE tag = ?", [parcel.tag])
        if ack.refusal:
            problem = f"the coordinator refused {parcel.kind}: {ack.refusal}"
            log.warning(problem)
            self._state.note_problem("refusal", problem)
            self._state.counters.refused += parcel.items
            self._database.execute("DELETE FROM sent WHERE parcel = ?", [parcel.tag])
        elif parcel.kind is Kind.SAMPLES:
            self._state.note_problem("refusal", "")
            self._state.counters.acknowledged += parcel.items
            self._database.execute("UPDATE sent SET parcel = NULL WHERE parcel = ?", [parcel.tag])
        return True
