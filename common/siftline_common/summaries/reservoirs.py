"""Reservoirs: a bounded random draw from a stream, made in one pass.

Each sample gets the priority weight / u, with u uniform on (0, 1], and the highest priorities stay.
So a sample's chance is proportional to its weight, until that chance is 1.
"""

import math
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np

from siftline_common.schema import Array

_RESERVED = 0.1  # of a stratified reservoir, in even parts for the classes


@dataclass(frozen=True)
class Arrivals:
    """Some samples of a stream. Keys are distinct integers, which count up with arrival."""

    keys: Array
    targets: Array  # positions among the classes
    weights: Array

    def __len__(self) -> int:
        return len(self.keys)

    def take(self, rows: Array | slice) -> "Arrivals":
        return Arrivals(self.keys[rows], self.targets[rows], self.weights[rows])


@runtime_checkable
class Reservoir(Protocol):
    """One is made as `Kind(size, rng)`."""

    def offer(self, arrivals: Arrivals) -> None: ...

    def kept(self) -> Array:
        """The keys of at most `size` of the samples offered."""


class Weighted:
    """With equal weights it is the uniform reservoir.

    >>> reservoir = Weighted(2, np.random.default_rng(0))
    >>> reservoir.offer(Arrivals(np.arange(4), np.zeros(4, int), np.array([1e9, 1, 1, 1e9])))
    >>> reservoir.kept().tolist()
    [0, 3]
    """

    def __init__(self, size: int, rng: np.random.Generator) -> None:
        self._size = size
        self._rng = rng
        self._keys, self._targets = np.zeros((2, 0), np.int64)
        self._priorities = np.zeros(0)  # as logarithms, which cannot overflow

    def offer(self, arrivals: Arrivals) -> None:
        drawn = self._log_weights(arrivals) + self._rng.standard_exponential(len(arrivals))
        priorities = np.concatenate([self._priorities, drawn])
        targets = np.concatenate([self._targets, arrivals.targets])
        keys = np.concatenate([self._keys, arrivals.keys])
        stay = self._staying(priorities, targets) if len(keys) > self._size else slice(None)
        self._keys, self._targets, self._priorities = keys[stay], targets[stay], priorities[stay]

    def kept(self) -> Array:
        return np.sort(self._keys)

    def _log_weights(self, arrivals: Arrivals) -> Array:
        return np.asarray(np.log(arrivals.weights))

    def _staying(self, priorities: Array, targets: Array) -> Array:
        return _highest(priorities, self._size)


class Recent(Weighted):
    """A sample's weight halves each time the keys have gone on by `half_life`."""

    def __init__(self, size: int, rng: np.random.Generator, half_life: float) -> None:
        super().__init__(size, rng)
        self._growth = math.log(2) / half_life

    def _log_weights(self, arrivals: Arrivals) -> Array:
        # Lifting new samples ranks them as lowering all the old ones would.
        return np.asarray(super()._log_weights(arrivals) + self._growth * arrivals.keys)


class Stratified(Weighted):
    """Each class keeps some places, so a rare one survives. The common ones keep their ratios."""

    def _staying(self, priorities: Array, targets: Array) -> Array:
        stay, present = _highest(priorities, self._size), np.bincount(targets)
        places = math.ceil(_RESERVED * self._size / np.count_nonzero(present))
        short = np.bincount(targets[stay], minlength=len(present)) < np.minimum(present, places)
        if not short.any():
            return stay
        rows = np.union1d(stay, np.flatnonzero(short[targets]))
        rows = rows[np.lexsort((-priorities[rows], targets[rows]))]
        ranks = np.arange(len(rows)) - np.searchsorted(targets[rows], targets[rows])
        return np.asarray(
            rows[np.lexsort((-priorities[rows], np.minimum(ranks, places)))[: self._size]]
        )


def _highest(priorities: Array, count: int) -> Array:
    return np.argpartition(priorities, -count)[-count:]
