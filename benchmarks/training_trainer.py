"""The time to 99% on MNIST: Siftline's trainer, and a plain PyTorch loop on the same network.

Both anneal their rate, so neither can be stopped midway. Each trains afresh on ever longer
schedules, and its time is interpolated where the mean test accuracy of the seeds passes the goal.
"""

import itertools
import math
import time
from collections.abc import Callable
from pathlib import Path

import click
import numpy as np
import torch
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from siftline_common.learning.course import Course
from siftline_common.learning.fit import fit, repeatable
from siftline_common.learning.networks import Network
from siftline_common.learning.settings import Recipe, TrainingSettings
from siftline_common.learning.trainable import probabilities
from siftline_common.schema import Array, Images, Schema

GOAL = 0.99
_SEEDS = 3
_SCHEDULES = [round(200 * 2 ** (rung / 2)) for rung in range(10)]  # in steps
_SCHEMA = Schema(Images((28, 28)), tuple("0123456789"))
# The best of those tried with the last 10,000 training images held out.
_PLAIN_RATE, _PLAIN_BATCH = 0.01, 64

Trainer = Callable[[Network, Array, Array, int, int], None]


def ours(network: Network, images: Array, targets: Array, steps: int, seed: int) -> None:
    fit(network, Course.whole(images, targets), TrainingSettings(steps=steps), seed=seed)


def plain(network: Network, images: Array, targets: Array, steps: int, seed: int) -> None:
    """Fused AdamW on one cycle, channels last, from tensors in memory."""
    network.calibrate(images)
    network.to(memory_format=torch.channels_last)
    samples = TensorDataset(torch.from_numpy(images), torch.from_numpy(targets))
    shuffler = torch.Generator().manual_seed(seed)
    loader = DataLoader(samples, _PLAIN_BATCH, shuffle=True, drop_last=True, generator=shuffler)
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, _PLAIN_RATE, total_steps=steps)
    epochs = itertools.chain.from_iterable(itertools.repeat(loader))
    for inputs, labels in itertools.islice(epochs, steps):
        optimiser.zero_grad()
        functional.cross_entropy(network(inputs)[0], labels, label_smoothing=0.05).backward()
        optimiser.step()
        schedule.step()


def trainer_figures(data: Path, *, quick: bool) -> dict[str, float]:
    with np.load(data / "mnist.npz") as archive:
        mnist = dict(archive)
    seeds = range(1 if quick else _SEEDS)
    seconds, plain_seconds = (_seconds_to_goal(each, mnist, seeds) for each in (ours, plain))
    return {
        "trainer_speedup": plain_seconds / seconds,
        "trainer_seconds": seconds,
        "plain_loop_seconds": plain_seconds,
    }


def _seconds_to_goal(trainer: Trainer, mnist: dict[str, Array], seeds: range) -> float:
    def run(steps: int, seed: int) -> tuple[float, float]:
        with repeatable(seed, threads=1):
            network, began = Network(_SCHEMA, Recipe()), time.process_time()
            trainer(network, mnist["x_train"], mnist["y_train"].astype(np.int64), steps, seed)
            seconds = time.process_time() - began
            answers = probabilities(network, mnist["x_test"]).argmax(axis=1)
        return float(np.mean(answers == mnist["y_test"])), seconds

    run(10, 0)  # so that neither pays for imports and first calls
    curve = []
    for steps in _SCHEDULES:
        curve.append(np.mean([run(steps, seed) for seed in seeds], axis=0))
        accuracy, seconds = curve[-1]
        click.echo(f"{trainer.__name__:<6} {steps:>5,} steps  {accuracy:.2%}  {seconds:.1f} s")
        if accuracy >= GOAL:
            return float(np.interp(GOAL, *np.transpose(curve[-2:])))
    return math.inf
