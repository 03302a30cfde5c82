"""What a site needs to outlive its database: copies of its state and its model, beside it.

A file is a line with its format, the SHA-256 of the content, and the content. That a site is
private is an empty file, which neither damage nor a full disk can take from it.
"""

import hashlib
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

import msgspec

from siftline_common.database import DamagedError, DiskError, replace_private
from siftline_common.release.manifest import digest_of
from siftline_edge.shelf import Shelf
from siftline_edge.state import NotEnrolledError, SiteState, load_state, open_site

STATE_FILE, MODEL_FILE, PRIVATE_FILE = "spare.state", "spare.model", "spare.private"
_HEADER = b"siftline spare 1\n"
_DIGEST_BYTES = 32


class Spares:
    """What is missing or damaged reads as None."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._model_digest: bytes | None = None

    @property
    def private(self) -> bool:
        return (self._folder / PRIVATE_FILE).exists()

    def state(self) -> SiteState | None:
        content = self._read(STATE_FILE)
        return None if content is None else msgspec.msgpack.decode(content, type=SiteState)

    def model(self) -> bytes | None:
        """The last release that served."""
        return self._read(MODEL_FILE)

    def keep_private(self, private: bool) -> None:
        if not private:
            (self._folder / PRIVATE_FILE).unlink(missing_ok=True)
        elif not self.private:
            replace_private(self._folder / PRIVATE_FILE, b"")

    def keep_state(self, state: SiteState) -> None:
        self._write(STATE_FILE, msgspec.msgpack.encode(state))

    def keep_model(self, digest: bytes, database: sqlite3.Connection) -> None:
        if self._model_digest is None:
            self._model_digest = self._digest_of(MODEL_FILE)
        if self._model_digest != digest:
            onnx = Shelf(database).get(digest) or b""
            if digest_of(onnx) == digest:
                self._write(MODEL_FILE, onnx)
                self._model_digest = digest

    def _write(self, name: str, content: bytes) -> None:
        replace_private(self._folder / name, _HEADER, digest_of(content), content)

    def _read(self, name: str) -> bytes | None:
        with suppress(OSError), (self._folder / name).open("rb") as file:
            head, content = file.read(len(_HEADER) + _DIGEST_BYTES), file.read()
            if head == _HEADER + digest_of(content):
                return content
        return None

    def _digest_of(self, name: str) -> bytes:
        """Empty unless the file is sound. It is not read into memory, as a model may be large."""
        with suppress(OSError), (self._folder / name).open("rb") as file:
            head = file.read(len(_HEADER) + _DIGEST_BYTES)
            if head == _HEADER + (digest := hashlib.file_digest(file, "sha256").digest()):
                return digest
        return b""


def known_state(folder: Path) -> SiteState:
    """The site's state, or else its spare copy, with the reason among its problems."""
    try:
        with closing(open_site(folder, None)) as database:
            return load_state(database)
    except (DamagedError, DiskError, NotEnrolledError) as error:
        if (state := Spares(folder).state()) is None:
            raise
        gone = "its database is gone; the agent makes a new one when it starts"
        state.problems = {"storage": gone if isinstance(error, NotEnrolledError) else str(error)}
        state.connected = False
        return state
