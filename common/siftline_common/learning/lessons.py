"""Which samples a step trains on, and what it should learn from their labels."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from siftline_common.learning.trainable import Trainable
from siftline_common.schema import Array, Table

_LABEL_SMOOTHING = 0.05
_RARE = 0.5  # of an even share
_STRAY = 0.1  # of an even share; a class made of typos says nothing of how often labels slip
_BELIEF_KEPT = 0.7  # at each visit to a sample
_COUNTS_KEPT = 0.99  # at each step
_SURE = 0.5  # the part of a batch on which wrong labels are counted
_CONVINCED = 0.6, 0.8  # the median belief at which the network has no say, and all of it


class Lessons:
    """Made before the first step. If `warm`, `network` still holds the last release's weights."""

    def __init__(
        self, network: Trainable, inputs: Array, targets: Array, *, warm: bool, seed: int
    ) -> None:
        self._is_table = isinstance(network.layout, Table)
        self._targets = targets
        self._seed = seed
        # A table's network is held too tightly to memorise a wrong label. And rows drift, so there
        # a label that contradicts the last release is often the very thing to learn.
        self._doubts = None if self._is_table else _Doubts(targets, network.classes)

    def batches(self, size: int) -> Iterator[Array]:
        """Positions of samples without end, from one shuffled pass after another."""
        random, count = np.random.default_rng(self._seed), len(self._targets)
        # Tables are in time order and drift, so half of each batch leans to the newest rows. Other
        # data often starts sorted by class, where leaning would skew the model.
        recent = size // 2 if self._is_table else 0
        repeats = self._repeats()
        order = np.empty(0, np.int64)
        while True:
            while len(order) < size:
                times = (repeats + random.random(count)).astype(np.int64)
                order = np.concatenate([order, random.permutation(np.arange(count).repeat(times))])
            ages = (count * random.random(recent) ** 2).astype(np.int64)
            yield np.concatenate([order[: size - recent], count - 1 - ages])
            order = order[size - recent :]

    def loss(self, logits: Tensor, chosen: Array, progress: float) -> Tensor:
        """`progress` runs from 0 to 1 over the steps."""
        targets = self._targets[chosen]
        if self._doubts:
            targets = self._doubts.likely_classes(chosen, logits.detach().softmax(dim=1).numpy())
        return functional.cross_entropy(
            logits, torch.from_numpy(targets), label_smoothing=_LABEL_SMOOTHING
        )

    def _repeats(self) -> Array:
        """How often a pass shows each sample, on average.

        A rare class is lifted by the square root of its shortfall: enough for it to be learnt,
        without teaching that it is common.
        """
        counts = np.bincount(self._targets)
        enough = _RARE * counts[counts > 0].mean()
        return np.asarray(np.sqrt(np.maximum(enough / counts[self._targets], 1)))


class _Doubts:
    """Weighs each label against what the network believes, by how often labels are wrong.

    That rate is measured as training goes, on the network's surest answers. Wrong labels fall on
    all classes, so the median class gives the rate. A label that is contradicted far more often
    than that, or is seldom predicted, marks something yet to be learnt, and is taken as given.
    """

    def __init__(self, targets: Array, classes: int) -> None:
        self._targets = targets
        self._beliefs = np.zeros((len(targets), classes), np.float32)
        # For each label: samples, those predicted, sure answers against it, and chances of that.
        self._counts = np.zeros((4, classes))

    def likely_classes(self, chosen: Array, probabilities: Array) -> Array:
        """N×classes: the chance that each is the true one."""
        # One odd augmentation can hide a sample's class, but a wrong label is wrong every time.
        beliefs = self._beliefs[chosen] = _BELIEF_KEPT * self._beliefs[chosen] + probabilities
        beliefs = beliefs / beliefs.sum(axis=1, keepdims=True)
        labels = self._targets[chosen]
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
