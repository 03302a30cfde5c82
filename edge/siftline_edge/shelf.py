"""The models that a site keeps on disk: the last two that served, and those it is told to try."""

import sqlite3
from collections.abc import Collection

from siftline_common.protocol.messages import tag_of

_KEPT_SERVED = 2


class Shelf:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def served(self) -> list[bytes]:
        """Digests, the latest first. A candidate is not among them: it must never answer."""
        query = "SELECT digest FROM models WHERE served ORDER BY position DESC"
        return [digest for (digest,) in self._database.execute(query)]

    def by_tag(self) -> dict[bytes, bytes]:
        return {tag_of(d): d for (d,) in self._database.execute("SELECT digest FROM models")}

    def get(self, digest: bytes) -> bytes | None:
        query = "SELECT onnx FROM models WHERE digest = ?"
        row = self._database.execute(query, [digest]).fetchone()
        return row[0] if row else None

    def put(self, digest: bytes, onnx: bytes, *, served: bool) -> None:
        if self.served()[:1] != [digest]:
            query = "REPLACE INTO models VALUES (NULL, ?, ?, ?)"
            self._database.execute(query, [digest, served, onnx])

    def drop(self, digest: bytes) -> None:
        self._database.execute("DELETE FROM models WHERE digest = ?", [digest])

    def tidy(self, wanted_tags: Collection[bytes]) -> None:
        latest = self.served()[:_KEPT_SERVED]
        for tag, digest in self.by_tag().items():
            if tag not in wanted_tags and digest not in latest:
                self.drop(digest)
