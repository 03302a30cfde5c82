"""Knowing a sample by its bytes, for files whose samples have no ids."""

import hashlib
import json
from array import array

import numpy as np

from siftline_central.store.database import Store
from siftline_central.store.samples import LabelledBy

_BY_CONTENT = -1  # stands for the site, in tombstones whose id is a hash


class Contents:
    """The nth like sample of a file is the nth in the store.

    With `labels`, samples are alike only if their labels are. A model's label counts as none.
    """

    def __init__(self, store: Store, page: int, *, labels: bool) -> None:
        hashes, positions = array("q"), array("q", [0])
        label = f"iif(labelled_by = '{LabelledBy.TEACHER}', NULL, label)" if labels else "NULL"
        query = f"SELECT position, raw, {label} FROM samples WHERE position > ? ORDER BY 1 LIMIT ?"
        while rows := store.transaction.execute(query, [positions[-1], page]).fetchall():
            positions.extend(position for position, _, _ in rows)
            hashes.extend(_hash(raw, label) for _, raw, label in rows)
        order = np.argsort(hashes, kind="stable")
        self._hashes, self._positions = np.array(hashes)[order], np.array(positions)[1:][order]
        self._matched = np.zeros(len(order) + 1, np.int32)

    def match(self, raw: bytes, label: str | None = None) -> int | None:
        first = int(self._hashes.searchsorted(wanted := _hash(raw, label)))
        row = first + self._matched[first]
        if row >= len(self._hashes) or self._hashes[row] != wanted:
            return None
        self._matched[first] += 1
        return int(self._positions[row])


def note_deleted(store: Store, positions: list[int]) -> None:
    """Before they go. A folder that is imported again as it grows must not bring them back."""
    query = "SELECT raw FROM json_each(?) CROSS JOIN samples ON position = value"
    rows = store.transaction.execute(query, [json.dumps(positions)]).fetchall()
    store.transaction.executemany(
        f"INSERT OR IGNORE INTO deleted VALUES ({_BY_CONTENT}, ?)",
        ([_hash(raw)] for (raw,) in rows),
    )


def was_deleted(store: Store, raw: bytes) -> bool:
    query = f"SELECT 1 FROM deleted WHERE site = {_BY_CONTENT} AND id = ?"
    return bool(store.transaction.execute(query, [_hash(raw)]).fetchone())


def _hash(raw: bytes, label: str | None = None) -> int:
    content = raw + label.encode() if label else raw
    return int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)
