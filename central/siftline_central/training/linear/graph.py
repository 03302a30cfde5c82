"""The ONNX graph of a sparse linear model, and the same preprocessing in numpy.

The input is N×length×2: each row's (index, value) pairs, padded with zeros. The file lists only the
weights that are not zero. onnxruntime turns the lists into look-up tables once, as it loads.

The embedding is the scores and then a signed hash of the row, since the row itself is too wide.
"""

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from siftline_central.training.export import IR_VERSION, OPSET
from siftline_central.training.graphs import floats
from siftline_central.training.linear.passes import logit_factors
from siftline_central.training.linear.weights import Listed
from siftline_common.release.manifest import INPUT, OUTPUTS
from siftline_common.samples.sparse import Entries
from siftline_common.schema import Array

_BUCKETS = 251  # a prime, so that indexes in strides spread too
_LARGEST, _SHORTEST = 1e6, 1e-12


def scaled(inputs: Array, scale: float) -> Entries:
    """With a scale of 0, values are damped by a logarithm and each row gets the length 1."""
    entries = Entries.of(inputs)
    values = entries.values.astype(np.float64)
    if scale:
        return entries._replace(values=(values * scale).clip(-_LARGEST, _LARGEST))
    values = np.arcsinh(values.clip(-_LARGEST, _LARGEST))
    lengths = np.sqrt(entries.sums(values**2)).clip(_SHORTEST)
    return entries._replace(values=values / lengths[entries.rows])


def sketch(entries: Entries) -> Array:
    turns, buckets = np.divmod(entries.indexes, _BUCKETS)
    cells, count = entries.rows * _BUCKETS + buckets, len(entries.counts)
    sums = np.bincount(cells, entries.values * (1 - 2 * (turns % 2)), count * _BUCKETS)
    return sums.reshape(count, _BUCKETS)


class _Builder:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.tensors: list[TensorProto] = []

    def constant(self, name: str, value: Any, dtype: type[np.generic] = np.float32) -> str:
        """A patch pairs tensors by their names."""
        self.tensors.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def __call__(self, kind: str, *inputs: str, name: str = "", **attributes: Any) -> str:
        name = name or f"n{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], **attributes))
        return name

    def whole(self, name: str, value: Any) -> str:
        return self.constant(name, value, np.int64)


def sparse_graph(listed: Listed, scale: float, offsets: tuple[float, ...]) -> onnx.ModelProto:
    op, columns = _Builder(), len(listed.intercepts)
    zero, one, second = op.whole("zero", 0), op.whole("one", 1), op.whole("second", [1])
    indexes = op("Cast", op("Gather", INPUT, zero, axis=2), to=TensorProto.INT64)
    indexes = op("Max", indexes, zero)
    values = _scaling(op, op("Gather", INPUT, one, axis=2), scale)

    buckets = op.whole("buckets", _BUCKETS)
    odd = op("Mod", op("Div", indexes, buckets), op.whole("two", 2))
    signed = op("Mul", values, op("Gather", op.constant("signs", [1, -1]), odd))
    shape = op("Concat", op("Shape", INPUT, end=1), op.whole("width", [_BUCKETS]), axis=0)
    blank, places = op("ConstantOfShape", shape), op("Mod", indexes, buckets)
    hashed = op("ScatterElements", blank, places, signed, axis=1, reduction="add")

    beyond = int(listed.features.max()) + 1
    rows, table = _tables(op, listed, beyond, zero, one)
    found = op("Gather", rows, op("Min", indexes, op.whole("beyond", beyond)))
    sums = op("MatMul", op("Unsqueeze", values, second), op("Gather", table, found))
    scores = op("Add", op("Squeeze", sums, second), op.constant("intercepts", listed.intercepts))
    logits = op("Mul", scores, op.constant("factors", factors := logit_factors(columns)))
    op("Softmax", op("Add", logits, op.constant("offsets", offsets or 0)), name=OUTPUTS[0])
    op("Concat", scores, hashed, axis=1, name=OUTPUTS[1])

    widths = len(factors), columns + _BUCKETS
    outputs = [floats(name, ["batch", n]) for name, n in zip(OUTPUTS, widths, strict=True)]
    source = floats(INPUT, ["batch", "length", 2])
    graph = helper.make_graph(op.nodes, "main_graph", [source], outputs, op.tensors)
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)


def _scaling(op: _Builder, values: str, scale: float) -> str:
    limits = op.constant("least", -_LARGEST), op.constant("most", _LARGEST)
    if scale:
        return op("Clip", op("Mul", values, op.constant("scale", scale)), *limits)
    damped = op("Asinh", op("Clip", values, *limits))
    lengths = op("Sqrt", op("ReduceSumSquare", damped, axes=[1]))
    return op("Div", damped, op("Max", lengths, op.constant("shortest", _SHORTEST)))


def _tables(op: _Builder, listed: Listed, beyond: int, zero: str, one: str) -> tuple[str, str]:
    """From an index to a row, and from a row to its weights. Row 0 is for unknown features.

    Whole numbers are stored as floats, which patches code tightly.
    """
    ends, width = listed.lists.cumsum()[:-1], len(listed.intercepts)
    gaps = np.diff(listed.features, prepend=0)

    def joined(name: str, array: Array) -> str:
        parts = (op.constant(f"{name}.{i}", part) for i, part in enumerate(np.split(array, ends)))
        return op("Concat", *parts, axis=0)

    features = op("CumSum", op("Cast", joined("gaps", gaps), to=TensorProto.INT64), zero)
    op.nodes.append(helper.make_node("Unique", [features], ["features", "", "places"]))
    count = len(np.unique(listed.features)) + 1
    numbers = op("Cast", op("Range", one, op.whole("count", count), one), to=TensorProto.INT32)
    unknown = helper.make_tensor("", TensorProto.INT32, [1], [0])
    rows = op("ConstantOfShape", op.whole("indexes", [beyond + 1]), value=unknown)
    cells = op("Mul", op("Add", "places", one), op.whole("columns", width))
    if width > 1:
        cells = op(
            "Add", cells, op("Cast", joined("classes", listed.columns), to=TensorProto.INT64)
        )
    table = op("ConstantOfShape", op.whole("cells", [count * width]))
    table = op("ScatterElements", table, cells, joined("weights", listed.values))
    table = op("Reshape", table, op.whole("shape", [count, width]))
    return op("ScatterElements", rows, "features", numbers), table
