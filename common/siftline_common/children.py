"""Child processes that talk JSON lines over their pipes, and end when their parent does.

A child exits when its stdin closes. That covers a parent that is killed, which no signal would.
"""

import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, Generic, NoReturn, TypeVar

import msgspec

Request = TypeVar("Request")
_GRACE_S = 2.0
_STOPPING_GRACE_S = 1.0  # of the five in which a signal must end a process, on a busy machine too
_living: set[subprocess.Popen[bytes]] = set()


def end_stragglers() -> NoReturn:
    """For a thread of a process that is stopping. All of its children share one grace, so that it
    ends in time however many are stalled, or still starting."""
    time.sleep(_STOPPING_GRACE_S)
    while True:
        for process in list(_living):
            _kill(process)
        time.sleep(_STOPPING_GRACE_S / 10)


def _kill(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def _dismiss(process: subprocess.Popen[bytes]) -> None:
    assert process.stdin is not None
    with suppress(BrokenPipeError):
        process.stdin.close()


class Child:
    """Runs `python -m module`. `listener` gets each reply, then None, on a thread of its own."""

    def __init__(
        self, module: str, arguments: list[str], replies: Any, listener: Callable[[Any], None]
    ) -> None:
        self._process = subprocess.Popen(
            # -P keeps the working folder off the child's path, as it is off the parent's.
            [sys.executable, "-P", "-m", module, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for the parent, which then ends its children
        )
        _living.add(self._process)
        decoder = msgspec.json.Decoder(replies)
        threading.Thread(target=self._listen, args=(decoder, listener), daemon=True).start()

    @property
    def pid(self) -> int:
        """Also that of its process group."""
        return self._process.pid

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

    def send(self, request: object) -> None:
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):  # the listener hears that the child is gone
            self._process.stdin.write(msgspec.json.encode(request) + b"\n")
            self._process.stdin.flush()

    def close(self) -> None:
        _dismiss(self._process)
        try:
            self._process.wait(_GRACE_S)
        except subprocess.TimeoutExpired:
            _kill(self._process)
            self._process.wait()

    def _listen(self, decoder: msgspec.json.Decoder[Any], listener: Callable[[Any], None]) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as lines:
            for line in lines:
                if line.endswith(b"\n"):  # a child that is killed may leave half a line
                    listener(decoder.decode(line))
        self._process.wait()
        _living.discard(self._process)
        listener(None)


class Parent(Generic[Request]):
    """The child's side. It takes stdout for replies, and sends what else is printed to stderr."""

    def __init__(self, requests: Any, at_end: Callable[[], None] = lambda: None) -> None:
        self._at_end = at_end
        self._replies = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        self._requests: queue.SimpleQueue[Request] = queue.SimpleQueue()
        threading.Thread(target=self._listen, args=(requests,), daemon=True).start()

    def requests(self) -> Iterator[Request]:
        while True:
            yield self._requests.get()

    def reply(self, message: object) -> None:
        with suppress(BrokenPipeError):  # the parent is gone, and `_listen` ends this process
            self._replies.write(msgspec.json.encode(message) + b"\n")
            self._replies.flush()

    def _listen(self, requests: Any) -> None:
        try:
            # Not sys.stdin: a thread that blocks on it would hold up the interpreter's shutdown.
            for line in os.fdopen(os.dup(0), "rb"):
                self._requests.put(msgspec.json.decode(line, type=requests))
        finally:
            try:
                self._at_end()
                for process in list(_living):  # or they would outlast this one's parent
                    _dismiss(process)
                    process.wait()
            finally:
                os._exit(0)
