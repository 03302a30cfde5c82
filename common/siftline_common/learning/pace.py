"""How fast a training learns at each step, and when it ends."""

import copy
import math
from typing import Protocol

import numpy as np
import torch

from siftline_common.learning.course import Synopsis
from siftline_common.learning.trainable import Trainable, probabilities

_WARM_UP = 0.1  # of a planned training
_WARM_UP_STEPS = 50
_TAIL = 4  # the average weighs step t as t to this power
_PATIENCE_EPOCHS, _PATIENCE_SHARE = 2, 0.25
_LEAST_GAINS = 0.001, 0.0005  # in the loss, and in the share of mistakes
_DOUBT = 0.01  # so that a few wrong labels do not decide the loss


class Pace(Protocol):
    @property
    def done(self) -> float:
        """From 0 to 1."""

    @property
    def result(self) -> Trainable:
        """The weights to use, were it to end now."""

    def rate(self, step: int, seconds: float) -> float:
        """The part of the peak rate for the next step. At 0, the training has ended."""


class Planned:
    """A linear rise and fall, over the steps or else over the time limit."""

    def __init__(self, network: Trainable, steps: int, limit_s: float) -> None:
        self.result = network
        self.done = 0.0
        self._steps = steps
        self._limit_s = limit_s

    def rate(self, step: int, seconds: float) -> float:
        progress, late = (step + 0.5) / self._steps, seconds / self._limit_s
        if step and late > _WARM_UP:  # no sooner, so that short trainings repeat exactly
            progress = max(progress, late)
        self.done = min(1.0, progress)
        return min(self.done / _WARM_UP, (1 - self.done) / (1 - _WARM_UP))


class Converging:
    """A constant rate, with the weights averaged in place of a fall, so that it can end anywhere.

    The loss and the mistakes on `check` are measured after each epoch. It ends when neither has
    fallen for two epochs and for a quarter of the steps. The loss alone would end it too soon, as
    smoothing and decay make a network more cautious even while its answers improve.
    """

    def __init__(
        self, network: Trainable, check: Synopsis, epoch_steps: int, limit_s: float
    ) -> None:
        self.result = copy.deepcopy(network)
        self.done = 0.0
        self._check = check
        self._epoch_steps = epoch_steps
        self._limit_s = limit_s
        self._best, self._best_step = np.full(2, math.inf), 0
        tensors = zip(self.result.state_dict().values(), network.state_dict().values(), strict=True)
        self._pairs = [pair for pair in tensors if pair[0].is_floating_point()]

    def rate(self, step: int, seconds: float) -> float:
        with torch.no_grad():
            for average, weights in self._pairs:
                average.lerp_(weights, (_TAIL + 1) / (step + _TAIL + 1))
        if step and step % self._epoch_steps == 0 and self._converged(step):
            self.done = 1
        self.done = min(1.0, max(self.done, seconds / self._limit_s if step else 0))
        return 0 if self.done == 1 else min(1, (step + 1) / _WARM_UP_STEPS)

    def _converged(self, step: int) -> bool:
        check = self._check
        answers = probabilities(self.result, check.inputs)
        own = answers[np.arange(len(check)), check.targets]
        loss = -np.log((own + _DOUBT) / (1 + _DOUBT)).mean()
        figures = np.array([loss, np.mean(answers.argmax(axis=1) != check.targets)])
        if (better := figures < self._best - _LEAST_GAINS).any():
            self._best, self._best_step = np.where(better, figures, self._best), step
        patience = max(_PATIENCE_EPOCHS * self._epoch_steps, _PATIENCE_SHARE * step, _WARM_UP_STEPS)
        return step - self._best_step >= patience
