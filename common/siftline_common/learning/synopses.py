"""Drawing a synopsis as the settings ask. This module does not import torch."""

import functools
from collections.abc import Callable

import numpy as np

from siftline_common.errors import InputError
from siftline_common.learning.settings import SynopsisSettings
from siftline_common.plugins import load_object
from siftline_common.schema import Array
from siftline_common.summaries.reservoirs import Arrivals, Recent, Reservoir, Stratified, Weighted

_PAGE = 100_000

Drawer = Callable[[Arrivals, int, np.random.Generator], Array]


def load_drawer(settings: SynopsisSettings) -> Drawer:
    """It gives the rows of at most so many of the arrivals, in order."""
    kinds: dict[str, Callable[[int, np.random.Generator], Reservoir]] = {
        "uniform": Weighted,
        "weighted": Weighted,
        "stratified": Stratified,
        "recent": functools.partial(Recent, half_life=settings.half_life),
    }
    make = kinds.get(settings.kind) or load_object(settings.kind)

    def draw(arrivals: Arrivals, size: int, rng: np.random.Generator) -> Array:
        if len(arrivals) <= size:
            return np.arange(len(arrivals))
        try:
            reservoir, page = make(size, rng), max(_PAGE, size)
            for start in range(0, len(arrivals), page):
                reservoir.offer(arrivals.take(slice(start, start + page)))
            keys = np.sort(reservoir.kept())
        except Exception as error:  # a user's reservoir may raise anything
            raise InputError(f"{settings.kind} failed: {type(error).__name__}: {error}") from error
        rows = np.searchsorted(arrivals.keys[:-1], keys)
        if not 0 < len(keys) <= size or (arrivals.keys[rows] != keys).any():
            raise InputError(f"{settings.kind} must keep 1 to {size:,} of the keys offered")
        return rows

    return draw
