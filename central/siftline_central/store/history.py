"""Releases, which of them serves, and the training jobs that made them or failed to.

A release is stored as the patches of its packages, and its ONNX file is rebuilt from those. Patches
and master weights lie in blocks, so what several releases share is stored once.
"""

import sqlite3

import msgspec

from siftline_central.store.files import Chain, blocks_of
from siftline_central.store.records import JobRecord, Release, Rollout, Trained
from siftline_common import blocks
from siftline_common.blocks import Block, Blocks, File, size_of
from siftline_common.errors import InputError
from siftline_common.protocol.messages import CHUNK_BYTES
from siftline_common.release.patch import apply_package

KEPT_RELEASES = 50
KEPT_BYTES = 1_000_000_000  # but a release that a rollback or recall may need is always kept
KEPT_JOBS = 1000
# `asked` is the newest release when a site last asked for the package and had not come to its end.
TABLES = f"""
CREATE TABLE releases (number INTEGER PRIMARY KEY, record BLOB NOT NULL, weights BLOB NOT NULL);
CREATE TABLE packages (
    release INTEGER NOT NULL, tag BLOB NOT NULL, asked INTEGER, chain BLOB NOT NULL);
CREATE INDEX packages_tag ON packages (tag);
{blocks.TABLE}
"""


class History:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self.blocks = Blocks(database)

    def lightened(self, trained: Trained) -> Trained:
        """The same release, without those bytes of its weights that its base has stored."""
        if not trained.weights:
            return trained
        base = trained.release.base
        known = set(self._weights(base)) if base in self.numbers() and base else set()
        files = trained.files.with_weights(trained.weights, known)
        return msgspec.structs.replace(trained, weights=b"", files=files)

    def add_release(self, trained: Trained) -> None:
        release, files = trained.release, self.lightened(trained).files
        assert release.base in (None, *self.numbers()), "it builds on the blocks of its base"
        encode = msgspec.msgpack.encode
        self.blocks.put(files.contents)
        self._database.execute(
            "INSERT INTO releases VALUES (?, ?, ?)",
            [release.number, encode(release), encode(files.weights)],
        )
        self._database.executemany(
            "INSERT INTO packages VALUES (?, ?, NULL, ?)",
            (
                (release.number, package.tag, encode(chain))
                for package, chain in zip(release.offer.packages, files.chains, strict=True)
            ),
        )
        self._prune()

    def _prune(self) -> None:
        numbers = self.numbers()
        held = {number: set(self._weights(number)) for number in numbers}
        for number, chain in self._database.execute("SELECT release, chain FROM packages"):
            held.get(number, set()).update(_blocks_in(chain))
        needed = {numbers[0], *self.rollout().needed}
        kept = set[Block]().union(*(held.get(number, ()) for number in needed))
        room = KEPT_BYTES - size_of(kept)
        for age, number in enumerate(numbers):
            room -= size_of(held[number] - kept)
            if number in needed or (age < KEPT_RELEASES and room >= 0):
                kept |= held[number]
            else:
                self._database.execute("DELETE FROM releases WHERE number = ?", [number])
        # A slow site may take longer over a large package than its release is kept.
        gone = "FROM packages WHERE release NOT IN (SELECT number FROM releases)"
        self._database.execute(
            f"DELETE {gone} AND (asked IS NULL OR asked < ?)", [numbers[0] - KEPT_RELEASES]
        )
        for (chain,) in self._database.execute(f"SELECT chain {gone}"):
            kept.update(_blocks_in(chain))
        self.blocks.keep_only(kept)

    def save_release(self, release: Release) -> None:
        query = "UPDATE releases SET record = ? WHERE number = ?"
        self._database.execute(query, [msgspec.msgpack.encode(release), release.number])

    def rollout(self) -> Rollout:
        (content,) = self._database.execute("SELECT rollout FROM project").fetchone()
        return msgspec.msgpack.decode(content, type=Rollout) if content else Rollout()

    def save_rollout(self, rollout: Rollout) -> None:
        self._database.execute("UPDATE project SET rollout = ?", [msgspec.msgpack.encode(rollout)])

    def current(self) -> Release:
        """The one that sites should serve."""
        return self.release(self.rollout().current)

    def numbers(self) -> list[int]:
        """Those of the releases that are kept, the latest first."""
        rows = self._database.execute("SELECT number FROM releases ORDER BY number DESC")
        return [number for (number,) in rows]

    def newest(self) -> Release:
        """The last to be trained, whatever became of it."""
        return self.release(self.numbers()[0])

    def release(self, number: int) -> Release:
        return msgspec.msgpack.decode(self._column("record", number), type=Release)

    def trained_after(self) -> dict[int, int]:
        """By release, the last period that had ended when its training began."""
        return {number: self.release(number).period for number in self.numbers()}

    def model(self, number: int) -> bytes:
        return apply_package(b"", self.package(self.release(number).offer.packages[0].tag))

    def weights(self, number: int) -> bytes:
        return self.blocks.read(self._weights(number))

    def chain(self, tag: bytes) -> Chain:
        """Empty if the package is gone."""
        row = self._database.execute("SELECT chain FROM packages WHERE tag = ?", [tag]).fetchone()
        return msgspec.msgpack.decode(row[0], type=Chain) if row else []

    def package(self, tag: bytes) -> bytes:
        return self.blocks.read(blocks_of(self.chain(tag)))

    def chunks(self, tag: bytes, indexes: list[int]) -> dict[int, bytes]:
        """Those of the chunks asked for that exist, or one empty chunk if the package is gone."""
        if not (file := blocks_of(self.chain(tag))):
            return {0: b""}
        size_bytes = size_of(file)
        unfinished = (max(indexes, default=0) + 1) * CHUNK_BYTES < size_bytes
        self._database.execute(
            "UPDATE packages SET asked = ? WHERE tag = ?",
            [self.numbers()[0] if unfinished else None, tag],
        )
        return {
            index: self.blocks.read(file, index * CHUNK_BYTES, (index + 1) * CHUNK_BYTES)
            for index in indexes
            if index * CHUNK_BYTES < size_bytes
        }

    def set_training(self, number: int | None) -> None:
        self._database.execute("UPDATE project SET training = ?", [number])

    def training(self) -> int | None:
        """The release that the folder's owner is training, or was when it ended."""
        number: int | None = self._database.execute("SELECT training FROM project").fetchone()[0]
        return number

    def add_job(self, job: JobRecord) -> None:
        record = msgspec.msgpack.encode(job)
        number = self._database.execute("INSERT INTO jobs VALUES (NULL, ?)", [record]).lastrowid
        self._database.execute("DELETE FROM jobs WHERE number <= ? - ?", [number, KEPT_JOBS])

    def last_job(self) -> JobRecord:
        row = self._database.execute("SELECT record FROM jobs ORDER BY number DESC").fetchone()
        return msgspec.msgpack.decode(row[0], type=JobRecord)

    def _weights(self, number: int) -> File:
        return msgspec.msgpack.decode(self._column("weights", number), type=File)

    def _column(self, column: str, number: int) -> bytes:
        query = f"SELECT {column} FROM releases WHERE number = ?"
        if number < 2**63 and (row := self._database.execute(query, [number]).fetchone()):
            return bytes(row[0])
        raise InputError(
            f"there is no release {number}; at most the latest {KEPT_RELEASES} are kept"
        )


def _blocks_in(chain: bytes) -> File:
    return blocks_of(msgspec.msgpack.decode(chain, type=Chain))
