"""The training loop. A first release, every retrain and every trial follow the same recipe."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from torch.optim.swa_utils import update_bn

from siftline_common.learning.augment import augment
from siftline_common.learning.course import Course, Progress, Watcher
from siftline_common.learning.devices import choose_device, has_bfloat16
from siftline_common.learning.lessons import Lessons
from siftline_common.learning.optimiser import Optimiser
from siftline_common.learning.settings import TrainingSettings
from siftline_common.learning.trainable import Trainable
from siftline_common.schema import Array, Layout, Table, sample_bytes

_FEWEST_STEPS = 100
_AUTO_STEPS = 450, 4000
_STEPS_PER_MISTAKE = 0.5
_TABLE_STEPS = 500
_PROBE_BATCHES = 8
_BATCH_VALUES = 4_000_000  # a step holds several float copies of its batch
_PAGE_BYTES = 250_000
_NORM_BATCHES = 20
_PRACTICE_SAMPLES = 1024
_WARM_UP = 0.1  # of the steps


def fit(
    network: Trainable,
    course: Course,
    settings: TrainingSettings,
    *,
    seed: int,
    warm: bool = False,
    watcher: Watcher | None = None,
) -> None:
    """Train `network`, and leave it on the CPU in eval mode."""
    began = time.perf_counter()
    layout, manner, first = network.layout, network.manner, course.first
    inputs, targets = first.inputs, first.targets
    size = batch_size(layout, settings)
    by_epochs = math.ceil(settings.epochs * len(inputs) / size)
    most = settings.steps
    if isinstance(most, str):
        most = _auto_steps(network, inputs, targets, size, warm)
    steps = min(most, max(_FEWEST_STEPS, by_epochs))
    rate = settings.learning_rate * (manner.warm_rate if warm else manner.rate)
    flips = settings.flips is True  # "auto" is for the caller to decide
    generator = torch.Generator().manual_seed(seed)
    bfloat16 = manner.bfloat16 and has_bfloat16(choose_device("cpu"))

    lessons = Lessons(network, inputs, targets, warm=warm, seed=seed)
    network.calibrate(inputs)
    for weights in network.train().parameters():
        if weights.dim() == 4:
            weights.data = weights.data.to(memory_format=torch.channels_last)
    optimiser = Optimiser(network)
    batches = lessons.batches(size)
    for step, chosen in enumerate(islice(batches, steps)):
        batch = torch.from_numpy(inputs[chosen])
        if manner.augment:
            batch = augment(batch, layout, generator, flips=flips)
        with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            logits, _ = network(batch)
        progress = (step + 0.5) / steps
        loss = lessons.loss(logits.float(), chosen, progress)
        loss.backward()
        optimiser.step(rate * _schedule(progress))
        if watcher and 10 * (step + 1) // steps > 10 * step // steps:
            paused = time.perf_counter()
            watcher(
                Progress(
                    (step + 1) / steps,
                    step + 1,
                    (step + 1) * size / len(inputs),
                    paused - began,
                    loss.item(),
                    float(np.mean(logits.argmax(dim=1).numpy() == targets[chosen])),
                    lambda samples: probabilities(network, samples),
                )
            )
            network.train()
            began += time.perf_counter() - paused
    if manner.refit_norms:
        # Batch norm has seen only augmented samples, and its averages lag behind the weights.
        plain = (torch.from_numpy(inputs[chosen]) for chosen in batches)
        update_bn(islice(plain, min(steps, _NORM_BATCHES)), network)
    network.eval()


def batch_size(layout: Layout, settings: TrainingSettings) -> int:
    return min(settings.batch_size, max(4, _BATCH_VALUES // math.prod(layout.shape)))


def probabilities(network: Trainable, inputs: Array) -> Array:
    """N×classes. It leaves `network` in eval mode."""
    device, page = (
        next(network.parameters()).device,
        1 + _PAGE_BYTES // sample_bytes(network.layout),
    )
    with torch.no_grad():
        logits = [
            network.eval()(torch.from_numpy(inputs[start : start + page].copy()).to(device))[0]
            for start in range(0, len(inputs), page)
        ]
    return torch.cat(logits).softmax(dim=1).cpu().numpy()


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
    network: Trainable, inputs: Array, settings: TrainingSettings, *, seed: int
) -> Tensor:
    """One large batch, drawn evenly from `inputs` and augmented as in training."""
    layout = network.layout
    size = min(_PRACTICE_SAMPLES, max(4, 2 * _BATCH_VALUES // math.prod(layout.shape)))
    generator = torch.Generator().manual_seed(seed)
    chosen = torch.randperm(len(inputs), generator=generator).numpy()
    batch = torch.from_numpy(inputs[np.resize(chosen, size)])
    if not network.manner.augment:
        return batch
    return augment(batch, layout, generator, flips=settings.flips is True)


def _auto_steps(network: Trainable, inputs: Array, targets: Array, size: int, warm: bool) -> int:
    """More steps where more samples are still answered wrongly, so a large easy set stays quick."""
    if isinstance(network.layout, Table):
        return _TABLE_STEPS  # its mistakes are mostly drift or chance, which no steps would mend
    mistakes = float(len(inputs))
    if warm:
        probe = np.linspace(0, len(inputs) - 1, _PROBE_BATCHES * size).astype(int)
        mistakes *= np.mean(probabilities(network, inputs[probe]).argmax(axis=1) != targets[probe])
    return int(np.clip(_STEPS_PER_MISTAKE * mistakes, *_AUTO_STEPS))


def _schedule(progress: float) -> float:
    return min(progress / _WARM_UP, (1 - progress) / (1 - _WARM_UP))
