"""Which samples a step trains on, and what it should learn from their labels."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from siftline_common.learning.networks import Network
from siftline_common.schema import Array, Table

_LABEL_SMOOTHING = 0.05


class Lessons:
    """Made before the first step. If `warm`, `network` still holds the last release's weights."""

    def __init__(
        self, network: Network, inputs: Array, targets: Array, *, warm: bool, seed: int
    ) -> None:
        self._layout = network.layout
        self._targets = targets
        self._seed = seed

    def batches(self, size: int) -> Iterator[Array]:
        """Positions of samples without end, from one shuffled pass after another."""
        random, count = np.random.default_rng(self._seed), len(self._targets)
        # Tables are in time order and drift, so half of each batch leans to the newest rows. Other
        # data often starts sorted by class, where leaning would skew the model.
        recent = size // 2 if isinstance(self._layout, Table) else 0
        order = np.empty(0, np.int64)
        while True:
            while len(order) < size:
                order = np.concatenate([order, random.permutation(count)])
            ages = (count * random.random(recent) ** 2).astype(np.int64)
            yield np.concatenate([order[: size - recent], count - 1 - ages])
            order = order[size - recent :]

    def loss(self, logits: Tensor, chosen: Array, progress: float) -> Tensor:
        """`progress` runs from 0 to 1 over the steps."""
        targets = torch.from_numpy(self._targets[chosen])
        return functional.cross_entropy(logits, targets, label_smoothing=_LABEL_SMOOTHING)
