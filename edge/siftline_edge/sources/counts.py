"""What each input has done, kept in a file so that `status` can read it at any time."""

import logging
import threading
from pathlib import Path
from typing import Literal

import msgspec

log = logging.getLogger(__name__)
FOLDER = "inputs"
_CAUSE_CHARACTERS = 400
_FILE = "counts.json"


class Counts(msgspec.Struct):
    """Of one input or output, for as long as the agent has been started with it."""

    state: Literal["running", "finished", "stopped"] = "stopped"
    answered: int = 0
    labels: int = 0
    rejected: int = 0
    dropped: int = 0
    last_rejection: str = ""
    problem: str = ""


class Reporter:
    """The counts and the problem of one input or output. Any thread may use it."""

    def __init__(self, name: str, counts: Counts) -> None:
        self.name = name
        self.counts = counts
        self._lock = threading.Lock()
        self._rejections = 0

    def count(self, what: str, more: int = 1) -> None:
        with self._lock:
            setattr(self.counts, what, getattr(self.counts, what) + more)

    def reject(self, cause: object) -> None:
        """Count something that came and could not be used."""
        with self._lock:
            self.counts.rejected += 1
            self.counts.last_rejection = one_line(cause)
            self._rejections += 1
            if self._rejections <= 10 or self._rejections.bit_count() == 1:  # a flood fills no log
                log.warning("%s: rejected: %s", self.name, self.counts.last_rejection)

    def problem(self, cause: object = "") -> None:
        """Say what is wrong now, for `status`; or, without a cause, that nothing is."""
        text = one_line(cause)
        if text != self.counts.problem:
            log.log(logging.WARNING if text else logging.INFO, "%s: %s", self.name, text or "works")
            self.counts.problem = text


class _Stored(msgspec.Struct):
    format: Literal[1]
    inputs: dict[str, Counts]


def read_counts(folder: Path) -> dict[str, Counts]:
    try:
        return msgspec.json.decode((folder / FOLDER / _FILE).read_bytes(), type=_Stored).inputs
    except (FileNotFoundError, msgspec.DecodeError):  # a power cut may leave it empty
        return {}


class CountsFile:
    def __init__(self, folder: Path) -> None:
        self._path = folder / FOLDER / _FILE
        self._written = b""

    def save(self, inputs: dict[str, Counts]) -> None:
        content = msgspec.json.encode(_Stored(1, inputs))
        if content != self._written:
            self._path.parent.mkdir(mode=0o700, exist_ok=True)
            draft = self._path.with_suffix(".new")
            draft.write_bytes(content)
            draft.replace(self._path)
            self._written = content


def one_line(cause: object) -> str:
    return "".join(c if c.isprintable() else "?" for c in str(cause)[:_CAUSE_CHARACTERS])
