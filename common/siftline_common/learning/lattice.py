"""Rounding a trained network, so that it differs little, in bits, from the last release.

A tensor of weights becomes `base + step * q`, where `base` is what the last release served, `step`
is a whole number of units, and the integers `q` have the entropy that the tensor was allotted.

A network trained from nothing stays on whole numbers of `UNIT`, so its weights are exact in float32
however many releases build on one another, and a whole model is cheap too. A pretrained one is on
no lattice. Its unit is as fine as float32 allows, and the sum is rounded as float32 addition does.

Nothing is known of the network's shape. Hooks round each layer as a pass over the samples reaches
it, so it sees the errors of the layers before. What is left of the error in each output's mean
goes into the bias. Weights that no hook can speak for are rounded first, each alone.
"""

import copy
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from siftline_common.errors import ReleaseError
from siftline_common.learning.layer_inputs import channel_axis, known_matrices, rows_by_matrix
from siftline_common.learning.nearest_plane import careful_work, round_carefully, round_plainly
from siftline_common.learning.trainable import Trainable

UNIT = 2.0**-10
MOST_DISAGREEMENT = 0.1  # the mean share of probability that rounding may move between classes

_Norm = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d
_Hook = Callable[[nn.Module, tuple[Any, ...], Any], Any]

_LARGEST = 2**22 * UNIT  # the difference of two such weights is still exact in float32
# A smaller network has less to spare, and costs little. It gets the bytes of one this size, but at
# most so many times the bits a weight.
_SMALL, _SMALL_FACTOR = 40_000, 3
_FIRST_BITS = 3.0  # more for each weight where there is no base, as all of it must be told
_EXTRA_BITS = 0, 1, 2, 4, 8  # tried in turn, until the copy agrees with the network
_LONGEST_BIAS = 8192
_CAREFUL_WORK = 1.5e9  # for all layers; see `careful_work`
# A pass takes as many samples as fit these multiplications, and these values in one layer's output.
_PASS_WORK, _PASS_VALUES, _FEWEST_SAMPLES = 5e10, 3e7, 4


@torch.no_grad()
def rounded(
    network: Trainable, base: Mapping[str, Tensor], samples: Tensor, bits: float
) -> Trainable:
    """A copy of `network` to serve, at about `bits` a weight from `base`, or more if it needs them.

    `base` is the state of the last such copy or of an unrounded network, or is empty. `samples` are
    like those trained on. Frozen parameters and buffers stay as they are, but for batch norm that
    is folded.
    """
    for name, weights in _trained(network).items():
        if not weights.abs().max() < _LARGEST:
            raise ReleaseError(
                f"training diverged: {name} is out of range; lower training.learning_rate"
            )
    exact = copy.deepcopy(network).eval()
    samples = samples[: _affordable(exact, samples[:2])]
    wanted, means = _survey(exact, samples)
    for extra in _EXTRA_BITS:
        served = copy.deepcopy(exact)
        _Rounding(served, base, means, bits, extra).run(samples)
        moved = (served(samples)[0].softmax(dim=1) - wanted).abs().sum(dim=1) / 2
        if moved.mean() <= MOST_DISAGREEMENT:
            return served.requires_grad_(False)
    return exact.requires_grad_(False)


def _trained(network: nn.Module) -> dict[str, Tensor]:
    return {
        name: weights
        for name, weights in network.named_parameters()
        if weights.requires_grad and weights.dtype == torch.float32 and weights.numel()
    }


def _hooked_pass(
    network: nn.Module, samples: Tensor, layers: Iterable[nn.Module], hook: _Hook
) -> Tensor:
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(hook))
        logits: Tensor = network(samples)[0]
    return logits


def _affordable(network: nn.Module, few: Tensor) -> int:
    """How many samples a pass may take."""
    work, values = [1], [1]

    def count(layer: nn.Module, _: object, output: object) -> None:
        output = output[0] if isinstance(output, tuple) and output else output
        if isinstance(output, Tensor):
            # A parameter of one row, such as a position embedding, is added and not multiplied.
            own = [p for p in layer.parameters(recurse=False) if p.shape[:1] != (1,)]
            fan_in = sum(math.prod(p.shape[1:]) for p in own)
            work.append(output.numel() * fan_in)
            values.append(output.numel())

    _hooked_pass(network, few, network.modules(), count)
    most = len(few) * min(_PASS_WORK / sum(work), _PASS_VALUES / max(values))
    return max(_FEWEST_SAMPLES, int(most))


