"""Prediction, which runs on the caller's thread, outside the core."""

import itertools
import struct
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np

from siftline_common.release.runtime import Model
from siftline_common.schema import Array


class Answer(msgspec.Struct, frozen=True, eq=False, gc=False):
    """`probabilities` follows the order of the release's classes. Give `id` to `Agent.label`.

    `local` is true where the site's local head answered in the release's place.
    """

    id: str
    label: str
    confidence: float
    probabilities: Array
    release: int
    local: bool = False


class Observed(msgspec.Struct, eq=False, gc=False):
    """A batch that `model` answered. Its samples have consecutive ids from `first_id`.

    `names` are the ids that the caller gave. Once it is queued, it belongs to the core.
    """

    model: Model
    first_id: int
    inputs: Array
    probabilities: Array
    embeddings: Array
    labels: Sequence[str | None]
    names: Sequence[str | None]

    def answers(self) -> list[Answer]:
        """No line of Python runs for each sample: a small model would spend its time there."""
        classes, count = self.model.schema.classes, len(self.inputs)
        rows = self.probabilities.copy()  # the caller may write to these; the core reads ours
        if count == 1:  # setting up for many would take three times as long
            id_, first = self.names[0] or f"{self.first_id:016x}", rows.argmax()
            return [Answer(id_, classes[first], rows.item(first), rows[0], self.model.number)]
        numbers = struct.pack(f">{count}q", *range(self.first_id, self.first_id + count))
        ids = numbers.hex(" ", 8).split()
        if any(self.names):
            ids = [name or id_ for name, id_ in zip(self.names, ids, strict=True)]
        best = rows.argmax(axis=1).tolist()
        labels, confidences = map(classes.__getitem__, best), map(rows.item, range(count), best)
        release = itertools.repeat(self.model.number)
        return list(map(Answer, ids, labels, confidences, rows, release))


def observe(
    model: Model,
    first_id: int,
    inputs: Array,
    labels: Sequence[str | None] | None = None,
    names: Sequence[str | None] | None = None,
) -> Observed:
    nothing = [None] * len(inputs)
    return Observed(
        model, first_id, inputs, *model.run(inputs), labels or nothing, names or nothing
    )


def merged(batches: Sequence[Observed]) -> Iterator[Observed]:
    """Join neighbours, so that the core pays its overhead once for many single predictions."""
    run: list[Observed] = []
    for batch in sorted(batches, key=attrgetter("first_id")):
        if run and (
            batch.model is not run[-1].model
            or batch.first_id != run[-1].first_id + len(run[-1].inputs)
        ):
            yield _joined(run)
            run = []
        run.append(batch)
    if run:
        yield _joined(run)


def _joined(run: list[Observed]) -> Observed:
    if len(run) == 1:
        return run[0]
    return Observed(
        run[0].model,
        run[0].first_id,
        _stacked([batch.inputs for batch in run]),
        np.concatenate([batch.probabilities for batch in run]),
        _stacked([batch.embeddings for batch in run]),
        [label for batch in run for label in batch.labels],
        [name for batch in run for name in batch.names],
    )


def _stacked(parts: list[Array]) -> Array:
    """`concatenate` gives up Python's lock for each large part, and then waits for a caller."""
    if parts[0].dtype == object:
        return np.concatenate(parts)
    buffers: Iterator[Any] = map(np.ascontiguousarray, parts)
    joined = bytearray().join(buffers)
    return np.frombuffer(joined, parts[0].dtype).reshape(-1, *parts[0].shape[1:])


def parse_id(text: str) -> int | None:
    """The number behind an id that `Observed.answers` made, if `text` can be one."""
    if len(text) == 16 and text[0] < "8" and not text.strip("0123456789abcdef"):
        return int(text, 16)
    return None
