"""Making the patch that turns one release into another. `release.patch` describes the format."""

import math
import zlib
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import zstandard
from msgspec.structs import asdict, replace

from siftline_common.bulk_integers import pack_bulk
from siftline_common.entropy import pack_integers
from siftline_common.errors import ReleaseError
from siftline_common.release.patch import (
    ADAPTIVE_VALUES,
    PART_VALUES,
    BulkSteps,
    Copy,
    Part,
    Patch,
    Planes,
    Steps,
    apply_patch,
    dictionary,
    run_sizes,
    stepped,
)
from siftline_common.release.tensors import Tensor, tensors_in
from siftline_common.schema import Array

_LATTICE_BITS = 24
_BASELESS_BULK_BITS = 16  # beyond this, planes are smaller: the floats may have been float16
_PROBED = 256
_SHORTEST_RUN = 32  # a row shorter than this does not pay for a scale of its own
_LEAST_PART_BYTES = 4096  # of a copy or planes; less is left to zstd, which can find it in the base
_SLOW_REST_BYTES = 2**20  # the most that gets zstd's best and slowest level


class _Placed(NamedTuple):
    """A part that gives `model[begin:end]`. `integers` are its share of the patch's own."""

    begin: int
    end: int
    part: Part
    integers: Array | None = None


def make_patch(base: bytes | None, model: bytes) -> bytes:
    """A tensor that is off any lattice travels as plain bytes, so any two ONNX files will do."""
    base = base or b""
    parts, integers, gaps, position = [], [], [], 0
    for placed in _widened(base, model, _place(base, model)):
        parts.append(replace(placed.part, gap=placed.begin - position))
        integers += [] if placed.integers is None else [placed.integers]
        gaps.append(model[position : placed.begin])
        position = placed.end
    rest = b"".join([*gaps, model[position:]])
    level = 19 if len(rest) <= _SLOW_REST_BYTES else 9
    patch = Patch(
        2,
        parts,
        pack_integers(np.concatenate(integers), run_sizes(parts)) if integers else b"",
        zstandard.ZstdCompressor(level, dictionary(base, parts)).compress(rest),
    ).encode()
    if apply_patch(base, patch) != model:
        raise ReleaseError("a patch does not give back the release that it was made from")
    return patch


def _content(model: bytes, tensor: Tensor) -> memoryview:
    return memoryview(model)[tensor.offset : tensor.offset + tensor.size_bytes]


