"""From a signed desired state to a verified model that serves, and rivals that run beside it."""

import logging
import sqlite3
from collections import Counter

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
from siftline_edge.shelf import Shelf
from siftline_edge.state import SiteState

log = logging.getLogger(__name__)
_DOWNLOAD_ATTEMPTS = 2  # a release that fails twice will fail again, and each try costs bytes


class Updates:
    """`model` is always one that passed verification: at the start, the last good one."""

    def __init__(self, database: sqlite3.Connection, state: SiteState, load: ModelLoader) -> None:
        self._database = database
        self._state = state
        self._load = load
        self._shelf = Shelf(database)
        self._failures: Counter[bytes] = Counter()  # by digest
        self._held = {row[0] for row in database.execute("SELECT position FROM chunks")}
        self.model: Model | None = None
        self.rivals: list[Model] = []
        for digest in self._shelf.served():
            if self.model is None:
                self._recall(digest)
        state.release = self.model.number if self.model else None
        self._line_up()

    def accept(self, signed: Signed) -> bool:
        """Take a desired state if it is ours and newer than the last. True if it was taken."""
        state, earlier = self._state, self._state.desired
        desired = verify(signed, state.invite.coordinator_key)
        if (desired.project, desired.address) != (state.invite.project, state.invite.address):
            raise ProtocolError("a desired state is meant for another site")
        if earlier and desired.number <= earlier.number:
            return False
        if desired.settings.share != state.settings.share:
            state.share_credit = 0  # it was earned under the old share
        # Or releases that come faster than the site can download would never reach it.
        begun = self._wanted_release if self._held else None
        sound = begun and desired.withdrawn < begun.number < desired.release.number
        state.overtaken = begun if sound else None
        state.desired, state.desired_tag = desired, tag_of(signed.desired)
        if not earlier or (earlier.release, earlier.candidate) != (
            desired.release,
            desired.candidate,
        ):
            self._failures.clear()
            state.refused = 0
            state.note_problem("release", "")
            if self._wanted_release and not state.overtaken:
                self._recall(desired.release.digest)
        self._line_up()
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
        serves, self._state.overtaken = offer == self._wanted_release, None
        base = self._shelf.get(self.model.digest) if package.base and self.model else None
        try:
            onnx = apply_package(base or b"", content)
            model = self._verified(onnx, offer.digest)
        except (ProtocolError, ReleaseError) as error:
            self._failures[offer.digest] += 1
            self._complain(offer.number, offer.digest, error)
            return
        self._state.note_problem("release", "")
        if serves:
            self._swap(model, onnx)
        else:
            self._shelf.put(model.digest, onnx, served=False)
        self._line_up()

    def dismiss(self, rival: Model, error: ReleaseError) -> None:
        """It loaded, and then failed on this site's traffic."""
        self._failures[rival.digest] = _DOWNLOAD_ATTEMPTS
        self._complain(rival.number, rival.digest, error)
        self._line_up()

    def _complain(self, number: int, digest: bytes, error: Exception) -> None:
        problem = f"release {number} was refused: {error}"
        log.error(problem)
        self._state.note_problem("release", problem)
        if self._given_up(digest):
            self._state.refused = number

    def _given_up(self, digest: bytes) -> bool:
        return self._failures[digest] >= _DOWNLOAD_ATTEMPTS

    def _package(self) -> Package | None:
        """What to download: patches on the serving model, or after a failure the whole model."""
        if (offer := self._wanted) is None:
            return None
        package = offer.package_for(
            self.model.digest if self.model and not self._failures[offer.digest] else None
        )
        if package.tag != self._state.package:
            self._state.package = package.tag
            self._discard_chunks()
        return package

    @property
    def _wanted_release(self) -> Offer | None:
        desired = self._state.desired
        if self._state.overtaken:
            return self._state.overtaken
        if desired is None or self._given_up(desired.release.digest):
            return None
        return (
            None if self.model and self.model.digest == desired.release.digest else desired.release
        )

    @property
    def _wanted(self) -> Offer | None:
        candidate = self._state.desired and self._state.desired.candidate
        if self._wanted_release or not candidate or self._given_up(candidate.digest):
            return self._wanted_release
        return None if self._state.shadow == candidate.number else candidate

    def _line_up(self) -> None:
        """Load the rivals that the desired state names and the shelf holds, and drop the rest."""
        state, desired = self._state, self._state.desired
        if desired is None:
            return
        candidate = desired.candidate
        tags = [*desired.rivals, *([tag_of(candidate.digest)] if candidate else [])]
        self._shelf.tidy([*tags, tag_of(desired.release.digest)])
        loaded, held = {rival.digest: rival for rival in self.rivals}, self._shelf.by_tag()
        digests = [held[tag] for tag in tags if tag in held and not self._given_up(held[tag])]
        found = (loaded.get(digest) or self._from_shelf(digest) for digest in digests)
        self.rivals = [rival for rival in found if rival and rival.number != state.release]
        numbers = [rival.number for rival in self.rivals]
        state.shadow = candidate.number if candidate and candidate.number in numbers else None

    def _recall(self, digest: bytes) -> None:
        """Serve a model that is kept here, if there is one with this hash and it is intact."""
        if (model := self._from_shelf(digest)) and (onnx := self._shelf.get(digest)):
            self._swap(model, onnx)

    def _from_shelf(self, digest: bytes) -> Model | None:
        try:
            onnx = self._shelf.get(digest)
            return self._verified(onnx, digest) if onnx else None
        except ReleaseError as error:
            log.error("a stored model is damaged, and is dropped: %s", error)
            self._shelf.drop(digest)
            return None

    def _verified(self, onnx: bytes, digest: bytes) -> Model:
        if digest_of(onnx) != digest:
            raise ReleaseError("its hash is not the one that was signed")
        model = self._load(onnx)
        if self.model and model.schema.layout != self.model.schema.layout:
            raise ReleaseError("it takes other inputs than the samples in the spool")
        return model

    def _swap(self, model: Model, onnx: bytes) -> None:
        self._shelf.put(model.digest, onnx, served=True)
        self.model, self._state.release = model, model.number
        log.info("serving release %d", model.number)

    def _discard_chunks(self) -> None:
        self._database.execute("DELETE FROM chunks")
        self._held.clear()


def _chunk_count(package: Package) -> int:
    return -(-package.size_bytes // CHUNK_BYTES)
