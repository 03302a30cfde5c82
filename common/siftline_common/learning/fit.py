"""The training loop."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch.nn import functional
from torch.optim.adamw import adamw

from siftline_common.learning.augment import augment
from siftline_common.learning.networks import Network
from siftline_common.learning.settings import TrainingSettings
from siftline_common.schema import Array

_FEWEST_STEPS = 100
_WARM_UP = 0.1
_WEIGHT_DECAY = 0.05
_SMOOTHING = 0.05


def step_count(samples: int, settings: TrainingSettings) -> int:
    by_epochs = math.ceil(settings.epochs * samples / settings.batch_size)
    return min(settings.steps, max(_FEWEST_STEPS, by_epochs))


def fit(
    network: Network, inputs: Array, targets: Array, settings: TrainingSettings, *, seed: int
) -> None:
    """Train `network` in place on prepared samples, and leave it in evaluation mode."""
    generator = torch.Generator().manual_seed(seed)
    steps = step_count(len(inputs), settings)
    network.calibrate(inputs)
    network.to(memory_format=torch.channels_last).train()
    parameters = list(network.parameters())
    means = [torch.zeros_like(p) for p in parameters]
    squares = [torch.zeros_like(p) for p in parameters]
    counts = [torch.zeros(()) for _ in parameters]
    for step, chosen in zip(range(steps), _batches(len(inputs), settings.batch_size, seed)):
        batch = torch.from_numpy(inputs[chosen])
        logits, _ = network(augment(batch, network.layout, generator, flips=settings.flips))
        loss = functional.cross_entropy(
            logits, torch.from_numpy(targets[chosen]), label_smoothing=_SMOOTHING
        )
        loss.backward()
        progress = (step + 0.5) / steps
        rate = settings.learning_rate * min(progress / _WARM_UP, (1 - progress) / (1 - _WARM_UP))
        with torch.no_grad():
            adamw(
                parameters,
                [p.grad for p in parameters],
                means,
                squares,
                [],
                counts,
                fused=True,
                amsgrad=False,
                beta1=0.9,
                beta2=0.99,
                lr=rate,
                weight_decay=_WEIGHT_DECAY,
                eps=1e-8,
                maximize=False,
            )
        network.zero_grad()
    network.eval()


def _batches(samples: int, size: int, seed: int) -> Iterator[Array]:
    random = np.random.default_rng(seed)
    order = np.empty(0, np.int64)
    while True:
        while len(order) < size:
            order = np.concatenate([order, random.permutation(samples)])
        yield order[:size]
        order = order[size:]
