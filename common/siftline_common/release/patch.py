"""Patches: how a release travels, as its difference from a release that the site has, or from none.

Training leaves each weight on a lattice, so a tensor is its base plus a step times small integers.
A patch holds those integers, and the rest of the ONNX file compressed against the base. Applying
one takes only exact arithmetic, and gives the very bytes that the coordinator hashed.
"""

import functools
from typing import Annotated, Literal

import msgspec
import numpy as np
import zstandard

from siftline_common.compression import decompress
from siftline_common.entropy import unpack_integers
from siftline_common.errors import ProtocolError
from siftline_common.release.manifest import MAX_MODEL_BYTES
from siftline_common.schema import Array

Place = Annotated[int, msgspec.Meta(ge=0, le=MAX_MODEL_BYTES)]


class Tensor(msgspec.Struct, frozen=True, array_like=True):
    """`rows` × `columns` float32s, which follow `gap` bytes of the rest of the file.

    The first `base_count` start from those at `base_offset` in the base, and the others from zero.
    """

    gap: Place
    rows: Place
    columns: Place
    base_offset: Place
    base_count: Place
    multiple: int  # the step is multiple × 2 ** exponent
    exponent: Annotated[int, msgspec.Meta(ge=-200, le=200)]

    def start(self, base: bytes) -> Array:
        values = np.zeros(self.rows * self.columns)
        values[: self.base_count] = np.frombuffer(base, "<f4", self.base_count, self.base_offset)
        return values


class Patch(msgspec.Struct, frozen=True, array_like=True):
    format: Literal[1]
    tensors: list[Tensor]
    integers: bytes
    rest: bytes


def run_sizes(tensors: list[Tensor]) -> Array:
    return np.repeat([t.columns for t in tensors], [t.rows for t in tensors]).astype(np.int64)


def dictionary(base: bytes, tensors: list[Tensor]) -> zstandard.ZstdCompressionDict | None:
    """The base without the tensors, whose bytes would only crowd the rest out of zstd's window."""
    kept = np.ones(len(base), bool)
    for tensor in tensors:
        kept[tensor.base_offset : tensor.base_offset + 4 * tensor.base_count] = False
    content = np.frombuffer(base, np.uint8)[kept].tobytes()
    return zstandard.ZstdCompressionDict(content, zstandard.DICT_TYPE_RAWCONTENT) if base else None


def extended(package: bytes | None, patch: bytes) -> bytes:
    """A package is a list of patches, each on the result of the one before."""
    return msgspec.msgpack.encode([*(_patches(package) if package else []), patch])


def apply_package(base: bytes, package: bytes) -> bytes:
    return functools.reduce(apply_patch, _patches(package), base)


def _patches(package: bytes) -> list[bytes]:
    try:
        return msgspec.msgpack.decode(package, type=list[bytes])
    except msgspec.DecodeError as error:
        raise ProtocolError(f"unreadable package: {error}") from error


def apply_patch(base: bytes, content: bytes) -> bytes:
    """`base` is empty for a patch that holds a whole model. The caller checks the result's hash."""
    try:
        patch = msgspec.msgpack.decode(content, type=Patch)
        if sum(4 * t.rows * max(t.columns, 1) for t in patch.tensors) > MAX_MODEL_BYTES:
            raise ProtocolError("a patch makes a model that is over the limit")
        rest = decompress(patch.rest, MAX_MODEL_BYTES, dictionary(base, patch.tensors))
        integers = (
            unpack_integers(patch.integers, run_sizes(patch.tensors))
            if patch.tensors
            else np.zeros(0)
        )
        parts, position = [], 0
        for tensor in patch.tensors:
            steps, integers = np.split(integers, [tensor.rows * tensor.columns])
            values = tensor.start(base) + np.ldexp(steps * float(tensor.multiple), tensor.exponent)
            parts += [rest[position : position + tensor.gap], values.astype("<f4").tobytes()]
            position += tensor.gap
    except ValueError as error:  # also what msgspec raises
        raise ProtocolError(f"unreadable patch: {error}") from error
    return b"".join([*parts, rest[position:]])
