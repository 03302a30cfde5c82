"""JSON from a caller, within limits."""

import json
import math
import re
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np

from siftline_common.errors import InputError
from siftline_common.schema import Array

MAX_VALUES = 2_000_000  # each takes some 60 bytes of memory, however short its text
MAX_DEPTH = 8
_JSON = re.compile(rb"(?:\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\0]*[\[{]")
_NESTED = re.compile(rb"\s*\[\s*\[")
_LARGE_BYTES = 2000
_NOT_STRUCTURE = b"0123456789.-+eE \t\r\n"


def _json_type(depth: int) -> Any:
    scalar = bool | int | float | str | None
    if depth == 0:
        return scalar
    inner = _json_type(depth - 1)
    return scalar | list[inner] | dict[str, inner]  # type: ignore[valid-type]


_DECODER = msgspec.json.Decoder(_json_type(MAX_DEPTH))


class TooLargeError(InputError):
    """Past a stated limit."""


def is_json(body: bytes) -> bool:
    """By content, as curl and MQTT clients often name no type, or the wrong one."""
    return _JSON.match(body) is not None


def parse_json(body: bytes, array_keys: tuple[str, ...] = ()) -> Any:
    """With `array_keys`, a large block of numbers under one of them, or alone, becomes an array."""
    if len(body) > MAX_VALUES and sum(map(body.count, b",[{")) > MAX_VALUES:
        raise TooLargeError(
            f"the JSON has over {MAX_VALUES:,} values; send less, or images as files"
        )
    if array_keys and len(body) > _LARGE_BYTES:
        with suppress(ValueError, RecursionError, msgspec.DecodeError):  # named below
            if _NESTED.match(body):
                return _numbers(bytes(msgspec.json.decode(body, type=msgspec.Raw)))
            fields = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
            return {
                key: (_numbers if key in array_keys else _DECODER.decode)(bytes(text))
                for key, text in fields.items()
            }
    try:
        try:
            return _DECODER.decode(body)
        except (msgspec.DecodeError, UnicodeDecodeError):
            # Python writes NaN, and Windows a byte-order mark. The slower parser takes both.
            return msgspec.convert(_leniently(body), _DECODER.type)
    except (msgspec.ValidationError, RecursionError):
        raise InputError(f"the JSON is nested more than {MAX_DEPTH} deep") from None
    except ValueError as error:
        raise InputError(f"the JSON is malformed: {error}") from None


def _leniently(body: bytes) -> Any:
    """JSON lines come out as a list."""
    try:
        return json.loads(body)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data" or error.lineno == 1:
            raise
        lines = error.doc.split("\n")
    values = []
    for number, line in enumerate(lines, 1):
        try:
            values += [json.loads(line)] if line.strip() else []
        except json.JSONDecodeError as error:
            raise ValueError(f"{error.msg}: line {number} column {error.colno}") from None
    return values


def _numbers(text: bytes) -> Array | Any:
    """Of valid JSON. A Python list for each pixel would cost many times the prediction.

    >>> _numbers(b"[[[1, 2], [3, 4]]]").shape, _numbers(b"[[1], [2, 3]]")
    ((1, 2, 2), [[1], [2, 3]])
    """
    structure = text.translate(None, _NOT_STRUCTURE) if _NESTED.match(text) else b""
    depth = len(structure) - len(structure.lstrip(b"["))
    shape: list[int] = []
    expected = b""
    for level in range(1, min(depth, MAX_DEPTH - 1) + 1):
        # The first list of this level: an opening bracket, then each item and the mark after it.
        length = structure.find(b"]" * level) + level - (depth - level)
        shape.insert(0, max(1, (length - 1) // (len(expected) + 1)))
        expected = b"[%b]" % b",".join([expected] * shape[0])
    if not shape or structure != expected:
        return _DECODER.decode(text)
    values = msgspec.json.decode(b"[%b]" % text.translate(None, b"[]"))
    if len(values) != math.prod(shape):
        return _DECODER.decode(text)
    try:
        return np.frombuffer(bytes(values), np.uint8).reshape(shape)
    except (TypeError, ValueError):
        return np.array(values).reshape(shape)
