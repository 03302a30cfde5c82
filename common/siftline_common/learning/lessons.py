"""Which samples a step trains on, and what it should learn from their labels."""

import math
from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from siftline_common.learning.course import Course, Synopsis
from siftline_common.learning.settings import TrainingSettings
from siftline_common.schema import Array, Layout, in_time_order

_LABEL_SMOOTHING = 0.05
_RARE = 0.5  # of an even share
_STRAY = 0.1  # of an even share; a class made of typos says nothing of how often labels slip
_BELIEF_KEPT = 0.7  # at each visit to a sample
_COUNTS_KEPT = 0.99  # at each step
_REMEMBERED, _REMEMBERED_BELIEFS = 2**17, 2**24  # samples, and samples × classes
_TABLE_RECENCY = 0.5
_SURE = 0.5  # the part of a batch on which wrong labels are counted
_CONVINCED = 0.6, 0.8  # the median belief at which the network has no say, and all of it


class Lessons:
    def __init__(self, layout: Layout, classes: int, settings: TrainingSettings, seed: int) -> None:
        is_table = in_time_order(layout)
        self._random = np.random.default_rng(seed)
        # Tables are in time order and drift, so part of each batch leans to the newest rows. Other
        # data often starts sorted by class, where leaning would skew the model.
        self._recency = (
            _TABLE_RECENCY * is_table if settings.recency == "auto" else settings.recency
        )
        # A table's network is held too tightly to memorise a wrong label. And rows drift, so there
        # a label that contradicts the last release is often the very thing to learn.
        self._doubts = None if is_table else _Doubts(classes)
        self._figures = np.zeros(3)  # batches, and the sums of their losses and accuracies

    def batches(self, course: Course, size: int) -> Iterator[Synopsis]:
        """Without end."""
        synopsis = course.first
        while course.draw:
            yield from islice(self._passes(synopsis, size), math.ceil(len(synopsis) / size))
            synopsis = course.draw()
        yield from self._passes(synopsis, size)

    def loss(self, logits: Tensor, batch: Synopsis) -> Tensor:
        targets, answered = batch.targets, logits.detach().cpu()
        if self._doubts:
            targets = self._doubts.likely_classes(batch, answered.softmax(dim=1).numpy())
        loss = functional.cross_entropy(
            logits, torch.from_numpy(targets).to(logits.device), label_smoothing=_LABEL_SMOOTHING
        )
        right = np.count_nonzero(answered.numpy().argmax(axis=1) == batch.targets)
        self._figures += 1, loss.item(), right / len(batch)
        return loss

    def take_figures(self) -> tuple[float, float]:
        """The mean loss and accuracy of the batches since the last call."""
        (count, loss, accuracy), self._figures = self._figures.tolist(), np.zeros(3)
        return loss / count, accuracy / count

    def _passes(self, synopsis: Synopsis, size: int) -> Iterator[Synopsis]:
        """One shuffled pass after another."""
        random, count, recent = self._random, len(synopsis), int(self._recency * size)
        repeats, order = _repeats(synopsis.targets), np.empty(0, np.int64)
        while True:
            while len(order) < size:
                times = (repeats + random.random(count)).astype(np.int64)
                order = np.concatenate([order, random.permutation(np.arange(count).repeat(times))])
            ages = (count * random.random(recent) ** 2).astype(np.int64)
            yield synopsis.take(np.concatenate([order[: size - recent], count - 1 - ages]))
            order = order[size - recent :]


def _repeats(targets: Array) -> Array:
    """How often a pass shows each sample, on average.

    A rare class is lifted by the square root of its shortfall: enough for it to be learnt, without
    teaching that it is common.
    """
    counts = np.bincount(targets)
    enough = _RARE * counts[counts > 0].mean()
    return np.asarray(np.sqrt(np.maximum(enough / counts[targets], 1)))


class _Doubts:
    """Weighs each label against what the network believes, by how often labels are wrong.

    That rate is measured as training goes, on the network's surest answers. Wrong labels fall on
    all classes, so the median class gives the rate. A label that is contradicted far more often
    than that, or is seldom predicted, marks something yet to be learnt, and is taken as given.
    """

    def __init__(self, classes: int) -> None:
        slots = min(_REMEMBERED, _REMEMBERED_BELIEFS // classes)
        self._beliefs = np.zeros((slots, classes), np.float32)
        self._owners = np.zeros(slots, np.int64)  # the key of the sample that has each slot
        # For each label: samples, those predicted, sure answers against it, and chances of that.
        self._counts = np.zeros((4, classes))

    def likely_classes(self, batch: Synopsis, probabilities: Array) -> Array:
        """N×classes: the chance that each is the true one."""
        # One odd augmentation can hide a sample's class, but a wrong label is wrong every time.
        slots, labels = batch.keys % len(self._owners), batch.targets
        earlier = self._beliefs[slots] * (self._owners[slots] == batch.keys)[:, None]
        beliefs = self._beliefs[slots] = _BELIEF_KEPT * earlier + probabilities
        self._owners[slots] = batch.keys
        beliefs = beliefs / beliefs.sum(axis=1, keepdims=True)
        slip, suspect = self._measure(beliefs, labels)
        classes = beliefs.shape[1]
        given = (labels[:, None] == np.arange(classes)).astype(np.float32)
        # Bayes' rule. Squaring undoes the caution that smoothing and the wrong labels have taught.
        likely = beliefs**2 * np.where(given, 1 - slip * (classes - 1), slip) + 1e-12 * given
        likely /= likely.sum(axis=1, keepdims=True)
        # A network that is still unsure would overrule just the labels that it has most need of.
        say = suspect[labels] * np.interp(np.median(beliefs.max(axis=1)), _CONVINCED, (0, 1))
        return np.asarray(given + say[:, None] * (likely - given), np.float32)

    def _measure(self, beliefs: Array, labels: Array) -> tuple[float, Array]:
        """The chance of slipping to one particular wrong label, and how far to suspect each."""
        classes, predicted = beliefs.shape[1], beliefs.argmax(axis=1)
        sure = np.argsort(-beliefs.max(axis=1))[: max(1, int(_SURE * len(labels)))]
        agreed = predicted == labels
        self._counts *= _COUNTS_KEPT
        self._counts += [
            np.bincount(labels, minlength=classes),
            np.bincount(labels, agreed, classes),
            np.bincount(labels[sure], ~agreed[sure], classes),
            len(sure) - np.bincount(predicted[sure], minlength=classes),
        ]
        seen, agreements, contradictions, chances = self._counts
        slips = contradictions / (chances + 1)
        real = np.sort(slips[seen >= _STRAY * seen.mean()])
        slip = min(float(real[(len(real) - 1) // 2]), 1 / classes)
        scattered = np.minimum(2 * slip / (slips + 1e-12), 1)
        return slip, scattered * np.minimum(2 * agreements / (seen + 1), 1)
