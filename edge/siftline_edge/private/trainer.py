"""Running local training in a process of its own, so that prediction never waits for it."""

from collections.abc import Callable
from pathlib import Path

from siftline_common.children import Child
from siftline_edge.private.duty import LocalJob, LocalResult

_MODULE = "siftline_edge.private.worker"


class Trainer:
    """Each job gets a new process, as jobs are rare and torch holds hundreds of MB."""

    def __init__(self, folder: Path, listener: Callable[[LocalResult], None]) -> None:
        self._folder = folder.absolute()
        self._listener = listener
        self._worker: Child | None = None
        self._awaited: LocalJob | None = None

    def start(self, job: LocalJob) -> None:
        def hear(result: LocalResult | None) -> None:
            if self._awaited is job:
                self._awaited = None
                self._listener(result or LocalResult(failure="its process ended early"))

        self.close()
        self._awaited = job
        self._worker = Child(_MODULE, [str(self._folder)], LocalResult, hear)
        self._worker.send(job)

    def close(self) -> None:
        """End any job. Nothing more is heard of it."""
        worker, self._worker, self._awaited = self._worker, None, None
        if worker:
            worker.close()