def _place(base: bytes, model: bytes) -> list[_Placed]:
    earlier = tensors_in(base)
    by_name = {tensor.name: tensor for tensor in earlier}
    by_content = {zlib.crc32(_content(base, tensor)): tensor for tensor in earlier}
    placed, changed = [], []
    for tensor in tensors_in(model):
        content = _content(model, tensor)
        for like in filter(None, (by_name.get(tensor.name), by_content.get(zlib.crc32(content)))):
            if base.startswith(content, like.offset):
                if len(content) >= _LEAST_PART_BYTES:
                    copy = Copy(0, like.offset, len(content))
                    placed.append(_Placed(tensor.offset, tensor.offset + len(content), copy))
                break
        else:
            changed.append(tensor)
    # The adaptive coder is the better and the slower, and gains most on small tensors.
    changed.sort(key=lambda tensor: tensor.size_bytes)
    totals = accumulate(tensor.size_bytes // 4 for tensor in changed)
    for tensor, total in zip(changed, totals, strict=True):
        old = by_name.get(tensor.name)
        placed += _changed(base, model, old, tensor, bulk=total > ADAPTIVE_VALUES)
    return sorted(placed, key=lambda each: each.begin)


def _changed(
    base: bytes, model: bytes, old: Tensor | None, tensor: Tensor, *, bulk: bool
) -> Iterator[_Placed]:
    if old and not (
        old.is_float32 and old.shape[1:] == tensor.shape[1:] and old.size_bytes <= tensor.size_bytes
    ):
        old = None
    for skipped in range(0, tensor.size_bytes, tensor.width * PART_VALUES):
        content = _content(model, tensor)[skipped:][: tensor.width * PART_VALUES]
        begin, end = tensor.offset + skipped, tensor.offset + skipped + len(content)
        found = None
        if tensor.is_float32:
            values, columns = np.frombuffer(content, "<f4"), math.prod(tensor.shape[1:])
            if bulk or columns < _SHORTEST_RUN or len(values) % columns:
                columns = len(values)
            tries = [Steps(0, len(values) // columns, columns, 1, 0, None, 0)]
            if old and skipped < old.size_bytes:
                grown = max(0, skipped + len(content) - old.size_bytes) // 4
                tries.append(replace(tries[0], base_offset=old.offset + skipped, grown=grown))
            coded = [each for steps in tries if (each := _on_lattice(steps, base, values, bulk))]
            found = min(coded, key=lambda each: _rough_bits(each[1]), default=None)
        if found and bulk:
            yield _Placed(begin, end, BulkSteps(**asdict(found[0]), bulk=pack_bulk(found[1])))
        elif found:
            yield _Placed(begin, end, *found)
        elif len(content) >= _LEAST_PART_BYTES:
            planes = np.frombuffer(content, np.uint8).reshape(-1, tensor.width).T
            data = memoryview(zstandard.compress(planes.tobytes(), level=1))
            yield _Placed(begin, end, Planes(0, tensor.width, data))


def _rough_bits(integers: Array) -> float:
    return float(np.log2(1 + 2 * np.abs(integers[:: 1 + len(integers) // 2**16])).sum())


def _on_lattice(steps: Steps, base: bytes, values: Array, bulk: bool) -> tuple[Steps, Array] | None:
    """The part with its step, and the integers, if those give `values` bit for bit."""
    start = steps.start(base)
    with np.errstate(invalid="ignore"):
        change = values - start
    if not math.isfinite(largest := max(change.max(), -change.min())):
        return None
    # Off the lattice, a base plus a step is rounded to float32, which blurs the change. So the
    # unit is the coarsest power of two that gives the values back, tried on a few of them first.
    few = np.append(np.flatnonzero(change[: _PROBED**2])[:_PROBED], change.argmax())
    top = math.frexp(largest)[1]
    bits = _BASELESS_BULK_BITS if bulk and not steps.base_bytes else _LATTICE_BITS
    for exponent in range(top, top - bits - 1, -1):
        for places in (few, slice(None)):
            units = np.rint(change[places] * 2.0**-exponent).astype(np.int32)
            if stepped(start[places], units, 1, exponent) != values[places].tobytes():
                break
        else:
            divisor = max(1, int(np.gcd.reduce(units[few])))
            if (units // divisor * divisor != units).any():
                divisor = int(np.gcd.reduce(units))
            return replace(steps, multiple=divisor, exponent=exponent), units // divisor
    return None


def _widened(base: bytes, model: bytes, placed: list[_Placed]) -> list[_Placed]:
    """Each copy reaches back as far as the files agree, so a frozen backbone is one part."""
    old, new = np.frombuffer(base, np.uint8), np.frombuffer(model, np.uint8)
    result: list[_Placed] = []
    for each in placed:
        if isinstance(each.part, Copy):
            last, source = result[-1] if result else None, each.part.base_offset
            room = min(each.begin - (last.end if last else 0), source)
            unlike = np.flatnonzero(old[source - room : source] != new[each.begin - room :][:room])
            begin = each.begin - (room - 1 - int(unlike[-1]) if len(unlike) else room)
            source -= each.begin - begin
            if (
                last
                and isinstance(last.part, Copy)
                and (last.end, last.part.base_offset + last.part.base_bytes) == (begin, source)
            ):
                begin, source = result.pop().begin, last.part.base_offset
            each = _Placed(begin, each.end, Copy(0, source, each.end - begin))
        result.append(each)
    return result
