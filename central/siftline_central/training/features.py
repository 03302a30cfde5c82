"""A backbone's features of each sample, computed once.

The cache only saves time. Any process may use it at any time, and when it is damaged, locked,
read-only or deleted, features are computed again. This module does not import torch.
"""

import hashlib
import sqlite3
import threading
from collections.abc import Callable
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import TypeVar

import numpy as np

from siftline_central.store.caches import FILE, discard_features
from siftline_common.schema import Array

MOST_BYTES = 500_000_000
_PAGE = 256  # samples; a job that is killed loses no more work than this
_ROW_BYTES = 100  # besides the features: the key, twice, and SQLite's own
_WAIT_S = 5
_TABLE = "CREATE TABLE IF NOT EXISTS features (key BLOB NOT NULL UNIQUE, content BLOB NOT NULL)"

Result = TypeVar("Result")


class FeatureCache:
    """By the backbone's digest and the sample's bytes. When it is full, the oldest make room."""

    def __init__(self, folder: Path | None, most_bytes: int = MOST_BYTES) -> None:
        self._folder = folder
        self._most_bytes = most_bytes
        self._memory: dict[bytes, bytes] = {}  # in place of the file, if there is no folder
        self._lock = threading.Lock()

    def features(self, digest: bytes, inputs: Array, compute: Callable[[Array], Array]) -> Array:
        """N×features, with `compute` called only on samples that are new."""
        if len(inputs) == 0:
            return compute(np.zeros((1, *inputs.shape[1:]), inputs.dtype))[:0]  # for the width
        rows: list[bytes] = []
        for start in range(0, len(inputs), _PAGE):
            page = np.ascontiguousarray(inputs[start : start + _PAGE])
            keys = [hashlib.sha256(digest + sample.tobytes()).digest()[:16] for sample in page]
            found = self._read(keys)
            if new := {key: place for place, key in enumerate(keys) if key not in found}:
                computed = np.asarray(compute(page[list(new.values())]), "<f4")
                fresh = {key: row.tobytes() for key, row in zip(new, computed, strict=True)}
                self._write(fresh)
                found |= fresh
            rows += (found[key] for key in keys)
        return np.frombuffer(bytearray().join(rows), "<f4").reshape(len(inputs), -1)

    def _read(self, keys: list[bytes]) -> dict[bytes, bytes]:
        if self._folder is None:
            with self._lock:
                return {key: self._memory[key] for key in keys if key in self._memory}
        query = f"SELECT key, content FROM features WHERE key IN ({','.join('?' * len(keys))})"
        return self._use(self._folder, lambda database: dict(database.execute(query, keys))) or {}

    def _write(self, rows: dict[bytes, bytes]) -> None:
        most = self._most_bytes // (len(next(iter(rows.values()))) + _ROW_BYTES)

        def write(database: sqlite3.Connection) -> None:
            database.executemany("INSERT OR IGNORE INTO features VALUES (?, ?)", rows.items())
            oldest = "(SELECT max(rowid) FROM features) - ?"
            database.execute(f"DELETE FROM features WHERE rowid <= {oldest}", [most])

        if self._folder is not None:
            self._use(self._folder, write)
            return
        with self._lock:
            self._memory |= rows
            for key in list(islice(self._memory, max(0, len(self._memory) - most))):
                del self._memory[key]

    @staticmethod
    def _use(folder: Path, action: Callable[[sqlite3.Connection], Result]) -> Result | None:
        try:
            with closing(sqlite3.connect(folder / FILE, timeout=_WAIT_S)) as database, database:
                database.execute(_TABLE)
                return action(database)
        except sqlite3.OperationalError:
            return None
        except sqlite3.DatabaseError:
            discard_features(folder)
            return None
