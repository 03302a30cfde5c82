"""Answers on their way out, as JSON: to HTTP callers, and to a file or a topic."""

import os
import stat
import sys
import threading
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Protocol

import msgspec

from siftline_edge.agent import Agent
from siftline_edge.predictor import Answer
from siftline_edge.sources.counts import Reporter

STDOUT = "-"


class Sink(Protocol):
    def start(self, reporter: Reporter) -> None: ...

    def write(self, lines: list[bytes]) -> None:
        """Each is one answer as JSON. Any thread may call it, and it never raises."""

    def close(self) -> None: ...


def records(answers: list[Answer], agent: Agent) -> list[dict[str, Any]]:
    """A release may be swapped in meanwhile. Releases only append classes, so names still fit."""
    classes = agent.schema.classes
    return [
        {
            "id": answer.id,
            "label": answer.label,
            "confidence": round(answer.confidence, 6),
            "probabilities": dict(
                zip(classes, answer.probabilities.astype(float).round(6).tolist(), strict=False)
            ),
            "release": answer.release,
            "local": answer.local,
        }
        for answer in answers
    ]


class Outlet:
    def __init__(self, sinks: list[Sink]) -> None:
        self._sinks = sinks

    def write(self, source: str, answers: list[Answer], agent: Agent) -> None:
        if self._sinks and answers:
            origin = {"time": datetime.now(UTC), "source": source}
            lines = [msgspec.json.encode(each | origin) for each in records(answers, agent)]
            for sink in self._sinks:
                sink.write(lines)


class PredictionsFile:
    """A full file becomes NAME.1. One that another program moves or deletes is begun anew."""

    def __init__(self, path: Path, limit_bytes: int) -> None:
        self._path = path
        self._limit_bytes = limit_bytes
        self._lock = threading.Lock()
        self._stdout = str(path) == STDOUT
        self._file = os.dup(sys.stdout.fileno()) if self._stdout else self._open()
        regular = stat.S_ISREG(os.fstat(self._file).st_mode)
        self._rotates = regular and not self._stdout and not path.is_symlink()

    def start(self, reporter: Reporter) -> None:
        self._reporter = reporter

    def write(self, lines: list[bytes]) -> None:
        content = b"\n".join(lines) + b"\n"
        with self._lock:
            try:
                if self._rotates:
                    self._rotate(len(content))
                if self._reporter.counts.problem:  # the last line may have been cut short
                    content = b"\n" + content
                while content:
                    content = content[os.write(self._file, content) :]
            except OSError as error:
                self._reporter.count("dropped", len(lines))
                self._reporter.problem(f"cannot write: {error.strerror}")
            else:
                self._reporter.count("answered", len(lines))
                self._reporter.problem()

    def close(self) -> None:
        if self._lock.acquire(blocking=False):  # or a source is stuck on a pipe that nobody reads
            os.close(self._file)
            self._file = -1
            self._lock.release()

    def _open(self) -> int:
        # Without O_NONBLOCK, a named pipe that has no reader would hang the start.
        file = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK, 0o666)
        os.set_blocking(file, True)
        return file

    def _rotate(self, more_bytes: int) -> None:
        ours = os.fstat(self._file)
        if self._path.exists() and os.path.samestat(ours, self._path.stat()):
            if not ours.st_size or ours.st_size + more_bytes <= self._limit_bytes:
                return
            self._path.replace(f"{self._path}.1")
        old, self._file = self._file, self._open()
        os.close(old)
