"""Reading the user's ONNX file, and what it takes. This module does not import torch."""

from pathlib import Path

import onnx
from onnx import ModelProto, ValueInfoProto

from siftline_common.errors import InputError

_MOST_CHANNELS = 4


def read_onnx(path: Path, *, tensors: bool) -> ModelProto:
    """With `tensors`, those in files beside it are taken in. onnx refuses any from elsewhere."""
    try:
        model = onnx.load_model(path, format="protobuf", load_external_data=tensors)
    except Exception as error:  # of the disk, of protobuf, or of onnx's checks
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{path}: cannot read this ONNX file: {cause}") from error
    if not model.graph.node:
        raise InputError(f"{path} holds no ONNX graph")
    return model


def input_of(model: ModelProto, name: str) -> ValueInfoProto:
    weights = {tensor.name for tensor in model.graph.initializer}  # older files list them too
    inputs = [each for each in model.graph.input if each.name not in weights]
    if len(inputs) != 1:
        names = ", ".join(each.name for each in inputs) or "none"
        raise InputError(f"{name} must have one input, and it has: {names}")
    source: ValueInfoProto = inputs[0]
    return source


def shape_of(value: ValueInfoProto) -> list[int | None]:
    """None for an axis of any length."""
    return [max(axis.dim_value, 0) or None for axis in value.type.tensor_type.shape.dim]


def input_sides(shape: list[int | None]) -> tuple[int, int] | None:
    """The height and width in the shape of a batch of images or clips, if it fixes them."""
    if len(shape) < 3:
        return None
    is_last = len(shape) > 3 and 0 < (shape[-1] or 0) <= _MOST_CHANNELS
    height, width = shape[-3:-1] if is_last else shape[-2:]
    return (height, width) if height and width else None
