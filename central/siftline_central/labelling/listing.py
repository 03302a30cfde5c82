"""Looking up samples to show. Nothing here runs a model, or reads more as the store grows."""

import heapq
import json
import threading
from collections.abc import Sequence
from typing import NamedTuple

from siftline_central.labelling import audit
from siftline_central.store.database import Store
from siftline_central.store.edits import Mark
from siftline_central.store.samples import LabelledBy
from siftline_common.samples.labels import fold

_HELD_S = 300.0
_LABELLERS = 50
_QUEUE_DEPTH = 1000


class Shown(NamedTuple):
    position: int
    site: int
    id: int
    received_at: float
    fidelity: str
    audit_level: int | None
    label: str | None
    labelled_by: LabelledBy | None
    mark: Mark | None
    guess: str | None
    confidence: float | None


def shown(store: Store, positions: Sequence[int]) -> list[Shown]:
    """Those that exist, in the order given."""
    rows = store.transaction.execute(
        "SELECT position, site, samples.id, received_at, fidelity, audit_level, label, "
        "labelled_by, mark, guess, confidence FROM json_each(?) AS wanted CROSS JOIN samples "
        "ON samples.position = wanted.value LEFT JOIN marks USING (position) "
        "LEFT JOIN guesses USING (position)",
        [json.dumps(list(positions))],
    )
    return [Shown(*row) for row in rows]


class Desks:
    """Who has which samples in view, so that two people do not label the same ones.

    That only changes the order. When nothing else is left, a sample goes to both.
    """

    def __init__(self) -> None:
        self._held: dict[str, tuple[float, list[int]]] = {}
        self._lock = threading.Lock()

    def deal(self, store: Store, labeller: str, count: int, now: float) -> list[int]:
        """A page of the queue: audit samples, and then the most valuable others."""
        audits, others = (
            store.edits.marked(Mark.DRAWN, audit.DRAWN),
            store.guesses.queue(_QUEUE_DEPTH),
        )
        with self._lock:
            self._held.pop(labeller, None)
            recent = [item for item in self._held.items() if now - item[1][0] < _HELD_S]
            self._held = dict(recent[-_LABELLERS:])
            held = {position for _, page in self._held.values() for position in page}
            audits, others = (sorted(each, key=held.__contains__) for each in (audits, others))
            audits = audits[: max(1, round(audit.SHARE * count), count - len(others))]
            page = audits + others[: count - len(audits)]
            if labeller:
                self._held[labeller] = now, page
        return page


def labelled(
    store: Store,
    count: int,
    before: int,
    label: str | None = None,
    site: int | None = None,
    by: LabelledBy | None = None,
) -> list[int]:
    """The latest that match, of those below the position `before`.

    Each pair of a label and its source is a run in an index, so any filter costs a few look-ups.
    """
    database = store.transaction
    index = "samples_source WHERE" if site is None else "samples_site WHERE site = :site AND"
    query = (
        f"SELECT position FROM samples INDEXED BY {index} label = :label AND labelled_by = :by "
        "AND position < :before ORDER BY position DESC LIMIT :count"
    )
    runs = [
        database.execute(
            query, {"site": site, "label": name, "by": source, "before": before, "count": count}
        ).fetchall()
        for name, source in database.execute(
            "SELECT DISTINCT label, labelled_by FROM sample_counts WHERE label != ''"
        ).fetchall()
        if by in (None, source) and (label is None or fold(name) == fold(label))
    ]
    return [position for (position,) in heapq.nlargest(count, (row for run in runs for row in run))]


def skipped(store: Store, count: int, before: int) -> list[int]:
    rows = store.transaction.execute(
        "SELECT position FROM marks WHERE mark = ? AND position < ? ORDER BY position DESC LIMIT ?",
        [Mark.SKIPPED, before, count],
    )
    return [position for (position,) in rows]
