"""The training loop. A first release and every retrain follow the same recipe."""

import math
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from torch.optim.swa_utils import update_bn

from siftline_common.learning.augment import augment
from siftline_common.learning.lessons import Lessons
from siftline_common.learning.networks import Network
from siftline_common.learning.optimiser import Optimiser
from siftline_common.learning.settings import TrainingSettings
from siftline_common.schema import Array, Layout, Table

_FEWEST_STEPS = 100
_BATCH_VALUES = 4_000_000  # a step holds several float copies of its batch
_NORM_BATCHES = 20
_PRACTICE_SAMPLES = 1024
_WARM_UP = 0.1  # of the steps
_WEIGHT_DECAY = 0.05
_TABLE_WEIGHT_DECAY = 1.0  # augmentation does little for rows, so decay must hold them instead


def fit(
    network: Network,
    inputs: Array,
    targets: Array,
    settings: TrainingSettings,
    *,
    seed: int,
    warm: bool = False,
) -> None:
    """Train `network` on prepared samples in order of arrival, and leave it in eval mode."""
    layout = network.layout
    size = min(settings.batch_size, max(4, _BATCH_VALUES // math.prod(layout.shape)))
    by_epochs = math.ceil(settings.epochs * len(inputs) / size)
    steps = min(settings.steps, max(_FEWEST_STEPS, by_epochs))
    flips = settings.flips is True  # "auto" is for the caller to decide
    generator = torch.Generator().manual_seed(seed)
    # A table's network is too small to gain from bfloat16, and its numbers would lose digits.
    bfloat16 = not isinstance(layout, Table) and _has_bfloat16()

    lessons = Lessons(network, inputs, targets, warm=warm, seed=seed)
    network.calibrate(inputs)
    network.train().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimiser = Optimiser(
        network, _TABLE_WEIGHT_DECAY if isinstance(layout, Table) else _WEIGHT_DECAY
    )
    batches = lessons.batches(size)
    for step, chosen in enumerate(islice(batches, steps)):
        batch = augment(torch.from_numpy(inputs[chosen]), layout, generator, flips=flips)
        with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            logits, _ = network(batch)
        progress = (step + 0.5) / steps
        lessons.loss(logits.float(), chosen, progress).backward()
        optimiser.step(settings.learning_rate * _schedule(progress))
        network.zero_grad()
    # Batch norm has seen only augmented samples, and its averages lag behind the weights.
    plain = (torch.from_numpy(inputs[chosen]) for chosen in batches)
    update_bn(islice(plain, min(steps, _NORM_BATCHES)), network)
    network.eval()


def practice_batch(
    layout: Layout, inputs: Array, settings: TrainingSettings, *, seed: int
) -> Tensor:
    """One large batch, drawn evenly from `inputs` and augmented as in training."""
    size = min(_PRACTICE_SAMPLES, max(4, 2 * _BATCH_VALUES // math.prod(layout.shape)))
    generator = torch.Generator().manual_seed(seed)
    chosen = torch.randperm(len(inputs), generator=generator).numpy()
    batch = torch.from_numpy(inputs[np.resize(chosen, size)])
    return augment(batch, layout, generator, flips=settings.flips is True)


def _has_bfloat16() -> bool:
    """Without these instructions torch emulates bfloat16, far slower than it runs float32."""
    return torch.cpu._is_avx512_bf16_supported()


def _schedule(progress: float) -> float:
    return min(progress / _WARM_UP, (1 - progress) / (1 - _WARM_UP))
