"""The weights of a sparse model, and their rounding to what a release holds.

A release lists its non-zero weights. Each release keeps the last one's lists in their order and
adds one of its own, so a patch holds only new weights and small changes to the old.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from siftline_common.schema import Array

_STICKY = 0.75  # of a step: a weight moves only when it is this far off, or it would flicker
_MOST_LISTS = 32


def locate(features: Array, indexes: Array) -> tuple[Array, Array]:
    """The place of each index among the rising `features`, and whether it is there."""
    places = np.searchsorted(features[:-1], indexes)
    return places, features[places] == indexes


@dataclass(frozen=True)
class Weights:
    """`matrix` has a row for each of the rising `features`, and then the intercepts."""

    features: Array
    matrix: Array

    def over(self, features: Array) -> "Weights":
        places, known = locate(self.features, features)
        return Weights(features, np.vstack([self.matrix[places] * known[:, None], self.matrix[-1]]))


@dataclass(frozen=True)
class Listed:
    """Weights one by one. `lists` says how many each list has; within one, features rise."""

    features: Array
    columns: Array
    values: Array
    intercepts: Array
    lists: Array
    step: Array  # one number, or 0 if they are not rounded

    @classmethod
    def of(cls, weights: Weights, step: float = 0.0) -> "Listed":
        matrix = weights.matrix[:-1]
        kept = np.abs(matrix) > _STICKY * step
        kept[0, 0] |= not kept.any()  # a graph needs one
        rows, columns = np.nonzero(kept)
        values = _rounded(matrix[kept], step) if step else matrix[kept]
        features, count = weights.features[rows].astype(np.int32), np.array([len(rows)])
        intercepts = weights.matrix[-1]
        return cls(features, columns.astype(np.int16), values, intercepts, count, np.array([step]))

    def weights(self) -> Weights:
        features, rows = np.unique(self.features, return_inverse=True)
        matrix = np.zeros((len(features) + 1, len(self.intercepts)), np.float32)
        matrix[rows, self.columns], matrix[-1] = self.values, self.intercepts
        return Weights(features, matrix)

    def tensors(self) -> dict[str, Tensor]:
        return {name: torch.tensor(array) for name, array in vars(self).items()}

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> "Listed":
        return cls(*(tensors[name].numpy() for name in cls.__dataclass_fields__))


def round_weights(weights: Weights, base: Listed | None, step: float) -> Listed:
    """At about this step. It starts anew when `base` no longer suits, or is mostly dead weight."""
    if (
        base is None
        or not step / 2 < base.step.item() < step * 2
        or len(base.lists) >= _MOST_LISTS
        or (len(base.intercepts) == 1) != (weights.matrix.shape[1] == 1)
        or 2 * np.count_nonzero(base.values) < len(base.values)
    ):
        return Listed.of(weights, 2.0 ** round(math.log2(step)))
    step, rest = base.step.item(), weights.matrix.copy()
    rows, known = locate(weights.features, base.features)
    wanted = rest[rows, base.columns] * known
    stays = (np.abs(wanted - base.values) <= _STICKY * step) & (wanted != 0)
    rest[rows[known], base.columns[known]] = 0
    new = Listed.of(Weights(weights.features, rest), step)
    count = np.count_nonzero(new.values)
    return Listed(
        np.r_[base.features, new.features[:count]],
        np.r_[base.columns, new.columns[:count]],
        np.r_[np.where(stays, base.values, _rounded(wanted, step)), new.values[:count]],
        new.intercepts,
        np.r_[base.lists, count] if count else base.lists,
        base.step,
    )


def _rounded(values: Array, step: float) -> Array:
    return np.asarray(np.rint(values / step) * step + 0.0, np.float32)  # a patch has no −0
