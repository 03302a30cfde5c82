"""From a signed desired state to a verified model that serves."""

import logging
import sqlite3

from siftline_common.errors import ProtocolError, ReleaseError
from siftline_common.protocol.messages import (
    CHUNK_BYTES,
    CHUNKS_PER_FETCH,
    Chunk,
    Fetch,
    Offer,
    Package,
    Signed,
    tag_of,
)
from siftline_common.protocol.sealing import verify
from siftline_common.release.manifest import digest_of
from siftline_common.release.patch import apply_package
from siftline_common.release.runtime import Model, ModelLoader
from siftline_edge.state import SiteState

log = logging.getLogger(__name__)
_KEPT_MODELS = 2
_DOWNLOAD_ATTEMPTS = 2  # a release that fails twice will fail again, and each try costs bytes


class Updates:
    """`model` is always one that passed verification: at the start, the last good one."""

    def __init__(self, database: sqlite3.Connection, state: SiteState, load: ModelLoader) -> None:
        self._database = database
        self._state = state
        self._load = load
        self._failures = 0
        self._held = {row[0] for row in database.execute("SELECT position FROM chunks")}
        self.model: Model | None = None
        for (digest,) in database.execute(
            "SELECT digest FROM models ORDER BY position DESC"
        ).fetchall():
            if self.model is None:
                self._recall(digest)
        state.release = self.model.number if self.model else None

    def accept(self, signed: Signed) -> bool:
        """Take a desired state if it is ours and newer than the last. True if it was taken."""
        invite, earlier = self._state.invite, self._state.desired
        desired = verify(signed, invite.coordinator_key)
        if (desired.project, desired.address) != (invite.project, invite.address):
            raise ProtocolError("a desired state is meant for another site")
        if earlier and desired.number <= earlier.number:
            return False
        if desired.settings.share != self._state.settings.share:
            self._state.share_credit = 0  # it was earned under the old share
        # Or releases that come faster than the site can download would never reach it.
        begun = self._wanted if self._held else None
        self._state.overtaken = begun if begun and begun.number < desired.release.number else None
        self._state.desired = desired
        self._state.desired_tag = tag_of(signed.desired)
        if not earlier or earlier.release != desired.release:
            self._failures = 0
            self._state.note_problem("release", "")
            if self._wanted and not self._state.overtaken:
                self._recall(desired.release.digest)
        return True

    def fetch(self, most_chunks: int = 1) -> tuple[Fetch, int] | None:
        """A request for the next chunks that are missing, and their size."""
        package = self._package()
        if package is None:
            return None
        missing = [i for i in range(_chunk_count(package)) if i not in self._held]
        chunks = missing[: min(most_chunks, CHUNKS_PER_FETCH)]
        size_bytes = sum(min(CHUNK_BYTES, package.size_bytes - i * CHUNK_BYTES) for i in chunks)
        return Fetch(package.tag, chunks), size_bytes

    def awaits(self, fetch: Fetch) -> bool:
        package = self._package()
        return bool(package and fetch.package == package.tag and set(fetch.chunks) - self._held)

    def take(self, chunk: Chunk) -> None:
        offer, package = self._wanted, self._package()
        if (
            not (offer and package)
            or chunk.package != package.tag
            or chunk.index >= _chunk_count(package)
        ):
            return
        if not chunk.data:  # the coordinator no longer has it
            self._state.overtaken = None
            return
        self._database.execute("REPLACE INTO chunks VALUES (?, ?)", [chunk.index, chunk.data])
        self._held.add(chunk.index)
        if len(self._held) < _chunk_count(package):
            return
        rows = self._database.execute("SELECT data FROM chunks ORDER BY position")
        content = b"".join(row[0] for row in rows)
        self._discard_chunks()
        self._state.overtaken = None
        base = self._stored(self.model.digest) if package.base and self.model else None
        try:
            self._swap(apply_package(base or b"", content), offer.digest)
        except (ProtocolError, ReleaseError) as error:
            self._failures += 1
            problem = f"release {offer.number} was refused: {error}"
            log.error(problem)
            self._state.note_problem("release", problem)

    def _package(self) -> Package | None:
        """What to download: patches on the serving model, or after a failure the whole model."""
        if (offer := self._wanted) is None:
            return None
        package = offer.package_for(
            self.model.digest if self.model and not self._failures else None
        )
        if package.tag != self._state.package:
            self._state.package = package.tag
            self._discard_chunks()
        return package

    @property
    def _wanted(self) -> Offer | None:
        desired = self._state.desired
        if self._state.overtaken:
            return self._state.overtaken
        if desired is None or self._failures >= _DOWNLOAD_ATTEMPTS:
            return None
        return (
            None if self.model and self.model.digest == desired.release.digest else desired.release
        )

    def _recall(self, digest: bytes) -> None:
        """Serve a model that is kept here, if there is one with this hash and it is intact."""
        try:
            if onnx := self._stored(digest):
                self._swap(onnx, digest)
        except ReleaseError as error:
            log.error("a stored model is damaged, and is dropped: %s", error)
            self._database.execute("DELETE FROM models WHERE digest = ?", [digest])

    def _stored(self, digest: bytes) -> bytes | None:
        query = "SELECT onnx FROM models WHERE digest = ?"
        row = self._database.execute(query, [digest]).fetchone()
        return row[0] if row else None

    def _swap(self, onnx: bytes, digest: bytes) -> None:
        if digest_of(onnx) != digest:
            raise ReleaseError("its hash is not the one that was signed")
        model = self._load(onnx)
        if self.model and model.schema.layout != self.model.schema.layout:
            raise ReleaseError("it takes other inputs than the samples in the spool")
        newest = self._database.execute("SELECT digest FROM models ORDER BY position DESC LIMIT 1")
        if newest.fetchone() != (digest,):
            self._database.execute("REPLACE INTO models VALUES (NULL, ?, ?)", [digest, onnx])
            self._database.execute(
                "DELETE FROM models WHERE position NOT IN "
                "(SELECT position FROM models ORDER BY position DESC LIMIT ?)",
                [_KEPT_MODELS],
            )
        self.model, self._state.release = model, model.number
        self._state.note_problem("release", "")
        log.info("serving release %d", model.number)

    def _discard_chunks(self) -> None:
        self._database.execute("DELETE FROM chunks")
        self._held.clear()


def _chunk_count(package: Package) -> int:
    return -(-package.size_bytes // CHUNK_BYTES)
