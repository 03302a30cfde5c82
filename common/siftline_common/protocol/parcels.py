"""Parcels: what a site keeps until the coordinator has acknowledged it."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta

from siftline_common.errors import ProtocolError
from siftline_common.protocol.messages import Count, Message
from siftline_common.samples import codec
from siftline_common.schema import MAX_CLASSES, MAX_LABEL_CHARACTERS, Layout, from_bytes

CONFIDENCE_BINS = 10
MAX_SAMPLES = 4096  # in one parcel

Label = Annotated[str, Meta(min_length=1, max_length=MAX_LABEL_CHARACTERS)]
Small = Annotated[int, Meta(ge=0, le=2**40)]  # sums of these still fit SQLite's integers
Counts = Annotated[list[Small], Meta(max_length=MAX_CLASSES)]


@dataclass(frozen=True, slots=True)
class Sample:
    """A sample on its way. An audit sample was drawn with chance 2 ** -audit_level."""

    id: int
    raw: bytes
    label: str | None
    score: float
    audit_level: int | None


class Samples(Message, frozen=True, tag=0):
    """A batch in id order. `release` scored it."""

    release: Count
    id_steps: Annotated[list[Count], Meta(min_length=1, max_length=MAX_SAMPLES)]
    label_names: list[Label | None]
    labels: list[Count]  # positions in label_names
    scores: bytes  # little-endian float16
    audit_levels: dict[Count, Annotated[int, Meta(ge=0, le=63)]]  # by position in the batch
    codec: int
    data: bytes

    @classmethod
    def pack(cls, samples: Sequence[Sample], layout: Layout, release: int) -> "Samples":
        samples = sorted(samples, key=lambda sample: sample.id)
        ids = [0, *(sample.id for sample in samples)]
        names = {name: i for i, name in enumerate(dict.fromkeys(s.label for s in samples))}
        largest = float(np.finfo(np.float16).max)
        scores = np.clip([sample.score for sample in samples], -largest, largest)
        return cls(
            release,
            [after - before for before, after in itertools.pairwise(ids)],
            list(names),
            [names[sample.label] for sample in samples],
            scores.astype("<f2").tobytes(),
            {i: s.audit_level for i, s in enumerate(samples) if s.audit_level is not None},
            *codec.encode(from_bytes(layout, b"".join(sample.raw for sample in samples))),
        )

    def unpack(self, layout: Layout) -> list[Sample]:
        ids = list(itertools.accumulate(self.id_steps))
        if (
            len(self.labels) != len(ids)
            or len(self.scores) != 2 * len(ids)
            or max(self.labels) >= len(self.label_names)
            or ids[-1] >= 2**63
        ):
            raise ProtocolError("the ids, labels and scores of a batch do not match")
        inputs = codec.decode(self.codec, self.data, layout, len(ids))
        scores = np.nan_to_num(np.frombuffer(self.scores, "<f2")).tolist()
        return [
            Sample(id_, row.tobytes(), self.label_names[label], score, self.audit_levels.get(i))
            for i, (id_, row, label, score) in enumerate(
                zip(ids, inputs, self.labels, scores, strict=True)
            )
        ]


class LateLabel(Message, frozen=True):
    """A label for a sample that is already stored. The highest revision stands."""

    id: Count
    label: Label
    revision: Count


class Labels(Message, frozen=True, tag=1):
    labels: list[LateLabel]


class Tally(Message, frozen=True):
    """All of the traffic that one release answered. Tallies merge by addition.

    `predicted` is by predicted class, `labelled` and `correct` are by true class, and `unknown`
    counts labels that name no class of the model.
    """

    release: Count
    predicted: Counts
    confidence: Counts
    labelled: Counts
    correct: Counts
    unknown: Small

    def __add__(self, other: "Tally") -> "Tally":
        def add(ours: list[int], theirs: list[int]) -> list[int]:
            return [a + b for a, b in itertools.zip_longest(ours, theirs, fillvalue=0)]

        return Tally(
            self.release,
            add(self.predicted, other.predicted),
            add(self.confidence, other.confidence),
            add(self.labelled, other.labelled),
            add(self.correct, other.correct),
            self.unknown + other.unknown,
        )


class Report(Message, frozen=True, tag=2):
    id: Count
    tallies: list[Tally]


Parcel = Samples | Labels | Report
_DECODER: msgspec.msgpack.Decoder[Parcel] = msgspec.msgpack.Decoder(Parcel)


def encode_parcel(parcel: Parcel) -> bytes:
    return msgspec.msgpack.encode(parcel)


def decode_parcel(content: bytes) -> Parcel:
    try:
        return _DECODER.decode(content)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ProtocolError(f"unreadable parcel: {error}") from error
