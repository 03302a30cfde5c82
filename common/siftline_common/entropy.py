"""Adaptive entropy coding, by asymmetric numeral systems (rANS).

General compressors look for repeats, and need kilobytes to learn anything. A parcel on a thin link
is a few hundred bytes of pixels or small integers, where a model of the next symbol does about
twice as well.

A model is a table of counts, contexts × symbols, which both sides update alike after each wave of
symbols. `Encoder` and `Decoder` have the same methods, so one function describes a format for both:
it passes the symbols if it has them, and goes on with those that come back. All arithmetic is on
integers, so every machine agrees.
"""

import functools
from bisect import bisect_right
from collections.abc import Sequence

import numpy as np

from siftline_common.errors import ProtocolError
from siftline_common.schema import Array

ONE = 64  # what one symbol adds to its count; priors may be fractions of it
_BITS = 16
_TOTAL = 1 << _BITS
_LOW = 1 << 24  # the state stays from here to 256 times this
_FEW_CONTEXTS = 8  # it costs less to prepare this many than to find which occur
_TOO_SHORT = "coded data ends too soon"


def _bounds(counts: Array) -> Array:
    """For each row, where each symbol's slots begin, and the end. Each gets one at least."""
    running = np.zeros((len(counts), counts.shape[1] + 1), np.int64)
    np.cumsum(counts, axis=1, out=running[:, 1:])
    spare = _TOTAL - counts.shape[1]
    return np.asarray(running * spare // running[:, -1:] + np.arange(running.shape[1]))


class Encoder:
    def __init__(self) -> None:
        self._starts: list[int] = []
        self._widths: list[int] = []

    def symbols(self, counts: Array, contexts: Array, symbols: Array) -> Array:
        bounds = _bounds(counts)
        starts = bounds[contexts, symbols]
        self._starts += starts.tolist()
        self._widths += (bounds[contexts, symbols + 1] - starts).tolist()
        np.add.at(counts, (contexts, symbols), ONE)
        return symbols

    def bits(self, lengths: Array, values: Array) -> Array:
        """Values of up to 16 bits each, as they are."""
        self._starts += (values << (_BITS - lengths)).tolist()
        self._widths += (_TOTAL >> lengths).tolist()
        return values

    def finish(self) -> bytes:
        state, out = _LOW, bytearray()
        for start, width in zip(reversed(self._starts), reversed(self._widths), strict=True):
            while state >= width << 16:
                out.append(state & 255)
                state >>= 8
            state = (state // width << _BITS) + state % width + start
        return state.to_bytes(4, "big") + out[::-1]


class Decoder:
    def __init__(self, data: bytes) -> None:
        self._state = int.from_bytes(data[:4], "big")
        self._bytes = iter(data[4:])

    def symbols(self, counts: Array, contexts: Array, symbols: Array) -> Array:
        used, positions = counts, contexts
        if len(counts) > _FEW_CONTEXTS:
            present, positions = np.unique(contexts, return_inverse=True)
            used = counts[present]
        state, found, following = self._state, [], self._bytes.__next__
        try:
            for row in map(_bounds(used).tolist().__getitem__, positions.tolist()):
                slot = state & 0xFFFF
                after = bisect_right(row, slot)
                start = row[after - 1]
                state = (row[after] - start) * (state >> 16) + slot - start
                while state < _LOW:
                    state = state << 8 | following()
                found.append(after)
        except StopIteration:
            raise ProtocolError(_TOO_SHORT) from None
        self._state, symbols = state, np.array(found, np.int64) - 1
        np.add.at(counts, (contexts, symbols), ONE)
        return symbols

    def bits(self, lengths: Array, values: Array) -> Array:
        state, found, following = self._state, [], self._bytes.__next__
        try:
            for spare in (_BITS - lengths).tolist():
                found.append((state & 0xFFFF) >> spare)
                state = state >> 16 << spare | state & (1 << spare) - 1
                while state < _LOW:
                    state = state << 8 | following()
        except StopIteration:
            raise ProtocolError(_TOO_SHORT) from None
        self._state = state
        return np.array(found, np.int64)

    def finish(self) -> None:
        if self._state != _LOW or next(self._bytes, None) is not None:
            raise ProtocolError("coded data is damaged")


Coder = Encoder | Decoder

# An integer is folded to 0, −1, 1, −2… = 0, 1, 2, 3…, and falls in a bin. Bins up to 16 hold one
# value each; above that there are two for each power of two, and plain bits give the place in it.
_BIN_BITS = np.array([0] * 16 + [bits for bits in range(3, 62) for _ in range(2)])
_BIN_STARTS = np.concatenate([[0], np.cumsum(1 << _BIN_BITS[:-1])])
_SCALES = 64
_LONGEST_WAVE = 4096


@functools.cache
def _prior() -> Array:
    """For each scale, counts that fall off like Student's t, and weigh about 24 symbols."""
    rows = []
    for scale in range(_SCALES):
        spread = 1 << scale  # in quarters
        middles = [
            4 * int(s) + 2 * ((1 << int(b)) - 1)
            for s, b in zip(_BIN_STARTS, _BIN_BITS, strict=True)
        ]
        weights = [
            (1 << int(bits) + 400) // (spread**2 + middle**2) ** 2
            for middle, bits in zip(middles, _BIN_BITS, strict=True)
        ]
        rows.append([24 * ONE * weight // sum(weights) for weight in weights])
    return np.array(rows, np.int64)


def code_integers(coder: Coder, values: Array, sizes: Sequence[int] | Array) -> Array:
    """Integers of magnitude below 2**62, in runs of `sizes`. Each run gets a scale of its own."""
    folded = (values << 1) ^ (values >> 63)
    runs = np.repeat(np.arange(len(sizes)), sizes)
    lengths = np.bincount(runs, np.log2(folded + 0.25) + 3, len(sizes)) / np.maximum(sizes, 1)
    scales = np.minimum(lengths.round(), _SCALES - 1).astype(np.int64)
    scales = _code_waves(coder, np.full((1, _SCALES), ONE // 8), np.zeros_like(scales), scales)
    bins = np.searchsorted(_BIN_STARTS, folded, "right") - 1
    used, contexts = np.unique(scales, return_inverse=True)
    bins = _code_waves(coder, _prior()[used], contexts[runs], bins)

    known, folded = folded - _BIN_STARTS[bins], _BIN_STARTS[bins]
    for shift in range(0, 64, _BITS):
        rows = np.flatnonzero(_BIN_BITS[bins] > shift)
        if len(rows) == 0:
            break
        lengths = np.minimum(_BIN_BITS[bins[rows]] - shift, _BITS)
        folded[rows] += coder.bits(lengths, known[rows] >> shift & (_TOTAL - 1)) << shift
    return np.asarray((folded >> 1) ^ -(folded & 1))


def _code_waves(coder: Coder, counts: Array, contexts: Array, symbols: Array) -> Array:
    """The waves grow, because the model learns most from the first symbols."""
    symbols, start = symbols.copy(), 0
    while start < len(symbols):
        wave = slice(start, start + min(start + 4, _LONGEST_WAVE))
        symbols[wave] = coder.symbols(counts, contexts[wave], symbols[wave])
        start = wave.stop
    return symbols


def pack_integers(values: Array, sizes: Sequence[int] | Array) -> bytes:
    """
    >>> values = np.array([0, 1, -1, 0, 2**40, -77])
    >>> unpack_integers(pack_integers(values, [4, 2]), [4, 2]).tolist() == values.tolist()
    True
    """
    encoder = Encoder()
    code_integers(encoder, values.astype(np.int64), sizes)
    return encoder.finish()


def unpack_integers(data: bytes, sizes: Sequence[int] | Array) -> Array:
    decoder = Decoder(data)
    values = code_integers(decoder, np.zeros(int(np.sum(sizes)), np.int64), sizes)
    decoder.finish()
    return values
