"""The user's ONNX file, as a graph from prepared samples to features."""

import math
from pathlib import Path

import numpy as np
import torch
from msgspec.structs import replace
from onnx import ModelProto, TensorProto, ValueInfoProto, helper, inliner
from torch import Tensor, nn

from siftline_central.training import graphs
from siftline_central.training.export import trace
from siftline_central.training.onnx_files import input_of, input_sides, read_onnx, shape_of
from siftline_common.errors import InputError
from siftline_common.learning.model_settings import AUTO, ModelSettings
from siftline_common.learning.preprocessing import Preprocessing, has_pixels, readings
from siftline_common.schema import Array, Layout

_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)
_FEATURE_NAMES = ("embed", "pooler", "feature")
_AFTER_LAST_LAYER = ("Softmax", "LogSoftmax", "Sigmoid", "Identity")
_WEIGHTED = ("Gemm", "MatMul", "Conv", "LSTM", "GRU", "RNN")
_MOST_FEATURES = 8192
_TYPES: dict[int, torch.dtype] = {
    TensorProto.FLOAT: torch.float32,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.DOUBLE: torch.float64,
    TensorProto.UINT8: torch.uint8,
}


def onnx_backbone(
    settings: ModelSettings, layout: Layout, probe: Array, examples: Array
) -> tuple[ModelProto, Array]:
    """The graph, and the features that the file itself gives for `probe`."""
    name, model = settings.name, read_onnx(Path(settings.name), tensors=True)
    if model.functions:
        model = inliner.inline_local_functions(model)
    source = input_of(model, name)
    if (kind := _TYPES.get(source.type.tensor_type.elem_type)) is None:
        raise InputError(f"{name} must take floats or uint8")
    if kind == torch.uint8 and settings.scale == AUTO:
        settings = replace(settings, scale=1)
    shape = shape_of(source)
    if shape and shape[0] not in (None, 1):
        raise InputError(f"{name} takes batches of {shape[0]} only; export it for one, or any size")
    feeder = _feeder(settings, layout, shape, kind, probe)
    feeder.preprocessing.calibrate(examples)
    model = graphs.cut(model, source, _features(model, name))
    try:
        run = graphs.runner(model.SerializeToString())
        maps = torch.tensor(
            np.concatenate([run(feeder(torch.tensor(x[None])).numpy()) for x in probe])
        )
    except Exception as error:  # onnxruntime's errors have no common base
        raise InputError(f"{name} does not run on these samples: {error}") from error
    if len(maps) != len(probe):
        raise InputError(f"{name} gives no row of features for each sample")
    pool = _Pool(tuple(maps.shape[1:]), feeder.is_channels_first, has_pixels(layout))
    features = pool(maps).numpy()
    if features.shape[1] > _MOST_FEATURES:
        raise InputError(
            f"{name} gives {features.shape[1]:,} features; the limit is {_MOST_FEATURES:,}"
        )
    try:
        graph = graphs.joined(trace(feeder, probe[:2], ["fed"]), model, "model/")
        return graphs.joined(graph, trace(pool, maps[:2].numpy(), ["features"]), "pool/"), features
    except RuntimeError as error:
        raise InputError(f"{name}: export it again with opset 17 or later: {error}") from error


class _Feeder(nn.Module):
    """Preprocessing, and then the graph's own type and, if it has a `shape`, its own axes."""

    def __init__(self, layout: Layout, settings: ModelSettings, kind: torch.dtype) -> None:
        super().__init__()
        self.preprocessing = Preprocessing(layout, settings)
        self.is_channels_first = settings.channels == "first"
        self.shape: tuple[int, ...] = ()
        self._kind = kind

    def forward(self, inputs: Tensor) -> Tensor:
        values: Tensor = self.preprocessing(inputs).to(self._kind)
        return values.reshape(-1, *self.shape) if self.shape else values


def _feeder(
    settings: ModelSettings,
    layout: Layout,
    shape: list[int | None],
    kind: torch.dtype,
    probe: Array,
) -> _Feeder:
    """By the first reading of "auto" that gives the graph's shape, or else its number of values."""
    if has_pixels(layout) and settings.size == AUTO and (sides := input_sides(shape)):
        settings = replace(settings, size="x".join(map(str, sides)))
    feeders, errors = [], []
    for reading in readings(settings, layout):
        try:
            feeders.append(_Feeder(layout, reading, kind))
        except InputError as error:
            errors.append(error)
    if not feeders:
        raise errors[0]
    shapes = [feeder(torch.tensor(probe[:1])).shape[1:] for feeder in feeders]
    wanted = shape[1:]
    for feeder, given in zip(feeders, shapes, strict=True):
        pairs = zip(wanted, given, strict=False)
        if not shape or (len(wanted) == len(given) and all(a in (None, b) for a, b in pairs)):
            return feeder
    fixed = tuple(filter(None, wanted))
    for feeder, given in zip(feeders, shapes, strict=True):
        if len(given) != len(wanted) == len(fixed) and math.prod(fixed) == math.prod(given):
            feeder.shape = fixed
            return feeder
    raise InputError(
        f"{settings.name} takes samples of {'×'.join(str(side or 'any') for side in wanted)}, and "
        f"these are {'×'.join(map(str, shapes[0]))}; see size, colour and channels under [model]"
    )


def _features(model: ModelProto, name: str) -> ValueInfoProto:
    """An output named as features, or else the first, less any last layer that classifies."""
    outputs: list[ValueInfoProto] = [
        each for each in model.graph.output if each.type.tensor_type.elem_type in _FLOATS
    ]
    if not outputs:
        raise InputError(f"{name} has no output of floats")
    for word in _FEATURE_NAMES:
        for output in outputs:
            if word in output.name.lower():
                return output
    makers = {value: node for node in model.graph.node for value in node.output}
    node = makers.get(outputs[0].name)
    while node is not None and node.op_type in _AFTER_LAST_LAYER:
        node = makers.get(node.input[0])
    if node is not None and node.op_type == "Add":
        node = next((makers[each] for each in node.input if each in makers), None)
    if node is None or node.op_type not in ("Gemm", "MatMul"):
        return outputs[0]
    seen = helper.make_empty_tensor_value_info(node.input[0])
    before = graphs.cut(model, input_of(model, name), seen).graph.node
    return seen if any(each.op_type in _WEIGHTED for each in before) else outputs[0]


class _Pool(nn.Module):
    """To N×features, by the mean over places, tokens or steps."""

    def __init__(self, shape: tuple[int, ...], channels_first: bool, pixels: bool) -> None:
        super().__init__()
        self._channels = len(shape)  # the axis that is kept, in a batch
        if len(shape) == 3 and (shape[0] == shape[1]) != (shape[1] == shape[2]):
            self._channels = 3 if shape[0] == shape[1] else 1  # two equal sides are the places
        elif channels_first and not (pixels and len(shape) == 2):  # which are tokens
            self._channels = 1
        self._is_flat = sum(side > 1 for side in shape) <= 1
        self._values = math.prod(shape)

    def forward(self, maps: Tensor) -> Tensor:
        if self._is_flat:
            return maps.float().reshape(-1, self._values)
        return maps.float().mean([axis for axis in range(1, maps.dim()) if axis != self._channels])
