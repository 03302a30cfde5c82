"""What a selector is given."""

from dataclasses import dataclass

import numpy as np

from siftline_common.samples.labels import UNKNOWN_CLASS, UNLABELLED
from siftline_common.schema import Array

__all__ = ["UNKNOWN_CLASS", "UNLABELLED", "Batch"]


@dataclass(frozen=True)
class Batch:
    """N samples, and what the serving release makes of them.

    `labels` holds a position in `classes`, or UNLABELLED, or UNKNOWN_CLASS for a label that the
    model has yet to learn. `revisit` is true when the samples have been scored before, and a label
    or a new release has come since.
    """

    ids: Array  # N, int64
    inputs: Array  # N prepared samples
    probabilities: Array  # N×classes
    embeddings: Array  # N×features
    labels: Array  # N, int64
    classes: tuple[str, ...]
    release: int
    revisit: bool = False
    costs: Array | None = None  # N sizes on the link, 1 being typical; None if bytes are no limit

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def labelled(self) -> Array:
        return np.asarray(self.labels != UNLABELLED)

    @property
    def draws(self) -> Array:
        """Uniform from 0 to 1. A hash of the id (SplitMix64), so waiting earns no second draw."""
        bits = (self.ids + 1).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
        return np.asarray(bits / 2.0**64)
