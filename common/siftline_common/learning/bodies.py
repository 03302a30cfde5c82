"""The layers of each family, from an encoded sample to its embedding."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from siftline_common.learning.shapes import (
    HIDDEN,
    LARGE_SIDE,
    Convolution,
    Design,
    Shape,
    as_steps,
    auto_depth,
    convolutions,
)
from siftline_common.schema import Clips, Images, Layout, Table

_Layers = tuple[list[nn.Module], int]  # and the number of features that they give

_PLAIN_DEPTH = 3  # more dense layers than this need batch norm to learn in some hundred steps
_RECURRENT_FRAMES = 4  # convolutions leave a recurrent layer at least half this many
_CELLS = {"rnn": nn.RNN, "lstm": nn.LSTM, "gru": nn.GRU}
# By the number of sides that a map has, less one.
_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d
_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d
_MAX_POOLS = nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d
_AVERAGE_POOLS = nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d


def body_for(layout: Layout, design: Design, width: int) -> _Layers:
    build = {"conv": _convolutional, "dense": _dense}.get(design.family, _recurrent)
    return build(layout, design, width)


def _dense(layout: Layout, design: Design, width: int) -> _Layers:
    is_table, hidden = isinstance(layout, Table), HIDDEN * width
    layers: list[nn.Module] = [] if is_table else [nn.Flatten()]
    features = math.prod(design.shape)
    for _ in range(design.depth):
        if is_table and design.depth <= _PLAIN_DEPTH:
            layers += [nn.Linear(features, hidden), nn.ReLU()]
        else:
            layers += [nn.Linear(features, hidden, bias=False), nn.BatchNorm1d(hidden), nn.ReLU()]
        features = hidden
    return layers, features


def _convolutional(layout: Layout, design: Design, width: int) -> _Layers:
    plan = convolutions(layout, design.shape, design.depth)
    is_table = isinstance(layout, Table)
    layers, channels = _stack(plan, 1 if is_table else design.shape[0], design.pooling, width)
    if is_table:
        layers.insert(0, _Steps(design.shape))
    # A small image is usually a crop, where the place of a feature says much. In a large one it
    # says little, and weights for each place would overfit.
    if is_table or (isinstance(layout, Images) and max(layout.shape[:2]) < LARGE_SIDE):
        return [*layers, nn.Flatten()], channels * math.prod(plan[-1].sides)
    return [*layers, _Mean(2)], channels


def _recurrent(layout: Layout, design: Design, width: int) -> _Layers:
    layers: list[nn.Module] = []
    shape, hidden = design.shape, HIDDEN * width
    if isinstance(layout, Clips):
        # Raw frames would need a weight for each pixel, and would teach nothing about the next.
        plan = convolutions(layout, shape, auto_depth(layout, "conv"), _RECURRENT_FRAMES)
        layers, channels = _stack(plan, shape[0], design.pooling, width)
        layers.append(_Mean(3))
        shape = channels, plan[-1].sides[0]
    values, steps, fold = as_steps(shape)
    layers += [
        _Steps(shape, padding=-steps % fold),
        nn.Conv1d(values, hidden, fold, fold, bias=False),
        nn.BatchNorm1d(hidden),
        nn.ReLU(),
        _Recurrence(_CELLS[design.family](hidden, hidden, design.depth)),
    ]
    return layers, 2 * hidden


def _stack(plan: list[Convolution], channels: int, pooling: str, width: int) -> _Layers:
    layers: list[nn.Module] = []
    for layer in plan:
        kind, outputs = len(layer.kernel) - 1, layer.outputs * width
        # A pool takes over one halving. Any other stays a stride, as full resolution is costly.
        pool = tuple(1 if pooling == "stride" else min(step, 2) for step in layer.stride)
        stride = tuple(step // part for step, part in zip(layer.stride, pool, strict=True))
        padding = tuple(side // 2 for side in layer.kernel)
        sizes = layer.kernel, stride, padding
        layers.append(_CONVOLUTIONS[kind](channels, outputs, *sizes, bias=False))  # type: ignore[arg-type]
        # Before batch norm, which then has fewer values to work on.
        if max(pool) > 1 and pooling == "max":
            layers.append(_MAX_POOLS[kind](pool, ceil_mode=True))
        elif max(pool) > 1:
            layers.append(_AVERAGE_POOLS[kind](pool, ceil_mode=True, count_include_pad=False))  # type: ignore[arg-type]
        layers += [_NORMS[kind](outputs), nn.ReLU(inplace=True)]
        channels = outputs
    return layers, channels


class _Mean(nn.Module):
    """The mean over every axis from the `first` on."""

    def __init__(self, first: int) -> None:
        super().__init__()
        self._first = first

    def forward(self, maps: Tensor) -> Tensor:
        return maps.mean(dim=tuple(range(self._first, maps.dim())))


class _Steps(nn.Module):
    """Samples of `shape` to N×values×steps, with `padding` steps of zeros in front."""

    def __init__(self, shape: Shape, padding: int = 0) -> None:
        super().__init__()
        self._shape = as_steps(shape)[:2]
        self._padding = padding

    def forward(self, maps: Tensor) -> Tensor:
        steps = (maps.transpose(2, 3) if maps.dim() == 4 else maps).reshape(-1, *self._shape)
        return functional.pad(steps, (self._padding, 0)) if self._padding else steps


class _Recurrence(nn.Module):
    """N×C×T to the last output beside the mean of all, which gives early steps a short way out."""

    def __init__(self, cells: nn.Module) -> None:
        super().__init__()
        self.cells = cells

    def forward(self, steps: Tensor) -> Tensor:
        # Rounding errors would build up from step to step, and steps this small gain no speed.
        with torch.autocast(steps.device.type, enabled=False):
            outputs, _ = self.cells(steps.float().permute(2, 0, 1))
        return torch.cat([outputs[-1], outputs.mean(dim=0)], dim=1)
