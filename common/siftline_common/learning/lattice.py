"""Rounding a trained network, so that it differs little, in bits, from the last release.

Every served weight is a whole number of `UNIT`s. The unit never changes, so weights stay exact in
float32 however many releases build on one another. A layer's weights are `base + step * q`, where
`base` is what the last release served, `step` is a whole number of units, and the integers `q` have
the entropy that the layer was allotted.

At under two bits a weight, rounding each weight to its nearest point does harm. But a layer's
inputs are correlated, so the weights not yet rounded can make up for the errors of those that are.
This is Babai's nearest-plane rounding, known for networks as GPTQ. What is left of the error in
each output's mean goes into the bias.
"""

import copy
import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from siftline_common.errors import ReleaseError
from siftline_common.learning.networks import Network
from siftline_common.learning.trainable import Trainable

UNIT = 2.0**-10

_Weighted = nn.Conv1d | nn.Conv2d | nn.Linear
_Norm = nn.BatchNorm1d | nn.BatchNorm2d

_LARGEST = 2**22 * UNIT  # the difference of two such weights is still exact in float32
# A smaller network has less to spare, and costs little. It gets the bytes of one this size, but at
# most so many times the bits a weight.
_SMALL, _SMALL_FACTOR = 40_000, 3
_FIRST_BITS = 3.0  # more for each weight where there is no base, as all of it must be told
_BLOCK = 1024  # inputs rounded together; the cost grows with its cube
_ROWS = 4096  # of a layer's inputs, for their covariance
_DEAD_ZONE = 0.1  # of a step; leaning towards zero saves more in bits than it adds in error
# Two penalties on each weight's squared distance, in units of the inputs' mean variance.
_TRUST = 0.1  # from its trained value, as sites will meet inputs unlike the samples
_THRIFT = 0.04  # from the base, as a change that the outputs hardly show is not worth its bits


def rounded(
    network: Trainable, base: Mapping[str, Tensor], samples: Tensor, bits: float
) -> Trainable:
    """A copy of `network` to serve, at about `bits` a weight from `base`, with batch norm folded.

    `base` is the state of the last such copy, or empty. `samples` are like those trained on.
    """
    assert isinstance(network, Network)
    for name, weights in network.named_parameters():
        if not weights.abs().max() < _LARGEST:
            raise ReleaseError(
                f"training diverged: {name} is out of range; lower training.learning_rate"
            )
    served = copy.deepcopy(network).eval().requires_grad_(False)
    names = {module: name for name, module in served.named_modules()}
    layers = [*served.body, served.head]
    sizes = [layer.weight.numel() for layer in layers if isinstance(layer, _Weighted)]
    count = sum(sizes)
    budget = bits * max(count, min(_SMALL, _SMALL_FACTOR * count))
    if not base:
        budget += _FIRST_BITS * count
    wanted = got = served.encoder(samples)
    for index, layer in enumerate(layers):
        trained, wanted = wanted, layer(wanted)
        if isinstance(layer, _Weighted):
            start = torch.zeros_like(layer.weight)
            if (last := base.get(f"{names[layer]}.weight")) is not None:
                start[: len(last)] = last  # appended classes start from zero
            budget -= _round_weights(layer, start, got, _allot(budget, sizes))
            del sizes[0]
            if layer.bias is not None:
                layer.bias.copy_(_snap(layer.bias + _means(wanted - layer(got)), UNIT))
        elif isinstance(layer, _Norm):
            layer = served.body[index] = _Affine(layer, _means(got - trained), got.dim())
        got = layer(got)
    return served


class _Affine(nn.Module):
    """Batch norm as two numbers a channel, not four. onnxruntime folds them into the kernel."""

    scale: Tensor
    shift: Tensor

    def __init__(self, norm: _Norm, drift: Tensor, dimensions: int) -> None:
        """`drift` is how far rounding has moved the mean of each channel."""
        super().__init__()
        assert norm.running_mean is not None
        assert norm.running_var is not None
        scale = norm.weight / (norm.running_var + norm.eps).sqrt()
        # The median, as a channel that never varies has a huge scale.
        scale = _snap(scale, 2.0 ** (math.frexp(scale.abs().median())[1] - 8))
        shift = _snap(norm.bias - scale * (norm.running_mean + drift), 2.0**-7)
        shape = (-1, *[1] * (dimensions - 2))
        self.register_buffer("scale", scale.view(shape))
        self.register_buffer("shift", shift.view(shape))

    def forward(self, maps: Tensor) -> Tensor:
        return maps * self.scale + self.shift


