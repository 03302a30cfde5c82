"""What each weight matrix of a layer multiplies, as a row for each sample and position."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence

_ROWS = 4096  # enough for a covariance
_MOST_ROWS = 4 * _ROWS
_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d
_RECURRENT = nn.RNN, nn.LSTM, nn.GRU

Convolution = nn.Conv1d | nn.Conv2d | nn.Conv3d


def channel_axis(layer: nn.Module) -> int | None:
    """The axis of its output that its bias is added to. A subclass may do anything."""
    if type(layer) is nn.Linear:
        return -1
    norms = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d
    return 1 if type(layer) in (*_CONVOLUTIONS, *norms) else None


def known_matrices(layer: nn.Module) -> list[Tensor]:
    """Those that `rows_by_matrix` gives, in its order."""
    if isinstance(layer, nn.RNNBase) and type(layer) in _RECURRENT and not layer.proj_size:
        return [weights for name, weights in layer.named_parameters() if name.startswith("weight")]
    dense = type(layer) is nn.Linear or (type(layer) in _CONVOLUTIONS and layer.groups == 1)
    return [layer.weight] if dense and isinstance(layer.weight, nn.Parameter) else []


def rows_by_matrix(layer: nn.Module, inputs: Tensor | PackedSequence) -> Iterator[Tensor]:
    """Centred rows. The caller may change each matrix before it asks for the next one's rows."""
    if isinstance(layer, nn.RNNBase):
        found = _recurrent(layer, inputs)
    else:
        assert isinstance(inputs, Tensor)
        found = iter([_windows(layer, inputs) if isinstance(layer, Convolution) else _flat(inputs)])
    return (rows - rows.mean(dim=0) for rows in found)


def _flat(values: Tensor | PackedSequence, axes: int = 1) -> Tensor:
    """The last `axes` become the columns. `values` may be a view that is too large to copy."""
    if isinstance(values, PackedSequence):
        values = values.data
    places = values.shape[:-axes]
    if math.prod(places) > _MOST_ROWS:
        # At random, as an even stride could meet the same position of every sample.
        generator = torch.Generator().manual_seed(0)
        values = values[tuple(torch.randint(n, [_ROWS], generator=generator) for n in places)]
    return values.reshape(-1, math.prod(values.shape[-axes:]))


def _windows(layer: Convolution, maps: Tensor) -> Tensor:
    axes = len(layer.kernel_size)
    maps = maps.reshape(-1, *maps.shape[-axes - 1 :])
    maps = maps[: math.ceil(_ROWS * math.prod(layer.stride) / math.prod(maps.shape[2:]))]
    maps = functional.pad(maps, layer._reversed_padding_repeated_twice)
    shapes = zip(layer.kernel_size, layer.stride, layer.dilation, strict=True)
    for axis, (kernel, stride, dilation) in enumerate(shapes, start=2):
        maps = maps.unfold(axis, dilation * (kernel - 1) + 1, stride)[..., ::dilation]
    return _flat(maps.movedim(1, axes + 1), axes + 1)


def _recurrent(stack: nn.RNNBase, inputs: Tensor | PackedSequence) -> Iterator[Tensor]:
    """A stack hides the states between its layers, so each layer is run alone."""
    directions, hidden = 1 + stack.bidirectional, stack.hidden_size
    for level in range(stack.num_layers):
        kind: type[nn.Module] = type(stack)
        layer = kind(
            directions * hidden if level else stack.input_size,
            hidden,
            bias=stack.bias,
            batch_first=stack.batch_first,
            bidirectional=stack.bidirectional,
            device="meta",
            **({"nonlinearity": stack.nonlinearity} if isinstance(stack, nn.RNN) else {}),
        )
        own = {name: getattr(stack, name.replace("l0", f"l{level}")) for name in layer.state_dict()}
        layer.requires_grad_(False).load_state_dict(own, assign=True)
        states = layer(inputs)[0]
        for direction in _flat(states).split(hidden, dim=1):
            yield _flat(inputs)
            yield direction
        inputs = states
