"""What a training is given, and what it tells as it goes. This module does not import torch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from siftline_common.learning.settings import SynopsisSettings
from siftline_common.learning.synopses import load_drawer
from siftline_common.schema import Array
from siftline_common.summaries.reservoirs import Arrivals


@dataclass(frozen=True)
class Synopsis:
    """Prepared samples in order of arrival.

    A sample has the same key in every synopsis, and keys count up."""

    inputs: Array
    targets: Array  # int64 positions among the classes
    keys: Array

    def __len__(self) -> int:
        return len(self.targets)

    def take(self, rows: Array) -> "Synopsis":
        return Synopsis(self.inputs[rows], self.targets[rows], self.keys[rows])

    @classmethod
    def joined(cls, parts: list["Synopsis"]) -> "Synopsis":
        whole = cls(*map(np.concatenate, zip(*(vars(p).values() for p in parts), strict=True)))
        return whole.take(whole.keys.argsort(kind="stable"))


@dataclass(frozen=True)
class Course:
    """The synopsis of the first epoch, of `stored` samples in all.

    With `draw`, each later epoch gets a fresh one: that is Sample-and-Learn. `check` has samples
    that no synopsis holds, by which a training can tell that it has converged. A network that goes
    on from earlier weights is first offered to `instead`, which says whether it has trained it.
    """

    first: Synopsis
    stored: int
    draw: Callable[[], Synopsis] | None = None
    check: Synopsis | None = None
    instead: Callable[[Any, "Course"], bool] | None = None

    @classmethod
    def whole(cls, inputs: Array, targets: Array) -> "Course":
        return cls(Synopsis(inputs, targets, np.arange(len(targets))), len(targets))

    @classmethod
    def drawn(cls, pool: Synopsis, settings: SynopsisSettings, seed: int) -> "Course":
        """From samples in memory, as a retrain draws from the store."""
        if len(pool) <= settings.size:
            return cls(pool, len(pool))
        rng, drawer = np.random.default_rng(seed), load_drawer(settings)
        arrivals = Arrivals(pool.keys, pool.targets, np.ones(len(pool)))

        def draw() -> Synopsis:
            return pool.take(drawer(arrivals, settings.size, rng))

        return cls(draw(), len(pool), draw if settings.fresh else None)

    def mapped(self, change: Callable[[Array], Array]) -> "Course":
        """With `change` applied to the inputs of every synopsis."""

        def changed(synopsis: Synopsis) -> Synopsis:
            return replace(synopsis, inputs=change(synopsis.inputs))

        draw = self.draw
        return Course(
            changed(self.first),
            self.stored,
            None if draw is None else lambda: changed(draw()),
            None if self.check is None else changed(self.check),
            self.instead,
        )


@dataclass(frozen=True)
class Progress:
    """`loss` and `accuracy` are on the batches since the last report."""

    done: float  # from 0 to 1
    steps: int
    epochs: float
    seconds: float
    loss: float
    accuracy: float
    probabilities: Callable[[Array], Array]  # of prepared samples, by the weights as they are


# It hears of each tenth of a training and of each long epoch, and may end it by raising. The time
# that it takes is not counted.
Watcher = Callable[[Progress], None]
