"""What a source is, and what it is given."""

import hashlib
import threading
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, Protocol, runtime_checkable

from siftline_common.errors import InputError, SiftlineError
from siftline_common.schema import MAX_LABEL_CHARACTERS, Layout, sample_bytes
from siftline_edge.agent import Agent, NoModelError
from siftline_edge.predictor import Answer
from siftline_edge.sources.counts import Counts, Reporter, one_line
from siftline_edge.sources.predictions import Outlet

_LABELS_AT_ONCE = 2000  # the agent does nothing else meanwhile
_BATCH_BYTES, _BATCH_SAMPLES = 1_000_000, 1024


@runtime_checkable
class Source(Protocol):
    def run(self, feed: "Feed") -> None:
        """Give samples to `feed`, on a thread of its own, until they end or `feed.stop` is set.

        If it raises, it is called again after a pause.
        """


class Stopping(BaseException):
    """The agent is stopping. A source that catches every Exception still lets this through."""


class UnsuitableError(InputError):
    """This source can never serve this project, so the command ends."""


class Feed(Reporter):
    """A source's way to the agent. Its calls are the agent's, but wait for the first release."""

    def __init__(
        self,
        name: str,
        counts: Counts,
        agent: Agent,
        stop: threading.Event,
        out: Outlet,
        peers: Sequence["Feed"] = (),
    ) -> None:
        super().__init__(name, counts)
        self.agent = agent
        self.stop = stop
        self.by_class: Counter[str] = Counter()  # since the start
        self.peers = peers  # every source's feed
        self._out = out
        self._failed = False

    @property
    def layout(self) -> Layout:
        while self.agent.release is None:
            self.check_stop()
            with suppress(NoModelError):
                self.agent.wait_for_model(timeout=0.5)
        return self.agent.schema.layout

    @property
    def batch_samples(self) -> int:
        """Enough to be efficient, and few enough to be answered in a moment."""
        return max(1, min(_BATCH_SAMPLES, _BATCH_BYTES // sample_bytes(self.layout)))

    def fail(self, cause: str) -> None:
        """A problem that is over with the next answer."""
        self._failed = True
        self.problem(cause)

    def check_stop(self) -> None:
        if self.stop.is_set():
            raise Stopping

    def predict(self, sample: Any, label: object = None, *, id: object = None) -> Answer:
        self._await_model()
        return self._announce([self.agent.predict(sample, label, id=id)])[0]

    def predict_batch(
        self,
        samples: Any,
        labels: Iterable[object] | None = None,
        *,
        ids: Iterable[object] | None = None,
    ) -> list[Answer]:
        self._await_model()
        return self._announce(self.agent.predict_batch(samples, labels, ids=ids))

    def label(self, id: object, label: object) -> bool:
        return self.label_batch([(id, label)])[0]

    def label_batch(self, pairs: Sequence[tuple[object, object]]) -> list[bool]:
        known: list[bool] = []
        for start in range(0, len(pairs), _LABELS_AT_ONCE):
            self._await_model()
            page = pairs[start : start + _LABELS_AT_ONCE]
            known += self.agent.label_batch([(id_for(str(id_)), label) for id_, label in page])
        self.count("labels", sum(known))
        return known

    def label_from(self, place: str, pairs: Sequence[tuple[object, object]]) -> None:
        """For a file or a message, whose writer gets no reply and learns of it from `status`."""
        known = self.label_batch(pairs)
        if not all(known):
            self.reject(
                f"{place}: {known.count(False):,} of {len(known):,} labels found no sample, such "
                f"as that for {pairs[known.index(False)][0]!r}; ids are as in the predictions, and "
                "last as long as the label window"
            )

    def flush(self) -> None:
        """A source that can wait calls this after each batch, and so never overflows the queue."""
        with suppress(SiftlineError):  # the disk has failed, which the agent reports itself
            self.agent.flush()

    def _await_model(self) -> None:
        self.check_stop()
        _ = self.agent.release or self.layout

    def _announce(self, answers: list[Answer]) -> list[Answer]:
        with self._lock:
            self.counts.answered += len(answers)
            self.by_class.update([answer.label for answer in answers])
        if self._failed:
            self._failed = False
            self.problem()
        self._out.write(self.name, answers, self.agent)
        return answers


def id_for(name: str) -> str:
    """`name` itself, unless it is too long or odd for an id: then a hash, and how it ends.

    >>> id_for("cam/1.jpg"), len(id_for("x" * 300))
    ('cam/1.jpg', 200)
    """
    if 0 < len(name) <= MAX_LABEL_CHARACTERS and name.isprintable():
        return name
    digest = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:12]
    return f"{digest}~{one_line(name[-(MAX_LABEL_CHARACTERS - 13) :])}"
