"""The training loop. A first release and every retrain follow the same recipe."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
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
from siftline_common.schema import Array, Images, Layout, Table

_FEWEST_STEPS = 100
_AUTO_STEPS = 450, 4000
_STEPS_PER_MISTAKE = 0.5
_TABLE_STEPS = 500
_PROBE_BATCHES = 8
_WARM_RATE = 0.6  # a shorter way from the last release learns as much, and rounds more closely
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
    most = settings.steps
    if most == "auto":
        most = _auto_steps(network, inputs, targets, size, warm)
    steps = min(most, max(_FEWEST_STEPS, by_epochs))
    # The other networks are small enough to round closely at the whole rate, and tables drift.
    rate = settings.learning_rate * (_WARM_RATE if warm and isinstance(layout, Images) else 1)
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
        optimiser.step(rate * _schedule(progress))
        network.zero_grad()
    # Batch norm has seen only augmented samples, and its averages lag behind the weights.
    plain = (torch.from_numpy(inputs[chosen]) for chosen in batches)
    update_bn(islice(plain, min(steps, _NORM_BATCHES)), network)
    network.eval()


@contextmanager
def repeatable(seed: int, threads: int) -> Iterator[None]:
    """Fix torch's threads, and the generator that layers draw first weights from, for a while."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        torch.set_num_threads(before)


def practice_batch(
    layout: Layout, inputs: Array, settings: TrainingSettings, *, seed: int
) -> Tensor:
    """One large batch, drawn evenly from `inputs` and augmented as in training."""
    size = min(_PRACTICE_SAMPLES, max(4, 2 * _BATCH_VALUES // math.prod(layout.shape)))
    generator = torch.Generator().manual_seed(seed)
    chosen = torch.randperm(len(inputs), generator=generator).numpy()
    batch = torch.from_numpy(inputs[np.resize(chosen, size)])
    return augment(batch, layout, generator, flips=settings.flips is True)


def _auto_steps(network: Network, inputs: Array, targets: Array, size: int, warm: bool) -> int:
    """More steps where more samples are still answered wrongly, so a large easy set stays quick."""
    if isinstance(network.layout, Table):
        return _TABLE_STEPS  # its mistakes are mostly drift or chance, which no steps would mend
    mistakes = float(len(inputs))
    if warm:
        probe = np.linspace(0, len(inputs) - 1, _PROBE_BATCHES * size).astype(int).reshape(-1, size)
        with torch.no_grad():
            logits = torch.cat([network.eval()(torch.from_numpy(inputs[p]))[0] for p in probe])
        mistakes *= np.mean(logits.argmax(dim=1).numpy() != targets[probe.ravel()])
    return int(np.clip(_STEPS_PER_MISTAKE * mistakes, *_AUTO_STEPS))


def _has_bfloat16() -> bool:
    """Without these instructions torch emulates bfloat16, far slower than it runs float32."""
    return torch.cpu._is_avx512_bf16_supported()


def _schedule(progress: float) -> float:
    return min(progress / _WARM_UP, (1 - progress) / (1 - _WARM_UP))
