"""A private site's labelled samples. Nothing that builds a parcel of samples reads this table."""

import sqlite3
from collections import Counter
from collections.abc import Sequence

from siftline_common.protocol.parcels import Sample
from siftline_common.schema import Array, Layout, from_bytes
from siftline_edge.settings import AgentSettings
from siftline_edge.state import SiteState

_SLACK = 50  # a full store drops one sample in so many at once
_SHELTERED = 4  # a class keeps one part in so many of an even share, however old


class PrivateStore:
    """The latest samples, and some of every class."""

    def __init__(
        self, database: sqlite3.Connection, state: SiteState, settings: AgentSettings
    ) -> None:
        self._database = database
        self._state = state
        self._most_samples = settings.private_samples
        self._most_bytes = settings.private_store_bytes
        self._measure()
        self._bound()

    def add(self, samples: Sequence[Sample]) -> None:
        """Labelled ones that are not here yet."""
        self._database.executemany(
            "INSERT INTO private_samples VALUES (NULL, ?, ?, ?)",
            ((sample.id, sample.label, sample.raw) for sample in samples),
        )
        self._state.private_samples += len(samples)
        self._size_bytes += sum(len(sample.raw) for sample in samples)
        self._bound()

    def relabel(self, id_: int, label: str) -> bool:
        query = "UPDATE private_samples SET label = ? WHERE id = ?"
        return bool(self._database.execute(query, [label, id_]).rowcount)

    def _measure(self) -> None:
        query = "SELECT count(*), total(length(raw)) FROM private_samples"
        self._state.private_samples, self._size_bytes = self._database.execute(query).fetchone()

    def _bound(self) -> None:
        while count := self._state.private_samples:
            capacity = min(self._most_samples, int(count * self._most_bytes / self._size_bytes))
            if count <= capacity:
                return
            self._shrink(capacity - capacity // _SLACK)

    def _shrink(self, size: int) -> None:
        rows = self._database.execute(
            "SELECT position, label FROM private_samples ORDER BY position"
        ).fetchall()
        counts = Counter(label for _, label in rows)
        sheltered, gone = size // (_SHELTERED * len(counts)), list[tuple[int]]()
        for position, label in rows:
            if len(rows) - len(gone) > size and counts[label] > sheltered:
                counts[label] -= 1
                gone.append((position,))
        self._database.executemany("DELETE FROM private_samples WHERE position = ?", gone)
        self._measure()


def read_samples(database: sqlite3.Connection, layout: Layout) -> tuple[Array, list[str]]:
    """Inputs and labels, the oldest first."""
    raw, labels = bytearray(), []
    for label, content in database.execute(
        "SELECT label, raw FROM private_samples ORDER BY position"
    ):
        labels.append(label)
        raw += content
    return from_bytes(layout, bytes(raw)), labels
