"""Parcels: what a site keeps until the coordinator has acknowledged it."""

import itertools
from collections.abc import Sequence
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta, field

from siftline_common.bulk_integers import Bulk
from siftline_common.entropy import pack_integers, unpack_integers
from siftline_common.errors import ProtocolError
from siftline_common.protocol.messages import Count, Message, Number, Problem
from siftline_common.protocol.reports import Counts, Report
from siftline_common.samples import codec
from siftline_common.schema import MAX_CLASSES, MAX_LABEL_CHARACTERS, Layout, from_bytes
from siftline_common.site_settings import LOSSLESS

MAX_SAMPLES = 4096  # in one batch
_LEEWAY = 0.03  # of a batch's bytes, for its codec and again for its details

Label = Annotated[str, Meta(min_length=1, max_length=MAX_LABEL_CHARACTERS)]


class Sample(msgspec.Struct, frozen=True, gc=False):
    """A sample on its way. An audit sample was drawn with chance 2 ** -audit_level."""

    id: int
    raw: bytes
    label: str | None
    audit_level: int | None = None
    fidelity: str = LOSSLESS


class Coded(Message, frozen=True):
    """Samples in id order, at one fidelity.

    `details` is three runs of integers, plain or coded: each id less the one before, each label's
    position in `label_names`, and each audit level plus one, or 0.
    """

    count: Annotated[int, Meta(ge=1, le=MAX_SAMPLES)]
    first_id: Count
    label_names: Annotated[list[Label | None], Meta(max_length=MAX_SAMPLES)]
    details: bytes | Annotated[list[Count], Meta(max_length=3 * MAX_SAMPLES)]
    codec: int
    data: bytes

    @property
    def size_bytes(self) -> int:
        return len(self.details) + len(self.data)

    @classmethod
    def pack(
        cls,
        samples: Sequence[Sample],
        layout: Layout,
        fidelity: str = LOSSLESS,
        *,
        spare: bool = False,
    ) -> "Coded":
        """With bytes to `spare`, a few per cent more may halve the coordinator's work."""
        samples = sorted(samples, key=lambda sample: sample.id)
        names = {name: i for i, name in enumerate(dict.fromkeys(s.label for s in samples))}
        details = [
            *(after.id - before.id for before, after in itertools.pairwise(samples)),
            *(names[s.label] for s in samples),
            *(0 if s.audit_level is None else s.audit_level + 1 for s in samples),
        ]
        inputs = from_bytes(layout, b"".join(sample.raw for sample in samples))
        number, data = codec.encode(inputs, layout, fidelity, leeway := _LEEWAY * spare)
        plain = len(msgspec.msgpack.encode(details)) <= leeway * len(data)
        packed = details if plain else pack_integers(np.array(details), _runs(len(samples)))
        return cls(len(samples), samples[0].id, list(names), packed, number, data)

    def unpack(self, layout: Layout) -> list[Sample]:
        details, count = self.details, self.count
        if not isinstance(details, list):
            details = unpack_integers(details, _runs(count)).tolist()
        ids = list(itertools.accumulate(details[: count - 1], initial=self.first_id))
        labels, levels = details[count - 1 : -count], details[-count:]
        if (
            len(details) != sum(_runs(count))
            or min(details) < 0
            or ids[-1] >= 2**63
            or max(labels) >= len(self.label_names)
            or max(levels) > 64
        ):
            raise ProtocolError("the ids, labels or audit levels of a batch are out of range")
        inputs, fidelity = codec.decode(self.codec, self.data, layout, count)
        raws, names = map(np.ndarray.tobytes, inputs), map(self.label_names.__getitem__, labels)
        drawn = [level - 1 if level else None for level in levels]
        return list(map(Sample, ids, raws, names, drawn, itertools.repeat(fidelity)))


def _runs(count: int) -> list[int]:
    return [count - 1, count, count]


class Samples(Message, frozen=True, omit_defaults=True, tag=0):
    """`release` chose them. `categories` names codes in their open columns, each once."""

    release: Count
    batches: Annotated[list[Coded], Meta(max_length=2)]
    categories: dict[Count, Label] = field(default_factory=dict)


class LateLabel(Message, frozen=True):
    """A label for a sample that is already stored. The highest revision stands."""

    id: Count
    label: Label
    revision: Count


class Labels(Message, frozen=True, tag=1):
    labels: list[LateLabel]


class Change(Message, frozen=True):
    """What to add to one tensor: `step` times coded integers."""

    name: Annotated[str, Meta(max_length=200)]
    step: Annotated[float, Meta(gt=0, le=1e6)]
    integers: bytes | Bulk


class Update(Message, frozen=True, omit_defaults=True, tag=3):
    """A private site's answer to a call: how it would change `release`.

    Its classes are the release's and then `new_classes`. By class, `samples` is how many it trained
    on, and `wrong` how many of those the release gets wrong. With no `changes`, `excuse` says why.
    One of the changes may be means of embeddings instead, of so many `groups` by class.
    """

    call: Count
    release: Number
    excuse: Problem = ""
    new_classes: Annotated[list[Label], Meta(max_length=MAX_CLASSES)] = field(default_factory=list)
    samples: Counts = field(default_factory=list)
    wrong: Counts = field(default_factory=list)
    changes: Annotated[list[Change], Meta(max_length=256)] = field(default_factory=list)
    groups: Counts = field(default_factory=list)


Parcel = Samples | Labels | Report | Update
_DECODER: msgspec.msgpack.Decoder[Parcel] = msgspec.msgpack.Decoder(Parcel)


def encode_parcel(parcel: Parcel) -> bytes:
    return msgspec.msgpack.encode(parcel)


def decode_parcel(content: bytes) -> Parcel:
    try:
        return _DECODER.decode(content)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ProtocolError(f"unreadable parcel: {error}") from error
