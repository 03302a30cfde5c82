"""Releases, and the training jobs that made them or failed to."""

import sqlite3

import msgspec

from siftline_common.compression import decompress
from siftline_common.errors import InputError
from siftline_common.protocol.messages import CHUNK_BYTES, Offer
from siftline_common.release.manifest import MAX_MODEL_BYTES

KEPT_RELEASES = 50
KEPT_JOBS = 1000


class Issue(msgspec.Struct, frozen=True):
    """When a release went out, and how many samples the fleet had seen by then."""

    at: float
    seen: int


class Flips(msgspec.Struct, frozen=True):
    """Whether training mirrored images, and on how many samples that was judged."""

    used: bool
    judged_on: int = 0


class Release(msgspec.Struct, frozen=True):
    """`audit_accuracy` is weighted by each audit sample's chance of being drawn."""

    offer: Offer
    classes: tuple[str, ...]
    fidelity: str
    flips: Flips
    training_samples: int
    train_seconds: float
    audit_samples: int
    audit_accuracy: float | None
    hoped_gain: float
    issue: Issue | None = None

    @property
    def number(self) -> int:
        return self.offer.number

    @property
    def size_bytes(self) -> int:
        """Its smallest package: usually the patch from the release before."""
        return min(package.size_bytes for package in self.offer.packages)


class Trained(msgspec.Struct, frozen=True, tag=True):
    """A release, its compressed ONNX file, its master weights, and each package's bytes."""

    release: Release
    packed: bytes
    weights: bytes
    packages: list[bytes]


class JobRecord(msgspec.Struct, frozen=True):
    """`labels_taken` is the store's count when the job began."""

    began_at: float
    labels_taken: int
    release: int | None = None
    failure: str = ""
    waits: str = ""  # why its release was not issued


class History:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def add_release(self, trained: Trained, issue: Issue) -> Release:
        release = msgspec.structs.replace(trained.release, issue=issue)
        self._database.execute(
            "INSERT INTO releases VALUES (?, ?, ?, ?)",
            [release.number, msgspec.msgpack.encode(release), trained.packed, trained.weights],
        )
        self._database.executemany(
            "INSERT INTO packages VALUES (NULL, ?, ?, ?)",
            (
                (release.number, package.tag, content)
                for package, content in zip(release.offer.packages, trained.packages, strict=True)
            ),
        )
        oldest = self.numbers()[:KEPT_RELEASES][-1]
        self._database.execute("DELETE FROM releases WHERE number < ?", [oldest])
        self._database.execute("DELETE FROM packages WHERE release < ?", [oldest])
        return release

    def numbers(self) -> list[int]:
        """Those of the releases that are kept, the latest first."""
        rows = self._database.execute("SELECT number FROM releases ORDER BY number DESC")
        return [number for (number,) in rows]

    def latest(self) -> Release:
        query = "SELECT record FROM releases ORDER BY number DESC LIMIT 1"
        return msgspec.msgpack.decode(self._database.execute(query).fetchone()[0], type=Release)

    def release(self, number: int) -> Release:
        return msgspec.msgpack.decode(self._column("record", number), type=Release)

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
        if row := self._database.execute(query, [number]).fetchone():
            return bytes(row[0])
        raise InputError(f"there is no release {number}; the latest {KEPT_RELEASES} are kept")
