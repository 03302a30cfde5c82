"""The label window: the most recent samples that may yet get a label, whatever their score.

Samples are stored in blocks, because a row for each would cost more than predicting it. A mark
records the few things that belong to one sample: its caller's id, and that it has been labelled.
"""

import sqlite3
from dataclasses import dataclass

import numpy as np

from siftline_common.schema import Array, batch_bytes, to_bytes
from siftline_edge.predictor import Observed
from siftline_edge.state import Counters

_BLOCK_BYTES = 256_000
_ROW_BYTES = 80  # about what SQLite spends on a row and its indexes


@dataclass(frozen=True)
class Waiting:
    """A sample in the window, with the answer that it got."""

    raw: bytes
    release: int
    predicted: int
    first_label: bool
    opinion: int  # the local head's answer, or −1


class LabelWindow:
    def __init__(self, database: sqlite3.Connection, counters: Counters, limit_bytes: int) -> None:
        self._database = database
        self._counters = counters
        self._limit_bytes = limit_bytes
        self._size_bytes = database.execute("SELECT total(size_bytes) FROM blocks").fetchone()[0]

    def add(self, batch: Observed, opinions: Array | None) -> None:
        """Keep what has no label, and what has a caller's id by which its label may be mended."""
        rows = [i for i, label in enumerate(batch.labels) if label is None or batch.names[i]]
        if rows and self._limit_bytes:
            block_bytes = min(_BLOCK_BYTES, self._limit_bytes // 16)
            each_bytes = batch_bytes(batch.inputs) // len(batch.inputs)
            count = max(1, block_bytes // (each_bytes + _ROW_BYTES))
            for start in range(0, len(rows), count):
                self._add_block(batch, rows[start : start + count], opinions)
        while self._size_bytes > self._limit_bytes:
            self._drop_oldest()

    def note_label(self, id_: int) -> Waiting | None:
        """Record that a sample has a label now, and return it. None if it is not here."""
        row = self._database.execute(
            "SELECT block, release, ids, predicted, opinions, starts FROM blocks "
            "WHERE first_id <= ? ORDER BY first_id DESC LIMIT 1",
            [id_],
        ).fetchone()
        if row is None:
            return None
        block, release, ids, predicted, opinions, starts = row
        found = np.flatnonzero(np.frombuffer(ids, "<i8") == id_)
        if not len(found):
            return None
        position = int(found[0])
        with self._database.blobopen("block_inputs", "raw", block, readonly=True) as inputs:
            size = len(inputs) // (len(ids) // 8)
            start, end = position * size, (position + 1) * size
            if starts:
                start, end = np.frombuffer(starts, "<i8", 2, 8 * position).tolist()
            inputs.seek(start)
            raw = inputs.read(end - start)
        first_label = self._database.execute(
            "INSERT INTO marks VALUES (?, ?, NULL, 1) "
            "ON CONFLICT DO UPDATE SET labelled = 1 WHERE NOT labelled",
            [id_, block],
        ).rowcount
        if first_label:
            self._database.execute(
                "UPDATE blocks SET unlabelled = unlabelled - 1 WHERE block = ?", [block]
            )
        answer = int(np.frombuffer(predicted, "<u2")[position])
        opinion = int(np.frombuffer(opinions, "<u2")[position]) if opinions else -1
        return Waiting(raw, release, answer, bool(first_label), opinion)

    def _add_block(self, batch: Observed, rows: list[int], opinions: Array | None) -> None:
        raw, starts = to_bytes(inputs := batch.inputs[rows]), b""
        if inputs.dtype == object:  # sparse rows differ in length
            starts = np.cumsum([0, *(row.nbytes for row in inputs)], dtype="<i8").tobytes()
        named = [(i, name) for i in rows if (name := batch.names[i])]
        size = len(raw) + 12 * len(rows) + _ROW_BYTES + sum(_ROW_BYTES + len(n) for _, n in named)
        size += len(starts)
        block = self._database.execute(
            "INSERT INTO blocks VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            [
                batch.first_id + rows[0],
                batch.first_id + rows[-1],
                batch.model.number,
                size,
                sum(batch.labels[i] is None for i in rows),
                (batch.first_id + np.array(rows, "<i8")).tobytes(),
                batch.probabilities[rows].argmax(axis=1).astype("<u2").tobytes(),
                None if opinions is None else opinions[rows].astype("<u2").tobytes(),
                starts,
            ],
        ).lastrowid
        self._database.execute("INSERT INTO block_inputs VALUES (?, ?)", [block, raw])
        self._database.executemany(
            "INSERT INTO marks VALUES (?, ?, ?, ?)",
            ((batch.first_id + i, block, name, batch.labels[i] is not None) for i, name in named),
        )
        self._size_bytes += size

    def _drop_oldest(self) -> None:
        block, size, unlabelled = self._database.execute(
            "SELECT block, size_bytes, unlabelled FROM blocks ORDER BY block LIMIT 1"
        ).fetchone()
        for table in ("blocks", "block_inputs", "marks"):
            self._database.execute(f"DELETE FROM {table} WHERE block = ?", [block])
        self._database.execute("UPDATE sent SET block = NULL WHERE block = ?", [block])
        self._size_bytes -= size
        self._counters.never_labelled += unlabelled
