"""Patches: how a release travels, as its difference from a release that the site has, or from none.

Training leaves each weight on a lattice, so a tensor is its base plus a step times small integers.
A patch holds those integers, names what is to be copied from the base, and holds the rest of the
ONNX file compressed against the base. Applying one takes only arithmetic that IEEE 754 defines to
the bit, and gives the very bytes that the coordinator hashed.

A package is patches one after another, each on the result of the one before. Each begins with its
length, so packages are joined as bytes.
"""

import io
from collections.abc import Iterable, Iterator
from typing import Annotated, Literal

import msgspec
import numpy as np
import zstandard

from siftline_common.bulk_integers import Bulk, unpack_bulk
from siftline_common.compression import decompress
from siftline_common.entropy import unpack_integers
from siftline_common.errors import ProtocolError
from siftline_common.release.manifest import MAX_MODEL_BYTES
from siftline_common.schema import Array

PART_VALUES = 2**20  # a longer tensor is several parts, so that memory stays small
ADAPTIVE_VALUES = 250_000  # in all plain `Steps`, as Python decodes those one by one
_LENGTH_BYTES = 4
_DICTIONARY_END_BYTES = 2**20

Place = Annotated[int, msgspec.Meta(ge=0, le=MAX_MODEL_BYTES)]


class _Part(msgspec.Struct, frozen=True, array_like=True):
    """Bytes of the file, which follow `gap` bytes of the patch's `rest`."""

    gap: Place


class Copy(_Part, frozen=True, tag=0):
    base_offset: Place
    base_bytes: Place


class Steps(_Part, frozen=True, tag=1):
    """`rows` × `columns` float32s, whose integers are among the patch's own.

    They start from those at `base_offset`, or from zero if there is none. So do the last `grown`.
    """

    rows: Annotated[int, msgspec.Meta(gt=0, le=PART_VALUES)]
    columns: Annotated[int, msgspec.Meta(gt=0, le=PART_VALUES)]
    multiple: int  # the step is multiple × 2 ** exponent
    exponent: Annotated[int, msgspec.Meta(ge=-200, le=200)]
    base_offset: Place | None
    grown: Place

    @property
    def base_bytes(self) -> int:
        return 0 if self.base_offset is None else 4 * max(0, self.rows * self.columns - self.grown)

    def start(self, base: bytes) -> Array:
        values, count = np.zeros(self.rows * self.columns), self.base_bytes // 4
        values[:count] = np.frombuffer(base, "<f4", count, self.base_offset or 0)
        return values


class BulkSteps(Steps, frozen=True, tag=3):
    """The same, with its integers in it."""

    bulk: Bulk


class Planes(_Part, frozen=True, tag=2):
    """Values of `width` bytes under Zstandard: the first byte of each, then the second…"""

    width: Annotated[int, msgspec.Meta(gt=0, le=8)]
    data: memoryview


Part = Copy | Steps | Planes | BulkSteps


class Patch(msgspec.Struct, frozen=True, array_like=True):
    format: Literal[2]
    parts: list[Part]
    integers: bytes
    rest: bytes

    def encode(self) -> bytes:
        content = msgspec.msgpack.encode(self)
        return len(content).to_bytes(_LENGTH_BYTES, "little") + content


def run_sizes(parts: Iterable[Part]) -> Array:
    """Of the patch's own integers."""
    own = [part for part in parts if type(part) is Steps]
    if sum(part.rows * part.columns for part in own) > ADAPTIVE_VALUES:
        raise ProtocolError("a patch holds more integers than it may")
    return np.repeat([p.columns for p in own], [p.rows for p in own] if own else 0).astype(np.int64)


@np.errstate(over="ignore", invalid="ignore")
def stepped(start: Array, integers: Array, multiple: int, exponent: int) -> bytes:
    return bytes((start + integers * (multiple * 2.0**exponent)).astype("<f4").tobytes())


def dictionary(base: bytes, parts: Iterable[Part]) -> zstandard.ZstdCompressionDict | None:
    """The base less what the parts use, which would only crowd the rest out of zstd's window."""
    used = sorted((p.base_offset or 0, p.base_bytes) for p in parts if not isinstance(p, Planes))
    kept, position = [], 0
    for offset, size in [*used, (len(base), 0)]:
        kept.append(memoryview(base)[position:offset])
        position = max(position, offset + size)
    content = b"".join(kept)
    if len(content) > 2 * _DICTIONARY_END_BYTES:  # the nodes come first, and the manifest last
        content = content[:_DICTIONARY_END_BYTES] + content[-_DICTIONARY_END_BYTES:]
    kind = zstandard.DICT_TYPE_RAWCONTENT
    return zstandard.ZstdCompressionDict(content, kind) if content else None


def apply_package(base: bytes, package: bytes | memoryview) -> bytes:
    """`base` is empty for a whole model. The caller checks the result's hash."""
    for patch in patches_in(package):
        base = apply_patch(base, patch)
    return base


def patches_in(package: bytes | memoryview) -> Iterator[memoryview]:
    left = memoryview(package)
    while left:
        end = _LENGTH_BYTES + int.from_bytes(left[:_LENGTH_BYTES], "little")
        yield left[:end]
        left = left[end:]


def apply_patch(base: bytes, content: bytes | memoryview) -> bytes:
    model = io.BytesIO()
    try:
        for piece in _pieces(base, msgspec.msgpack.decode(content[_LENGTH_BYTES:], type=Patch)):
            if model.tell() + len(piece) > MAX_MODEL_BYTES:
                raise ProtocolError("a patch makes a model that is over the limit")
            model.write(piece)
    except (ValueError, RecursionError) as error:  # also what msgspec raises
        raise ProtocolError(f"unreadable patch: {error}") from error
    return model.getvalue()


def _pieces(base: bytes, patch: Patch) -> Iterator[bytes | memoryview]:
    rest = memoryview(decompress(patch.rest, MAX_MODEL_BYTES, dictionary(base, patch.parts)))
    sizes = run_sizes(patch.parts)
    own = unpack_integers(patch.integers, sizes) if len(sizes) else sizes
    for part in patch.parts:
        yield rest[: part.gap]
        rest = rest[part.gap :]
        match part:
            case Copy():
                yield memoryview(base)[part.base_offset :][: part.base_bytes]
            case Planes():
                planes = np.frombuffer(decompress(part.data, part.width * PART_VALUES), np.uint8)
                yield np.stack(list(planes.reshape(part.width, -1)), axis=1).tobytes()
            case Steps():
                if (count := part.rows * part.columns) > PART_VALUES:
                    raise ProtocolError("a part of a patch is larger than it may be")
                if isinstance(part, BulkSteps):
                    integers = unpack_bulk(part.bulk, count)
                else:
                    integers, own = own[:count], own[count:]
                yield stepped(part.start(base), integers, part.multiple, part.exponent)
    yield rest
