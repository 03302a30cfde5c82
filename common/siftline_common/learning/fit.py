"""The training loop. A first release and every retrain follow the same recipe."""

import math
from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.adamw import adamw
from torch.optim.swa_utils import update_bn

from siftline_common.learning.augment import augment
from siftline_common.learning.networks import Network
from siftline_common.learning.settings import TrainingSettings
from siftline_common.schema import Array, Layout, Table

_FEWEST_STEPS = 100
_BATCH_VALUES = 4_000_000  # a step holds several float copies of its batch
_NORM_BATCHES = 20
_WARM_UP = 0.1  # of the steps
_LABEL_SMOOTHING = 0.05
_WEIGHT_DECAY = 0.05
_TABLE_WEIGHT_DECAY = 1.0  # augmentation does little for rows, so decay must hold them instead
_KERNEL_RATE = 7.5  # Muon's rate, in units of AdamW's
_MOMENTUM = 0.9


def fit(
    network: Network, inputs: Array, targets: Array, settings: TrainingSettings, *, seed: int
) -> None:
    """Train `network` on prepared samples in order of arrival, and leave it in eval mode."""
    layout = network.layout
    size = min(settings.batch_size, max(4, _BATCH_VALUES // math.prod(layout.shape)))
    by_epochs = math.ceil(settings.epochs * len(inputs) / size)
    steps = min(settings.steps, max(_FEWEST_STEPS, by_epochs))
    generator = torch.Generator().manual_seed(seed)
    # A table's network is too small to gain from bfloat16, and its numbers would lose digits.
    bfloat16 = not isinstance(layout, Table) and _has_bfloat16()

    network.calibrate(inputs)
    network.train().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimiser = _Optimiser(
        network, _TABLE_WEIGHT_DECAY if isinstance(layout, Table) else _WEIGHT_DECAY
    )
    batches = _batches(layout, len(inputs), size, seed)
    for step, chosen in enumerate(islice(batches, steps)):
        batch = augment(torch.from_numpy(inputs[chosen]), layout, generator, flips=settings.flips)
        with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            logits, _ = network(batch)
        loss = functional.cross_entropy(
            logits.float(), torch.from_numpy(targets[chosen]), label_smoothing=_LABEL_SMOOTHING
        )
        loss.backward()
        optimiser.step(settings.learning_rate * _schedule((step + 0.5) / steps))
        network.zero_grad()
    # Batch norm has seen only augmented samples, and its averages lag behind the weights.
    plain = (torch.from_numpy(inputs[chosen]) for chosen in batches)
    update_bn(islice(plain, min(steps, _NORM_BATCHES)), network)
    network.eval()


def _has_bfloat16() -> bool:
    """Without these instructions torch emulates bfloat16, far slower than it runs float32."""
    return torch.cpu._is_avx512_bf16_supported()


def _schedule(progress: float) -> float:
    return min(progress / _WARM_UP, (1 - progress) / (1 - _WARM_UP))


def _batches(layout: Layout, count: int, size: int, seed: int) -> Iterator[Array]:
    """Positions of samples without end, from one shuffled pass after another."""
    random = np.random.default_rng(seed)
    # Tables are in time order and drift, so half of each batch leans to the newest rows. Other
    # data often starts sorted by class, where leaning would skew the model.
    recent = size // 2 if isinstance(layout, Table) else 0
    order = np.empty(0, np.int64)
    while True:
        while len(order) < size:
            order = np.concatenate([order, random.permutation(count)])
        ages = (count * random.random(recent) ** 2).astype(np.int64)
        yield np.concatenate([order[: size - recent], count - 1 - ages])
        order = order[size - recent :]


class _Optimiser:
    """Muon for convolution kernels, and AdamW for the rest.

    Muon steps along the momentum with its singular values evened out, so weak directions learn as
    fast as strong ones. That matters when a retrain has only some hundred steps. The classes in
    `torch.optim` are no use here: its Muon takes no kernels, and each spends over a second on
    importing the compiler.
    """

    def __init__(self, network: nn.Module, weight_decay: float) -> None:
        self._decay = weight_decay
        self._kernels = [(p, torch.zeros_like(p)) for p in network.parameters() if p.dim() > 2]
        self._others: list[Tensor] = [p for p in network.parameters() if p.dim() <= 2]
        self._means = [torch.zeros_like(p) for p in self._others]
        self._squares = [torch.zeros_like(p) for p in self._others]
        self._counts = [torch.zeros(()) for _ in self._others]

    def step(self, rate: float) -> None:
        with torch.no_grad():
            self._step_kernels(_KERNEL_RATE * rate)
            adamw(
                self._others,
                [_gradient(p) for p in self._others],
                self._means,
                self._squares,
                [],
                self._counts,
                fused=True,
                amsgrad=False,
                beta1=_MOMENTUM,
                beta2=0.99,
                lr=rate,
                weight_decay=self._decay,
                eps=1e-8,
                maximize=False,
            )

    def _step_kernels(self, rate: float) -> None:
        for kernel, momentum in self._kernels:
            gradient = _gradient(kernel)
            momentum.lerp_(gradient, 1 - _MOMENTUM)
            direction = _orthogonalise(gradient.lerp(momentum, _MOMENTUM).flatten(1))
            kernel.mul_(1 - rate * self._decay).sub_(direction.view(kernel.shape), alpha=rate)


def _gradient(parameter: Tensor) -> Tensor:
    assert parameter.grad is not None
    return parameter.grad


def _orthogonalise(matrix: Tensor) -> Tensor:
    """Push the singular values towards 1, by Muon's quintic Newton-Schulz iteration."""
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(3):
        gram = matrix @ matrix.T
        matrix = 3.4445 * matrix + (-4.775 * gram + 2.0315 * gram @ gram) @ matrix
    return matrix
