"""Large files in SQLite, as blocks named by their hashes, so that what files share is kept once."""

import hashlib
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import pairwise

import msgspec

TABLE = "CREATE TABLE file_blocks (key BLOB NOT NULL UNIQUE, content BLOB NOT NULL);"
_LONGEST = 2**20  # SQLite reaches a place in a blob by reading all that comes before it
_WORTH_SHARING = 2**14


class Block(msgspec.Struct, frozen=True, array_like=True):
    key: bytes
    size_bytes: int


File = list[Block]
Span = tuple[int, int]  # an offset and a size


def size_of(blocks: Iterable[Block]) -> int:
    return sum(block.size_bytes for block in blocks)


def cut(content: bytes, spans: Iterable[Span] = ()) -> Iterator[tuple[Block, memoryview]]:
    """`spans` are what other files may hold too, at any offset."""
    edges = {0, len(content)}
    for offset, size in spans:
        if size >= _WORTH_SHARING:
            edges |= {offset, offset + size}
    for begin, end in pairwise(sorted(edges)):
        for offset in range(begin, end, _LONGEST):
            piece = memoryview(content)[offset : min(offset + _LONGEST, end)]
            yield Block(hashlib.sha256(piece).digest()[:16], len(piece)), piece


class Blocks:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def put(self, contents: Mapping[bytes, bytes | memoryview]) -> None:
        """By key. A block that is there already is written only if it has been damaged."""
        self._database.executemany(
            "INSERT INTO file_blocks VALUES (?, ?) ON CONFLICT (key) "
            "DO UPDATE SET content = excluded.content WHERE content != excluded.content",
            contents.items(),
        )

    def read(self, file: Iterable[Block], begin: int = 0, end: int = 2**63) -> bytes:
        """A block that is missing is left out, which the reader's own checks will show."""
        parts, offset = [], 0
        for block in file:
            if begin < offset + block.size_bytes and offset < end:
                query = "SELECT content FROM file_blocks WHERE key = ?"
                for (content,) in self._database.execute(query, [block.key]):
                    parts.append(content[max(0, begin - offset) : end - offset])
            offset += block.size_bytes
        return b"".join(parts)

    def keep_only(self, blocks: Collection[Block]) -> None:
        held = {key for (key,) in self._database.execute("SELECT key FROM file_blocks")}
        unused = sorted(held - {block.key for block in blocks})
        self._database.executemany("DELETE FROM file_blocks WHERE key = ?", zip(unused))
