"""From a signed desired state to a verified model that serves."""

import hashlib
import logging
import sqlite3

from siftline_common.errors import ProtocolError, ReleaseError
from siftline_common.protocol.messages import (
    CHUNK_BYTES,
    CHUNKS_PER_FETCH,
    Chunk,
    Fetch,
    Offer,
    Signed,
    tag_of,
)
from siftline_common.protocol.sealing import verify
from siftline_common.release.manifest import MAX_MODEL_BYTES, digest_of
from siftline_common.release.runtime import Model, ModelLoader
from siftline_common.samples.codec import decompress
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
        self._state.desired = desired
        self._state.desired_tag = tag_of(hashlib.sha256(signed.desired).digest())
        if not earlier or earlier.release != desired.release:
            self._failures = 0
            self._discard_chunks()
            self._state.note_problem("release", "")
            if self._wanted:
                self._recall(desired.release.digest)
        return True

    def fetch(self) -> Fetch | None:
        """A request for the next chunks that are missing."""
        offer = self._wanted
        if offer is None:
            return None
        missing = [i for i in range(_chunk_count(offer)) if i not in self._held]
        return Fetch(tag_of(offer.digest), missing[:CHUNKS_PER_FETCH])

    def awaits(self, fetch: Fetch) -> bool:
        offer = self._wanted
        return bool(
            offer and fetch.release == tag_of(offer.digest) and set(fetch.chunks) - self._held
        )

    def take(self, chunk: Chunk) -> None:
        offer = self._wanted
        if not offer or chunk.release != tag_of(offer.digest) or chunk.index >= _chunk_count(offer):
            return
        self._database.execute("REPLACE INTO chunks VALUES (?, ?)", [chunk.index, chunk.data])
        self._held.add(chunk.index)
        if len(self._held) < _chunk_count(offer):
            return
        rows = self._database.execute("SELECT data FROM chunks ORDER BY position")
        packed = b"".join(row[0] for row in rows)
        self._discard_chunks()
        try:
            self._swap(decompress(packed, MAX_MODEL_BYTES), offer.digest)
        except (ProtocolError, ReleaseError) as error:
            self._failures += 1
            problem = f"release {offer.number} was refused: {error}"
            log.error(problem)
            self._state.note_problem("release", problem)

    @property
    def _wanted(self) -> Offer | None:
        desired = self._state.desired
        if desired is None or self._failures >= _DOWNLOAD_ATTEMPTS:
            return None
        return (
            None if self.model and self.model.digest == desired.release.digest else desired.release
        )

    def _recall(self, digest: bytes) -> None:
        """Serve a model that is kept here, if there is one with this hash and it is intact."""
        row = self._database.execute(
            "SELECT onnx FROM models WHERE digest = ?", [digest]
        ).fetchone()
        try:
            if row:
                self._swap(row[0], digest)
        except ReleaseError as error:
            log.error("a stored model is damaged, and is dropped: %s", error)
            self._database.execute("DELETE FROM models WHERE digest = ?", [digest])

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


def _chunk_count(offer: Offer) -> int:
    return -(-offer.size_bytes // CHUNK_BYTES)
