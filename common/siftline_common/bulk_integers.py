"""Millions of small integers, near their entropy and at the speed of NumPy.

`entropy` takes a turn of a Python loop for each integer. Here, several share a byte, and the bytes
get Huffman codes, so that the rounding of a code's length to whole bits is shared too.

Each integer is folded to 0, −1, 1, −2… = 0, 1, 2, 3…, and its lowest bits are set aside, as they
are near uniform. What is left goes through stages. A stage holds the value up to its largest, and
only those that reach that go on to the next, with the remainder.
"""

import zlib
from typing import Annotated

import msgspec
import numpy as np

from siftline_common.errors import ProtocolError
from siftline_common.schema import Array

_STAGE_BITS = 2, 2, 4, 8, 32


class Bulk(msgspec.Struct, frozen=True, array_like=True):
    low_bits: Annotated[list[bytes], msgspec.Meta(max_length=31)]  # a plane each, the lowest first
    stages: list[bytes]


def pack_bulk(values: Array) -> Bulk:
    """One or more integers, of magnitude below 2**30.

    >>> values = np.array([0, 1, -1, 0, 2**29, -77])
    >>> unpack_bulk(pack_bulk(values), 6).tolist() == values.tolist()
    True
    """
    values = values.astype(np.int32)
    folded = (values << 1) ^ (values >> 31)
    typical = int(np.median(folded[:: 1 + len(folded) // 1000]))
    shift = max(0, typical.bit_length() - 2)
    low_bits, stages = [_deflate(folded >> bit & 1, 1) for bit in range(shift)], []
    left = folded >> shift
    for bits in _STAGE_BITS:
        stages.append(_deflate(np.minimum(left, _largest(bits)), bits))
        left = left[left >= _largest(bits)] - _largest(bits)
    return Bulk(low_bits, stages)


def unpack_bulk(bulk: Bulk, count: int) -> Array:
    if len(bulk.stages) != len(_STAGE_BITS):
        raise ProtocolError("coded data is damaged")
    folded = _inflate(bulk.stages[0], count, _STAGE_BITS[0]).astype(np.int32)
    places = np.flatnonzero(folded == _largest(_STAGE_BITS[0]))
    for stage, bits in zip(bulk.stages[1:], _STAGE_BITS[1:], strict=True):
        more = _inflate(stage, len(places), bits)
        folded[places] += more
        places = places[more == _largest(bits)]
    for plane in reversed(bulk.low_bits):
        folded <<= 1
        folded |= _inflate(plane, count, 1)
    return (folded >> 1) ^ -(folded & 1)


def _largest(bits: int) -> int:
    return (1 << min(bits, 31)) - 1


def _deflate(symbols: Array, bits: int) -> bytes:
    if bits > 8:
        packed = symbols.astype("<i4")
    else:
        each = 8 // bits
        groups = np.pad(symbols.astype(np.uint8), (0, -len(symbols) % each)).reshape(-1, each)
        packed = np.zeros(len(groups), np.uint8)
        for place in range(each):
            packed |= groups[:, place] << place * bits
    # A search for repeats would find only chance ones. Runs matter where few weights changed.
    deflater = zlib.compressobj(wbits=-15, memLevel=9, strategy=zlib.Z_RLE)
    return deflater.compress(packed.tobytes()) + deflater.flush()


def _inflate(data: bytes, count: int, bits: int) -> Array:
    size = -(-count * bits // 8)
    try:
        packed = zlib.decompressobj(wbits=-15).decompress(data, size + 1)
    except zlib.error as error:
        raise ProtocolError(f"coded data is damaged: {error}") from error
    if len(packed) != size:
        raise ProtocolError("coded data has the wrong length")
    if bits > 8:
        return np.frombuffer(packed, "<i4")
    symbols = (np.arange(256)[:, None] >> np.arange(0, 8, bits) & _largest(bits)).astype(np.uint8)
    return symbols.take(np.frombuffer(packed, np.uint8), axis=0).ravel()[:count]
