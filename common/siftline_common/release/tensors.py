"""Where the tensors lie in an ONNX file.

This reads Protocol Buffers' framing itself. The onnx library tells no offsets, copies every tensor,
and is not installed at sites.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

# By kind of message, the fields that may lead to a tensor. The numbers are those of onnx.proto.
_WAYS = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
}
_DIMS, _TYPE, _FLOAT_DATA, _NAME, _RAW_DATA = 1, 2, 4, 8, 9
_VARINT_DATA = 5, 7  # int32_data and int64_data
_FLOAT = 1
_WIDTHS = {_FLOAT: 4, 4: 2, 5: 2, 6: 4, 7: 8, 10: 2, 11: 8, 16: 2}  # the others take a byte
_LEAST_NODE_BYTES = 1024  # a smaller one holds no constant that matters


class Tensor(NamedTuple):
    """`width` is the bytes of one value."""

    name: bytes
    shape: tuple[int, ...]
    offset: int
    size_bytes: int
    width: int
    is_float32: bool


def tensors_in(model: bytes) -> list[Tensor]:
    """Initializers and large constants, in order, as far as the file can be read."""
    found: list[Tensor] = []
    with suppress(IndexError, RecursionError):
        found += _search(model, "model", 0, len(model))
    return found


def _search(model: bytes, kind: str, begin: int, end: int) -> Iterator[Tensor]:
    for number, value, stop in _fields(model, begin, end):
        inner = _WAYS[kind].get(number) if stop else None
        if inner == "tensor":
            yield from _tensor(model, value, stop)
        elif inner and (inner != "node" or stop - value >= _LEAST_NODE_BYTES):
            yield from _search(model, inner, value, stop)


def _tensor(model: bytes, begin: int, end: int) -> Iterator[Tensor]:
    fields = list(_fields(model, begin, end))
    shape = tuple(value for number, value, stop in fields if number == _DIMS and not stop)
    kind = next((value for number, value, _ in fields if number == _TYPE), 0)
    name = b"".join(model[value:stop] for number, value, stop in fields if number == _NAME)
    for number, value, stop in fields:
        if stop > value and number in (_RAW_DATA, _FLOAT_DATA, *_VARINT_DATA):
            width = 1 if number in _VARINT_DATA else _WIDTHS.get(kind, 1)
            width = 1 if (stop - value) % width else width
            yield Tensor(name, shape, value, stop - value, width, kind == _FLOAT and width == 4)


def _fields(model: bytes, position: int, end: int) -> Iterator[tuple[int, int, int]]:
    """Each field's number; then where its content begins and ends, or its integer and 0."""
    while position < end:
        key, position = _varint(model, position)
        if key & 1:  # 32 or 64 bits
            position += 4 if key & 4 else 8
            continue
        value, position = _varint(model, position)
        if not key & 2:
            yield key >> 3, value, 0
        elif (position := position + value) <= end:
            yield key >> 3, position - value, position


def _varint(model: bytes, position: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte, position = model[position], position + 1
        value |= (byte & 127) << shift
        if byte < 128:
            break
    return value, position
