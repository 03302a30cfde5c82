"""Releases, which of them serves, and the training jobs that made them or failed to."""

import sqlite3

import msgspec

from siftline_central.store.records import JobRecord, Release, Rollout, Trained
from siftline_common.compression import decompress
from siftline_common.errors import InputError
from siftline_common.protocol.messages import CHUNK_BYTES
from siftline_common.release.manifest import MAX_MODEL_BYTES

KEPT_RELEASES = 50
KEPT_JOBS = 1000
TABLES = """
CREATE TABLE releases (
    number INTEGER PRIMARY KEY, record BLOB NOT NULL, packed BLOB NOT NULL, weights BLOB NOT NULL);
CREATE TABLE packages (
    position INTEGER PRIMARY KEY, release INTEGER NOT NULL, tag BLOB NOT NULL,
    content BLOB NOT NULL);
"""


class History:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def add_release(self, trained: Trained) -> None:
        release = trained.release
        self._database.execute(
            "INSERT INTO releases VALUES (?, ?, ?, ?)",
            [
                release.number,
                msgspec.msgpack.encode(release),
                trained.files.packed,
                trained.weights,
            ],
        )
        self._database.executemany(
            "INSERT INTO packages VALUES (NULL, ?, ?, ?)",
            (
                (release.number, package.tag, content)
                for package, content in zip(
                    release.offer.packages, trained.files.packages, strict=True
                )
            ),
        )
        for number in set(self.numbers()[KEPT_RELEASES:]) - self.rollout().needed:
            self._database.execute("DELETE FROM releases WHERE number = ?", [number])
            self._database.execute("DELETE FROM packages WHERE release = ?", [number])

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
        return decompress(self._column("packed", number), MAX_MODEL_BYTES)

    def weights(self, number: int) -> bytes:
        return self._column("weights", number)

    def package(self, tag: bytes) -> bytes:
        query = "SELECT content FROM packages WHERE tag = ?"
        return bytes(self._database.execute(query, [tag]).fetchone()[0])

    def chunks(self, tag: bytes, indexes: list[int]) -> dict[int, bytes]:
        """Those of the chunks asked for that exist, or one empty chunk if the package is gone."""
        row = self._database.execute(
            "SELECT position FROM packages WHERE tag = ?", [tag]
        ).fetchone()
        if row is None:
            return {0: b""}
        with self._database.blobopen("packages", "content", row[0], readonly=True) as packed:
            chunks = {}
            for index in indexes:
                if index * CHUNK_BYTES < len(packed):
                    packed.seek(index * CHUNK_BYTES)
                    chunks[index] = packed.read(CHUNK_BYTES)
            return chunks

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

    def _column(self, column: str, number: int) -> bytes:
        query = f"SELECT {column} FROM releases WHERE number = ?"
        if number < 2**63 and (row := self._database.execute(query, [number]).fetchone()):
            return bytes(row[0])
        raise InputError(f"there is no release {number}; the latest {KEPT_RELEASES} are kept")
