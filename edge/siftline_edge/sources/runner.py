"""Keeping any number of sources going around one agent."""

import logging
import random
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from siftline_common.transport import backoff_s
from siftline_edge.agent import Agent
from siftline_edge.sources.counts import Counts, CountsFile, Reporter, read_counts
from siftline_edge.sources.feed import Feed, Source, Stopping, UnsuitableError
from siftline_edge.sources.predictions import Outlet, Sink

log = logging.getLogger(__name__)
_SAVE_S = 0.5
_GRACE_S = 2.0  # for sources to return, once they are told to stop
_LONGEST_PAUSE_S = 60.0


@dataclass(frozen=True)
class Inputs:
    """By the names that `status` shows."""

    sources: dict[str, Source]
    sinks: dict[str, Sink]


class Runner:
    def __init__(self, folder: Path, agent: Agent, inputs: Inputs, stop: threading.Event) -> None:
        self._inputs = inputs
        self._stop = stop
        self._file = CountsFile(folder)
        self._unsuitable: UnsuitableError | None = None
        earlier = read_counts(folder)
        self._counts = {n: earlier.get(n, Counts()) for n in [*inputs.sources, *inputs.sinks]}
        outlet = Outlet(list(inputs.sinks.values()))
        peers: list[Feed] = []
        peers += [Feed(n, self._counts[n], agent, stop, outlet, peers) for n in inputs.sources]
        self._threads = [
            threading.Thread(target=self._keep_going, args=[feed], name=feed.name, daemon=True)
            for feed in peers
        ]

    @property
    def stuck(self) -> bool:
        """Whether a source has not returned, though it was told to stop."""
        return any(thread.is_alive() for thread in self._threads)

    def run(self) -> None:
        """Returns once `stop` is set."""
        for counts in self._counts.values():
            counts.state, counts.problem = "running", ""
        for name, sink in self._inputs.sinks.items():
            sink.start(Reporter(name, self._counts[name]))
        for thread in self._threads:
            thread.start()
        self._save()
        while not self._stop.wait(_SAVE_S):
            self._save()
        deadline = time.monotonic() + _GRACE_S
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
        for sink in self._inputs.sinks.values():
            sink.close()
        for counts in self._counts.values():
            counts.state = "stopped" if counts.state == "running" else counts.state
        self._save()
        if self._unsuitable:
            raise self._unsuitable

    def _keep_going(self, feed: Feed) -> None:
        failures, rng = 0, random.Random()
        while not self._stop.is_set():
            began = time.monotonic()
            try:
                self._inputs.sources[feed.name].run(feed)
                feed.counts.state = "stopped" if self._stop.is_set() else "finished"
                return
            except Stopping:
                return
            except UnsuitableError as error:
                self._unsuitable = error
                self._stop.set()
            except (Exception, SystemExit) as error:  # one source's fault must not stop the others
                problem = f"it failed, and is started again: {type(error).__name__}: {error}"
                failures = 1 if time.monotonic() - began > _LONGEST_PAUSE_S else failures + 1
                if failures.bit_count() == 1:
                    log.exception("%s failed", feed.name)
                feed.fail(problem)
                self._stop.wait(backoff_s(failures, 0.25, _LONGEST_PAUSE_S, rng))

    def _save(self) -> None:
        try:
            self._file.save(self._counts)
        except OSError as error:  # a full disk is the agent's to report
            log.debug("cannot save the inputs' counts: %s", error)
