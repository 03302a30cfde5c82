"""The models that a site keeps on disk: the last two that served, and those it is told to hold.

A tensor that several of them share, as in a frozen backbone, is stored once.
"""

import sqlite3
from collections.abc import Collection

import msgspec

from siftline_common import blocks
from siftline_common.blocks import Blocks, File, cut
from siftline_common.protocol.messages import tag_of
from siftline_common.release.manifest import digest_of
from siftline_common.release.patch import apply_patch, patches_in
from siftline_common.release.tensors import tensors_in

TABLES = f"""
CREATE TABLE models (
    position INTEGER PRIMARY KEY, digest BLOB NOT NULL UNIQUE, served INTEGER NOT NULL,
    file BLOB NOT NULL);
{blocks.TABLE}
"""
_KEPT_SERVED = 2


class Shelf:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._blocks = Blocks(database)

    def served(self) -> list[bytes]:
        """Digests, the latest first. A candidate is not among them: it must never answer."""
        query = "SELECT digest FROM models WHERE served ORDER BY position DESC"
        return [digest for (digest,) in self._database.execute(query)]

    def by_tag(self) -> dict[bytes, bytes]:
        return {tag_of(d): d for (d,) in self._database.execute("SELECT digest FROM models")}

    def get(self, digest: bytes) -> bytes | None:
        query = "SELECT file FROM models WHERE digest = ?"
        row = self._database.execute(query, [digest]).fetchone()
        return self._blocks.read(_file(row[0])) if row else None

    def unpack(self, base_tag: bytes, package: bytes) -> bytes:
        """The file that `package` gives. A root that it holds is kept, as a base for later ones."""
        onnx = self.get(self.by_tag().get(base_tag, b"")) or b""
        for index, patch in enumerate(patches_in(package)):
            if index == 1 and not base_tag:
                self.put(digest_of(onnx), onnx)
            onnx = apply_patch(onnx, patch)
        return onnx

    def put(self, digest: bytes, onnx: bytes) -> None:
        pieces = list(cut(onnx, [(t.offset, t.size_bytes) for t in tensors_in(onnx)]))
        self._blocks.put({block.key: piece for block, piece in pieces})
        self._database.execute(
            "INSERT INTO models VALUES (NULL, ?, 0, ?) "
            "ON CONFLICT (digest) DO UPDATE SET file = excluded.file",
            [digest, msgspec.msgpack.encode([block for block, _ in pieces])],
        )

    def note_serving(self, digest: bytes) -> None:
        if self.served()[:1] != [digest]:
            self._database.execute(
                "UPDATE models SET served = 1, position = (SELECT max(position) + 1 FROM models) "
                "WHERE digest = ?",
                [digest],
            )

    def drop(self, digest: bytes) -> None:
        self._database.execute("DELETE FROM models WHERE digest = ?", [digest])
        rows = self._database.execute("SELECT file FROM models")
        self._blocks.keep_only([block for (file,) in rows for block in _file(file)])

    def tidy(self, wanted_tags: Collection[bytes]) -> None:
        latest = self.served()[:_KEPT_SERVED]
        for tag, digest in self.by_tag().items():
            if tag not in wanted_tags and digest not in latest:
                self.drop(digest)


def _file(content: bytes) -> File:
    try:
        return msgspec.msgpack.decode(content, type=File)
    except msgspec.DecodeError:
        return []  # a model that is damaged fails its hash
