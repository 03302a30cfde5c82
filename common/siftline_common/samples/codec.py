"""Coding a batch of prepared samples for the link, at a named fidelity."""

from typing import Protocol

import numpy as np

from siftline_common.errors import ProtocolError
from siftline_common.samples.array_codecs import Packed, Steps
from siftline_common.samples.clip_codecs import Film, Stills
from siftline_common.samples.image_codecs import Levels, Sheet
from siftline_common.samples.sparse_codecs import Pairs, Postings
from siftline_common.schema import Array, Layout
from siftline_common.site_settings import LOSSLESS

_MOST_ERROR = 0.5  # of an image's own contrast


class Codec(Protocol):
    def most(self, layout: Layout) -> int:
        """The largest batch that it takes: 0 if it is not for such samples."""

    def encode(self, inputs: Array, layout: Layout) -> bytes | None:
        """None if it cannot code these values."""

    def decode(self, data: bytes, layout: Layout, count: int) -> Array: ...


# A codec's number on the wire is its position here, so new ones go at the end.
CODECS: list[tuple[str, Codec]] = [
    (LOSSLESS, Packed()),
    (LOSSLESS, Sheet()),
    (LOSSLESS, Steps()),
    *((f"{levels} levels", Levels(levels)) for levels in (8, 4, 3, 2)),
    *((f"AVIF {quality}", Sheet(quality)) for quality in (85, 70, 55, 40)),
    *((f"steps of 1/{2**bits}", Steps(bits)) for bits in (8, 6, 4, 2)),
    (LOSSLESS, Stills(Sheet())),
    (LOSSLESS, Stills(Sheet(), changes=True)),
    (LOSSLESS, Stills(Packed(), changes=True)),
    *((f"{levels} levels", Stills(Levels(levels))) for levels in (8, 4, 3, 2)),
    *((f"AVIF {quality}", Film(quality)) for quality in (85, 70, 55, 40)),
    (LOSSLESS, Pairs()),
    (LOSSLESS, Postings()),
]


def fidelities(layout: Layout) -> list[str]:
    """Those that such samples can travel at."""
    return list(dict.fromkeys(name for name, codec in CODECS if codec.most(layout)))


def largest_batch(layout: Layout, fidelity: str) -> int:
    """0 for a fidelity that is unknown here, or not for such samples."""
    most = max((codec.most(layout) for name, codec in CODECS if name == fidelity), default=0)
    return min(most, Packed().most(layout) or most)


def encode(
    inputs: Array, layout: Layout, fidelity: str = LOSSLESS, leeway: float = 0
) -> tuple[int, bytes]:
    """The number of the codec that does best, and its data. A lossless one wins a tie.

    Codec 0 decodes ten times as fast as any other, and wins if it is larger by only `leeway`.
    """
    coded = [
        (number, data)
        for number, (name, codec) in enumerate(CODECS)
        if name in (LOSSLESS, fidelity) and len(inputs) <= codec.most(layout)
        if (data := codec.encode(inputs, layout)) is not None
    ]
    return min(coded, key=lambda pair: len(pair[1]) * (1 + leeway * bool(pair[0])))


def decode(number: int, data: bytes, layout: Layout, count: int) -> tuple[Array, str]:
    """The samples, and their fidelity."""
    if not 0 <= number < len(CODECS):
        raise ProtocolError(f"codec {number} is unknown")
    fidelity, codec = CODECS[number]
    if count > min(codec.most(layout), largest_batch(layout, LOSSLESS)):
        raise ProtocolError(f"codec {number} does not take {count} of this project's samples")
    inputs = codec.decode(data, layout, count)
    if inputs.dtype == np.float32 and np.isinf(inputs).any():
        raise ProtocolError("a sample holds an infinite value")
    return inputs, fidelity


def spoiled(inputs: Array, decoded: Array) -> Array:
    """Which images or clips coding has ruined: a dark one rounded to black, say.

    A fidelity is chosen on past samples, and new ones may be nothing like them. Numbers need no
    such check, as their steps follow each batch.
    """
    if inputs.dtype != np.uint8:
        return np.zeros(len(inputs), bool)
    pixels = inputs.reshape(len(inputs), -1).astype(np.float32)
    errors = pixels - decoded.reshape(pixels.shape)
    return np.asarray(np.sqrt((errors**2).mean(axis=1)) > _MOST_ERROR * pixels.std(axis=1))
