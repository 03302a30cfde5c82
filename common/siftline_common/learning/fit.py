"""The training loop. A first release, every retrain and every trial follow the same recipe."""

import functools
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
from siftline_common.learning.pace import Converging, Pace, Planned
from siftline_common.learning.settings import TrainingSettings
from siftline_common.learning.sifting import sifted
from siftline_common.learning.trainable import Trainable, probabilities
from siftline_common.schema import Array, Layout, Table

_FEWEST_STEPS = 100
_AUTO_STEPS = 450, 4000
_STEPS_PER_MISTAKE = 0.5
_TABLE_STEPS = 500
_PROBE_BATCHES = 8
_BATCH_VALUES = 4_000_000  # a step holds several float copies of its batch
_NORM_BATCHES = 20
_PRACTICE_SAMPLES = 1024
_LARGE_STORE = 50_000  # more samples than this bring no more steps, and need less weight decay
_REPORTS = 10
_SIFT = 5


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
    clock, layout, manner = _Clock(), network.layout, network.manner
    size, device = batch_size(layout, settings), choose_device(settings.device)
    epoch_steps = math.ceil(len(course.first) / size)
    steps = _planned_steps(network.to(device), course, settings, warm)
    peak = settings.learning_rate * (manner.warm_rate if warm else manner.rate)
    flips = settings.flips is True  # "auto" is for the caller to decide
    generator = torch.Generator().manual_seed(seed)
    bfloat16 = manner.bfloat16 and has_bfloat16(device)

    network.cpu().calibrate(course.first.inputs)
    for weights in network.to(device).train().parameters():
        if weights.dim() == 4:
            weights.data = weights.data.to(memory_format=torch.channels_last)
    converge = settings.steps == "converge"
    decay = manner.weight_decay * min(1, _LARGE_STORE / course.stored)
    optimiser = Optimiser(network, decay, rotate=converge)
    pace: Pace = Planned(network, steps, settings.time_limit_s)
    if converge and course.check:
        pace = Converging(network, course.check, epoch_steps, settings.time_limit_s)
    lessons = Lessons(layout, network.classes, settings, seed)
    sift = (_SIFT if converge else 1) if settings.sift == "auto" else settings.sift
    batches = lessons.batches(sifted(course, network, sift, seed), size)

    def report() -> None:
        if watcher:
            loss, accuracy = lessons.take_figures()
            figures = step, step * size / len(course.first), clock.seconds, loss, accuracy
            with clock.paused():
                watcher(
                    Progress(pace.done, *figures, functools.partial(probabilities, pace.result))
                )
            network.train()

    step, reports, rate = 0, 0, pace.rate(0, 0)
    while rate:
        batch = next(batches)
        inputs = torch.from_numpy(batch.inputs)
        if manner.augment:
            inputs = augment(inputs, layout, generator, flips=flips)
        with torch.autocast(device.type, torch.bfloat16, enabled=bfloat16):
            logits, _ = network(inputs.to(device))
        lessons.loss(logits.float(), batch).backward()
        optimiser.step(peak * rate)
        step += 1
        rate = pace.rate(step, clock.seconds)
        long_epoch = step % epoch_steps == 0 and epoch_steps >= _FEWEST_STEPS
        if long_epoch or int(_REPORTS * pace.done) > reports:
            reports = int(_REPORTS * pace.done)
            report()

    if pace.result is not network:
        network.load_state_dict(pace.result.state_dict())
    if manner.refit_norms:
        if sift > 1:
            batches = lessons.batches(course, size)
        # Batch norm has seen only augmented samples, and its averages lag behind the weights.
        plain = (torch.from_numpy(batch.inputs) for batch in batches)
        update_bn(islice(plain, min(step, _NORM_BATCHES)), network, device)
    network.cpu().eval()


class _Clock:
    def __init__(self) -> None:
        self._began = time.perf_counter()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._began

    @contextmanager
    def paused(self) -> Iterator[None]:
        seconds = self.seconds
        yield
        self._began = time.perf_counter() - seconds


def batch_size(layout: Layout, settings: TrainingSettings) -> int:
    return min(settings.batch_size, max(4, _BATCH_VALUES // math.prod(layout.shape)))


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


def _planned_steps(
    network: Trainable, course: Course, settings: TrainingSettings, warm: bool
) -> int:
    size, most = batch_size(network.layout, settings), settings.steps
    if isinstance(most, str):
        most = _auto_steps(network, course, size, warm)
    return min(most, max(_FEWEST_STEPS, math.ceil(settings.epochs * len(course.first) / size)))


def _auto_steps(network: Trainable, course: Course, size: int, warm: bool) -> int:
    """More steps where more samples are still answered wrongly, so a large easy set stays quick."""
    if isinstance(network.layout, Table):
        return _TABLE_STEPS  # its mistakes are mostly drift or chance, which no steps would mend
    mistakes = float(min(course.stored, _LARGE_STORE) if course.draw else len(course.first))
    if warm:
        probe = course.first.take(
            np.linspace(0, len(course.first) - 1, _PROBE_BATCHES * size).astype(int)
        )
        mistakes *= np.mean(probabilities(network, probe.inputs).argmax(axis=1) != probe.targets)
    return int(np.clip(_STEPS_PER_MISTAKE * mistakes, *_AUTO_STEPS))
