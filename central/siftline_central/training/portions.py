"""Parts of a set of samples, drawn class by class."""

import numpy as np

from siftline_common.metric import Metric
from siftline_common.samples.labels import class_names, positions
from siftline_common.schema import Array

_FEWEST_TO_SPARE = 20  # a smaller class needs every sample for learning
_MOST_HELD_OUT = 500
_FOR_FALSE_ALARMS = 3  # times as many, as a rate of one in a hundred takes hundreds to set
_STOPPING, _STOPPING_SHARE = 20_000, 0.1


def evenly(targets: Array, most: int, rng: np.random.Generator) -> Array:
    """At most `most` rows, in order. Small classes stay whole, and large ones are thinned."""
    if len(targets) <= most:
        return np.arange(len(targets))
    return np.sort(np.argsort(_places(targets, rng), kind="stable")[:most])


def hold_out(labels: Array, share: float, metric: Metric, rng: np.random.Generator) -> Array:
    """Which of a project's first samples only measure: the same part of each class."""
    targets = positions(labels, class_names(labels))
    counts = np.bincount(targets + 1)[targets + 1]
    share = min(share, _MOST_HELD_OUT / len(labels))
    shares = np.full(len(labels), share)
    if metric.name == "recall":
        shares[labels != metric.of] = min(_FOR_FALSE_ALARMS * share, 0.5)
    spare = (targets >= 0) & (counts >= _FEWEST_TO_SPARE)
    return np.asarray(spare & (_places(targets + 1, rng) < np.round(shares * counts)))


def stopping_count(samples: int) -> int:
    """How many of them a training sets aside, to tell when it has converged."""
    return max(1, min(_STOPPING, int(_STOPPING_SHARE * samples)))


def _places(targets: Array, rng: np.random.Generator) -> Array:
    """Each row's place in a random order of its class."""
    order = np.lexsort((rng.random(len(targets)), targets))
    places = np.empty(len(targets), np.int64)
    places[order] = np.arange(len(targets)) - np.searchsorted(targets[order], targets[order])
    return places
