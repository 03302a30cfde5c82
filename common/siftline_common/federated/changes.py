"""Changes to a model's tensors, rounded and coded to fit a number of bytes."""

import math
from collections.abc import Mapping, Sequence

import msgspec
import numpy as np

from siftline_common.bulk_integers import Bulk, pack_bulk, unpack_bulk
from siftline_common.entropy import pack_integers, unpack_integers
from siftline_common.errors import ProtocolError
from siftline_common.protocol.parcels import Change
from siftline_common.schema import Array

Tensors = dict[str, Array]
Shape = tuple[int, ...]

_DEAD_ZONE = 0.1  # of a step; leaning towards zero saves more in bits than it adds in error
_FINEST, _COARSEST = 2.0**-12, 2.0**12  # steps, in a tensor's typical changes
_ADAPTIVE_VALUES = 100_000  # in a tensor; more would take Python too long, one by one
_SHORTEST_RUN = 32
_PROBED = 50_000
# A smaller model has less to spare, and costs little. It gets the bytes of one this size, but at
# most so many times the bits a weight.
_SMALL, _SMALL_FACTOR = 40_000, 4
_FRAME_BYTES = 32  # about what a change takes besides its integers


def wanted_bytes(changes: Tensors, bits: float) -> float:
    count = sum(change.size for change in changes.values())
    return bits * max(count, min(_SMALL, _SMALL_FACTOR * count)) / 8 + _FRAME_BYTES * len(changes)


def pack_changes(changes: Tensors, size_bytes: float) -> list[Change]:
    """As finely as fits `size_bytes`. A tensor whose change rounds to nothing is left out."""
    changes = {name: change for name, change in changes.items() if change.any()}
    largest = max((change.size for change in changes.values()), default=1)
    # A bit a weight quarters a tensor's squared error, whatever its size, so small ones get more.
    units = {
        name: math.sqrt(np.square(change, dtype=float).mean()) * (change.size / largest) ** 0.25
        for name, change in changes.items()
    }

    def estimate_bytes(coarseness: float) -> float:
        return sum(_entropy_bytes(changes[n], coarseness * units[n]) for n in changes)

    fine, coarse = _FINEST, _COARSEST
    while coarse > 1.02 * fine:
        middle = math.sqrt(fine * coarse)
        fine, coarse = (fine, middle) if estimate_bytes(middle) <= size_bytes else (middle, coarse)
    while True:
        coded = (_coded(name, changes[name], coarse * units[name]) for name in changes)
        packed = [change for change in coded if change]
        if not packed or len(msgspec.msgpack.encode(packed)) <= size_bytes:
            return packed
        coarse *= 1.05


def unpack_changes(changes: Sequence[Change], shapes: Mapping[str, Shape]) -> Tensors:
    """Only tensors of `shapes` may be among them, so a site cannot make this take more memory."""
    tensors: Tensors = {}
    for change in changes:
        if change.name in tensors or (shape := shapes.get(change.name)) is None:
            raise ProtocolError(
                f"it changes {change.name!r}, which the model lacks, or does so twice"
            )
        if isinstance(change.integers, Bulk):
            integers = unpack_bulk(change.integers, math.prod(shape))
        else:
            integers = unpack_integers(change.integers, _runs(shape))
        tensors[change.name] = (integers * change.step).astype(np.float32).reshape(shape)
    return tensors


def _integers(values: Array, step: float) -> Array:
    return np.asarray(np.sign(values) * np.floor(np.abs(values) / step + 0.5 - _DEAD_ZONE))


def _entropy_bytes(change: Array, step: float) -> float:
    probe = change.ravel()[:: 1 + change.size // _PROBED]
    counts = np.unique(_integers(probe, step), return_counts=True)[1]
    bits = -(counts * np.log2(counts / len(probe))).sum() * change.size / len(probe)
    return float(bits / 8 + _FRAME_BYTES)


def _coded(name: str, change: Array, step: float) -> Change | None:
    values = change.ravel().astype(float)
    integers = _integers(values, step).clip(-(2**29), 2**29)
    if not integers.any():
        return None
    step = float(integers @ values / (integers @ integers))  # what these integers best stand for
    if change.size > _ADAPTIVE_VALUES:
        return Change(name, step, pack_bulk(integers))
    return Change(name, step, pack_integers(integers, _runs(change.shape)))


def _runs(shape: Shape) -> list[int]:
    """Rows, if they are long enough to pay for a scale each."""
    columns = math.prod(shape[1:])
    return [columns] * shape[0] if columns >= _SHORTEST_RUN else [math.prod(shape)]
