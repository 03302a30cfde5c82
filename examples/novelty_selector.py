"""A selector of your own: prefer hard samples that are unlike those seen so far.

siftline-sim run --data DATA --out out --share 0.05 --selector examples/novelty_selector.py:Novelty
"""

import numpy as np
from numpy.typing import NDArray

from siftline_edge import Batch


class Novelty:
    """Scores difficulty, times the distance from the site's average embedding."""

    def __init__(self) -> None:
        self._release = 0
        self._total: NDArray[np.float64] = np.zeros(0)
        self._count = 0

    def score(self, batch: Batch) -> NDArray[np.float64]:
        if batch.release != self._release:  # each release has an embedding of its own
            self._release, self._count = batch.release, 0
            self._total = np.zeros(batch.embeddings.shape[1])
        if not batch.revisit or not self._count:  # count each sample once
            self._total += batch.embeddings.sum(axis=0)
            self._count += len(batch)
        distance = np.linalg.norm(batch.embeddings - self._total / self._count, axis=1)

        rows = np.arange(len(batch))
        answer = batch.probabilities.argmax(axis=1)
        wanted = np.where(batch.labels >= 0, batch.labels, answer)
        difficulty = 1 - batch.probabilities[rows, wanted]
        blank = [not sample.any() for sample in batch.inputs]  # as from a covered camera
        return np.where(blank, np.nan, difficulty * distance)  # NaN is never selected
