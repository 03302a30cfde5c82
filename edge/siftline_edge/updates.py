"""From a signed desired state to a verified model that serves, and rivals that run beside it."""

import logging
import sqlite3
from collections import Counter
from itertools import islice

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
        self._misbuilt: set[bytes] = set()  # digests that a package did not give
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
            self._misbuilt.clear()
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
        missing = (i for i in range(_chunk_count(package)) if i not in self._held)
        chunks = list(islice(missing, min(most_chunks, CHUNKS_PER_FETCH)))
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
        serves, self._state.overtaken = offer == self._wanted_release, None
        try:
            onnx = self._unpacked(package, offer.digest)
            model = self._checked(onnx)
        except (ProtocolError, ReleaseError) as error:
            self._failures[offer.digest] += 1
            self._complain(offer.number, offer.digest, error)
            return
        self._state.note_problem("release", "")
        self._shelf.put(model.digest, onnx)
        if serves:
            self._swap(model)
        else:
            self.rivals = [*self.rivals, model]
        self._line_up()

    def _unpacked(self, package: Package, digest: bytes) -> bytes:
        rows = self._database.execute("SELECT data FROM chunks ORDER BY position")
        content = b"".join(row[0] for row in rows)
        self._discard_chunks()
        try:
            return _matching(self._shelf.unpack(package.base, content), digest)
        except (ProtocolError, ReleaseError):
            self._misbuilt.add(digest)
            raise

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
        """What to download: patches on a model that is here, or if those failed the whole model.

        The right file that does not run is no reason to fetch it whole.
        """
        if (offer := self._wanted) is None:
            return None
        package = offer.package_for(() if offer.digest in self._misbuilt else self._shelf.by_tag())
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
        offers = list(filter(None, (desired.release, candidate, state.overtaken)))
        self._shelf.tidy([*tags, tag_of(desired.release.digest), *(each.root for each in offers)])
        loaded, held = {rival.digest: rival for rival in self.rivals}, self._shelf.by_tag()
        digests = [held[tag] for tag in tags if tag in held and not self._given_up(held[tag])]
        found = (loaded.get(digest) or self._from_shelf(digest) for digest in digests)
        self.rivals = [rival for rival in found if rival and rival.number != state.release]
        numbers = [rival.number for rival in self.rivals]
        state.shadow = candidate.number if candidate and candidate.number in numbers else None
        if not self._failures:
            self._note_slow_download()

    def _note_slow_download(self) -> None:
        state, offer, package, problem = self._state, self._wanted, self._package(), ""
        if offer and package:
            first = state.awaits_first_release
            slow = state.settings.describe_slow_download(package.size_bytes, first=first)
            problem = slow and f"release {offer.number} is on its way: {slow}"
        if problem and problem != state.problems.get("release"):
            log.warning(problem)
        state.note_problem("release", problem)

    def _recall(self, digest: bytes) -> None:
        """Serve a model that is kept here, if there is one with this hash and it is intact."""
        loaded = next((rival for rival in self.rivals if rival.digest == digest), None)
        if model := loaded or self._from_shelf(digest):
            self._swap(model)

    def _from_shelf(self, digest: bytes) -> Model | None:
        try:
            onnx = self._shelf.get(digest)
            return None if onnx is None else self._checked(_matching(onnx, digest))
        except ReleaseError as error:
            log.error("a stored model is damaged, and is dropped: %s", error)
            self._shelf.drop(digest)
            return None

    def _checked(self, onnx: bytes) -> Model:
        model = self._load(onnx)
        if self.model and model.schema.layout != self.model.schema.layout:
            raise ReleaseError("it takes other inputs than the samples in the spool")
        return model

    def _swap(self, model: Model) -> None:
        self._shelf.note_serving(model.digest)
        if self.model:  # it is usually the next rival, and need not be loaded again
            self.rivals = [*self.rivals, self.model]
        self.model, self._state.release = model, model.number
        log.info("serving release %d", model.number)

    def _discard_chunks(self) -> None:
        self._database.execute("DELETE FROM chunks")
        self._held.clear()


def _matching(onnx: bytes, digest: bytes) -> bytes:
    if digest_of(onnx) != digest:
        raise ReleaseError("its hash is not the one that was signed")
    return onnx


def _chunk_count(package: Package) -> int:
    return -(-package.size_bytes // CHUNK_BYTES)