def _survey(network: nn.Module, samples: Tensor) -> tuple[Tensor, dict[str, Tensor | None]]:
    """The probabilities, and in order the layers that run once and share no parameter.

    With each comes the mean of every channel, if it has channels: of batch norm's inputs, and of
    any other layer's outputs.
    """
    owners = Counter(weights for _, weights in network.named_parameters(remove_duplicate=False))
    names = {
        layer: name
        for name, layer in network.named_modules()
        if (known_matrices(layer) or channel_axis(layer))
        and all(owners[weights] == 1 for weights in layer.parameters())
    }
    calls: Counter[str] = Counter()
    means: dict[str, Tensor | None] = {}

    def note(layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        calls[names[layer]] += 1
        if inputs:  # or they came by keyword
            maps, axis = inputs[0] if isinstance(layer, _Norm) else output, channel_axis(layer)
            means[names[layer]] = None if axis is None else _means(maps, axis)

    logits = _hooked_pass(network, samples, names, note)
    return logits.softmax(dim=1), {name: mean for name, mean in means.items() if calls[name] == 1}


class _Rounding:
    """One attempt, which changes `network` in place. `extra` bits also make every unit finer."""

    def __init__(
        self,
        network: nn.Module,
        base: Mapping[str, Tensor],
        means: Mapping[str, Tensor | None],
        bits: float,
        extra: int,
    ) -> None:
        self._network, self._base, self._means, self._extra = network, base, means, extra
        self._layers = {network.get_submodule(name): name for name in means}
        self._names = {weights: name for name, weights in _trained(network).items()}
        self._waiting = {
            weights: weights.numel()
            for weights in self._names
            if weights.dim() > 1 or weights.numel() > _LONGEST_BIAS
        }
        count = sum(self._waiting.values())
        self._budget = bits * max(count, min(_SMALL, _SMALL_FACTOR * count))
        self._budget += (extra + (0 if base else _FIRST_BITS)) * count
        self._folded: dict[str, _Affine] = {}

        known = [w for layer in self._layers for w in known_matrices(layer) if w in self._waiting]
        self._careful, work = set[Tensor](), 0
        for weights in sorted(known, key=careful_work):
            if (work := work + careful_work(weights)) <= _CAREFUL_WORK:
                self._careful.add(weights)

    def run(self, samples: Tensor) -> None:
        later = {layer.bias for layer in self._layers if channel_axis(layer)} | self._careful
        later |= {layer.weight for layer in self._layers if isinstance(layer, _Norm)}
        for weights in self._names:
            if weights not in later:
                self._round(weights)
        _hooked_pass(self._network, samples, self._layers, self._reach)
        for name, affine in self._folded.items():
            self._network.set_submodule(name, affine)

    def _reach(self, layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> Any:
        """Round a layer that has just run, and give what it answers now."""
        name, axis = self._layers[layer], channel_axis(layer)
        wanted = self._means[name]
        if isinstance(layer, _Norm):
            assert wanted is not None
            return self._reach_norm(layer, inputs[0], _means(inputs[0], 1) - wanted)
        matrices = known_matrices(layer)
        if not self._careful.isdisjoint(matrices):
            for weights, rows in zip(matrices, rows_by_matrix(layer, inputs[0]), strict=True):
                if weights in self._careful:
                    self._round(weights, rows)
            output = layer.forward(*inputs)
        if axis and wanted is not None and (bias := layer.bias) in self._names:
            assert isinstance(bias, Tensor)
            before = bias.clone()
            self._round(bias.add_(wanted - _means(output, axis)))
            output.movedim(axis, -1).add_(bias - before)
        return output

    def _reach_norm(self, norm: _Norm, maps: Tensor, drift: Tensor) -> Tensor:
        """`drift` is how far rounding has moved the mean of each channel."""
        name = self._layers[norm]
        trained = [weights for weights in (norm.weight, norm.bias) if weights in self._names]
        if len(trained) == 2 and norm.running_var is not None:
            # Any other parent may read the layer's attributes. A base that is not folded is
            # pretrained, and folding would move it further than training did.
            parent = self._network.get_submodule(name.rpartition(".")[0])
            if type(parent) is nn.Sequential and f"{name}.running_var" not in self._base:
                self._folded[name] = _Affine(norm, drift, maps.dim(), self._extra)
                return self._folded[name].forward(maps)
            norm.bias.sub_(norm.weight * drift / (norm.running_var + norm.eps).sqrt())
        for weights in trained:
            self._round(weights)
        return norm.forward(maps)

    def _round(self, weights: Tensor, rows: Tensor | None = None) -> None:
        start, last = torch.zeros_like(weights), self._base.get(self._names[weights])
        if last is None or (last.dim(), last.shape[1:]) != (start.dim(), start.shape[1:]):
            last = None
        elif last.numel() <= start.numel():
            torch.atleast_1d(start)[: len(torch.atleast_1d(last))] = last  # new classes are zero
        change, unit = weights - start, _unit(start, weights, self._extra)
        if weights in self._waiting:
            own = _FIRST_BITS * weights.numel() if self._base and last is None else 0
            budget = own + _allot(self._budget, weights.numel(), list(self._waiting.values()))
            if rows is None:
                change, spent = round_plainly(change, unit, budget)
            else:
                change, spent = round_carefully(change, rows, unit, budget)
            self._budget = max(0, self._budget + own - spent)
            del self._waiting[weights]
        else:
            # A bias weighs much and costs little, so it gets some six bits.
            fine = _power_of_two(change.square().mean().sqrt()) / 2 ** (4 + self._extra)
            change = _snap(change, max(unit, min(fine, UNIT / 2**self._extra)))
        weights.copy_(start + change + 0.0)


class _Affine(nn.Module):
    """Batch norm as two numbers a channel, not four. onnxruntime folds them into the kernel."""

    scale: Tensor
    shift: Tensor

    def __init__(self, norm: _Norm, drift: Tensor, dimensions: int, extra: int) -> None:
        super().__init__()
        assert norm.running_mean is not None
        assert norm.running_var is not None
        scale = norm.weight / (norm.running_var + norm.eps).sqrt()
        # The median, as a channel that never varies has a huge scale.
        scale = _snap(scale, _power_of_two(scale.abs().median()) / 2 ** (8 + extra))
        shift = _snap(norm.bias - scale * (norm.running_mean + drift), 2.0 ** -(7 + extra))
        shape = (-1, *[1] * (dimensions - 2))
        self.register_buffer("scale", scale.view(shape))
        self.register_buffer("shift", shift.view(shape))

    def forward(self, maps: Tensor) -> Tensor:
        return maps * self.scale + self.shift


def _unit(start: Tensor, weights: Tensor, extra: int) -> float:
    """That of the base's lattice. With none, the finest that a patch can tell from float32's."""
    for finer in _EXTRA_BITS:
        if finer >= extra and torch.equal(_snap(start, UNIT / 2**finer), start):
            return UNIT / (1 << finer)
    return _power_of_two(torch.maximum(start.abs().max(), weights.abs().max())) / 2**21


def _power_of_two(value: Tensor) -> float:
    """The next above `value`."""
    return 2.0 ** math.frexp(value)[1]


def _snap(values: Tensor, unit: float) -> Tensor:
    return (values / unit).round() * unit + 0.0  # the sum turns -0.0, which no integer is, into 0.0


def _means(maps: Tensor, axis: int) -> Tensor:
    maps = maps.movedim(axis, -1)[None]
    return maps.mean(dim=tuple(range(maps.dim() - 1)))


def _allot(budget: float, size: int, sizes: list[int]) -> float:
    """The part of `budget` bits for one of `sizes`.

    A bit a weight quarters a layer's squared error, whatever its size. So a small layer deserves
    more bits for each weight than a large one.
    """
    mean_log = sum(each * math.log2(each) for each in sizes) / sum(sizes)
    even = budget / sum(sizes)
    tilt = min(0.35, even / 4)  # less under a tight budget, which must starve no layer
    return min(budget, size * (even + tilt * (mean_log - math.log2(size))))
