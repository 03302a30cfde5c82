"""Making the patch that turns one release into another. `release.patch` describes the format."""

import math
from collections.abc import Iterator

import msgspec
import numpy as np
import onnx
import zstandard
from msgspec.structs import replace

from siftline_common.entropy import pack_integers
from siftline_common.errors import ReleaseError
from siftline_common.release.patch import Patch, Tensor, apply_patch, dictionary, run_sizes
from siftline_common.schema import Array

_LATTICE_BITS = 24
_PROBED = 256
_SHORTEST_RUN = 32  # a row shorter than this does not pay for a scale of its own


def make_patch(base: bytes | None, model: bytes) -> bytes:
    """A tensor that is off any lattice travels as plain bytes, so any two ONNX files will do."""
    base = base or b""
    earlier = {name: (offset, values) for name, offset, values in _float_tensors(base)}
    tensors, integers, rest, position = [], [np.zeros(0, np.int64)], [], 0
    for name, offset, values in _float_tensors(model):
        rows = len(values) if values.ndim > 1 and values[0].size >= _SHORTEST_RUN else 1
        tensor = Tensor(offset - position, rows, values.size // rows, 0, 0, 1, 0)
        tries = [tensor]
        if name in earlier:
            base_offset, old = earlier[name]
            if old.shape[1:] == values.shape[1:] and old.size <= values.size:
                if old.tobytes() == values.tobytes():
                    continue  # zstd finds it in the base
                tries.append(replace(tensor, base_offset=base_offset, base_count=old.size))
        coded = [found for each in tries if (found := _on_lattice(each, base, values))]
        if coded:
            tensor, steps = min(coded, key=lambda found: np.log2(1 + 2 * np.abs(found[1])).sum())
            tensors.append(tensor)
            integers.append(steps)
            rest.append(model[position:offset])
            position = offset + values.nbytes

    compressor = zstandard.ZstdCompressor(level=19, dict_data=dictionary(base, tensors))
    patch = msgspec.msgpack.encode(
        Patch(
            1,
            tensors,
            pack_integers(np.concatenate(integers), run_sizes(tensors)) if tensors else b"",
            compressor.compress(b"".join([*rest, model[position:]])),
        )
    )
    if apply_patch(base, patch) != model:
        raise ReleaseError("a patch does not give back the release that it was made from")
    return patch


def _float_tensors(model: bytes) -> Iterator[tuple[str, int, Array]]:
    """Each float32 initializer's name, offset in the file, and values."""
    position = 0
    for tensor in onnx.load_model_from_string(model).graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT and tensor.raw_data:
            whole = tensor.SerializeToString()
            if (found := model.find(whole, position)) >= 0:
                position = found + len(whole)
                values = np.frombuffer(tensor.raw_data, "<f4").reshape(tuple(tensor.dims))
                yield tensor.name, found + whole.rindex(tensor.raw_data), values


@np.errstate(over="ignore")
def _on_lattice(tensor: Tensor, base: bytes, values: Array) -> tuple[Tensor, Array] | None:
    """The tensor with its step, and the integers, if those give `values` bit for bit."""
    start = tensor.start(base)
    change = values.ravel() - start
    if not np.isfinite(change).all():
        return None
    # Off the lattice, a base plus a step is rounded to float32, which blurs the change. So the
    # unit is the coarsest power of two that gives the values back, tried on a few of them first.
    top = math.frexp(np.abs(change).max())[1]
    few = np.flatnonzero(change)
    few = few[:: 1 + len(few) // _PROBED]
    for exponent in range(top, top - _LATTICE_BITS - 1, -1):
        for places in (few, slice(None)):
            units = np.rint(np.ldexp(change[places], -exponent)).astype(np.int64)
            result = (start[places] + np.ldexp(units, exponent)).astype("<f4")
            if result.tobytes() != values.ravel()[places].tobytes():
                break
        else:
            divisor = max(1, int(np.gcd.reduce(units)))
            return replace(tensor, multiple=divisor, exponent=exponent), units // divisor
    return None