def _snap(values: Tensor, unit: float) -> Tensor:
    return (values / unit).round() * unit + 0.0  # the sum turns -0.0, which no integer is, into 0.0


def _means(maps: Tensor) -> Tensor:
    return maps.mean(dim=(0, *range(2, maps.dim())))


def _allot(budget: float, sizes: list[int]) -> float:
    """The first layer's part of `budget` bits.

    A bit a weight quarters a layer's squared error, whatever its size. So a small layer deserves
    more bits for each weight than a large one.
    """
    mean_log = sum(size * math.log2(size) for size in sizes) / sum(sizes)
    even = budget / sum(sizes)
    tilt = min(0.35, even / 4)  # less under a tight budget, which must starve no layer
    return min(budget, sizes[0] * (even + tilt * (mean_log - math.log2(sizes[0]))))


def _round_weights(layer: _Weighted, base: Tensor, inputs: Tensor, budget: float) -> float:
    """Move `layer` to the finest lattice about `base` within `budget` bits. Returns its bits."""
    change = (layer.weight - base).flatten(1)
    parts = zip(change.split(_BLOCK, 1), _rows(layer, inputs).split(_BLOCK, 1), strict=True)
    thrift = _THRIFT * 0.25 ** max(0, budget / change.numel() - 1.5)  # as the squared step falls
    blocks = [_Block(*part, thrift) for part in parts]
    largest = max(float(block.change.abs().max()) for block in blocks)
    # In units. The first is too fine to exist, and the second leaves every weight as it was.
    fine, coarse = 0, math.ceil(2 * largest / UNIT) + 1
    best = torch.zeros_like(change)
    while coarse > max(fine + 1, 1.02 * fine):
        step = max(fine + 1, math.isqrt(max(fine, 1) * coarse))
        q = torch.cat([block.round(step * UNIT) for block in blocks], dim=1)
        if _entropy_bits(q) <= budget:
            coarse, best = step, q
        else:
            fine = step
    layer.weight.copy_(base + (best * coarse * UNIT).view(base.shape) + 0.0)
    return _entropy_bits(best)


def _rows(layer: _Weighted, inputs: Tensor) -> Tensor:
    """What the flattened weights multiply, centred: a row for each sample and position."""
    if not isinstance(layer, nn.Linear):
        positions = math.prod(inputs.shape[2:]) / math.prod(layer.stride)
        maps = inputs[: math.ceil(_ROWS / positions)]
        kernel, padding, stride = layer.kernel_size, layer.padding, layer.stride
        assert not isinstance(padding, str)
        if isinstance(layer, nn.Conv1d):
            maps, kernel, padding, stride = (
                maps[:, :, None],
                (1, *kernel),
                (0, *padding),
                (1, *stride),
            )
        inputs = functional.unfold(maps, kernel, 1, padding, stride).transpose(1, 2).flatten(0, 1)
    return inputs - inputs.mean(dim=0)


class _Block:
    """Some columns of the change to a layer's weights, ready to be rounded at any step."""

    def __init__(self, change: Tensor, inputs: Tensor, thrift: float) -> None:
        rows, columns = inputs.shape
        # Columns are rounded from the last to the first, and those that vary most should go first.
        covariance = (inputs.T @ inputs).double() / rows
        order = covariance.diagonal().argsort(stable=True)
        covariance = covariance[order][:, order]
        variance = max(float(covariance.diagonal().mean()), 1e-12)
        # A covariance from few rows misses more.
        covariance.diagonal().add_(variance * _TRUST * (1 + 2 * columns / rows))
        pull = covariance @ change.T[order].double()
        covariance.diagonal().add_(variance * thrift)
        factor = torch.linalg.cholesky(covariance)
        self.change = torch.cholesky_solve(pull, factor).float()  # columns × outputs
        self._carry = (factor / factor.diagonal()).T.contiguous().float()
        self._carried = self._carry @ self.change
        self._restore = order.argsort()

    def round(self, step: float) -> Tensor:
        """The integers `q`, outputs × columns."""
        q = torch.zeros_like(self.change)
        columns = zip(q, self._carried / step, self._carry, strict=True)
        rounded_so_far = q.T
        for column, wanted, carry in reversed(list(columns)):
            best = torch.addmv(wanted, rounded_so_far, carry, alpha=-1)
            torch.round(functional.softshrink(best, _DEAD_ZONE), out=column)
        return q[self._restore].T


def _entropy_bits(integers: Tensor) -> float:
    counts = integers.unique(return_counts=True)[1].double()
    return float(-(counts * (counts / counts.sum()).log2()).sum())
