"""Describing a class that the coordinator has no samples of, by a few means of its embeddings.

Averaged changes cannot teach such a class. Its holder's change claims every sample for it, since
the holder may have nothing to tell it from, and everyone else's pushes it down on every sample.
Nobody sees both sides of the boundary. With the means, the coordinator does.

Each mean is over a group of samples that all weigh the same, and no sample is in two groups.
"""

import numpy as np

from siftline_common.federated.head import Outputs
from siftline_common.schema import Array

MEANS = "class means"  # among an update's changes; no tensor's name has a space
MOST_GROUPS = 8  # for each class
LEAST_BITS, MOST_BITS = 4, 5  # a value; the last layer would learn a coarser rounding's errors
_HARD = 4  # half of the groups go to the one sample in so many that the release finds hardest
_POWER_STEPS = 10


def group_means(outputs: Outputs, target: int, most: int, fewest: int) -> Array:
    """Groups × features, from one class's `outputs`: at most `most`, of `fewest` samples or more.

    >>> embeddings = np.array([[0.0], [10.0], [2.0], [14.0], [12.0]])
    >>> logits = np.hstack([embeddings, -embeddings])
    >>> group_means(Outputs(logits, embeddings), 0, most=8, fewest=2).tolist()
    [[1.0], [12.0]]
    """
    logits, embeddings = outputs
    if (count := min(most, len(logits) // fewest)) == 1:
        return np.asarray(embeddings.mean(axis=0, keepdims=True))
    leads = logits[:, target] - np.delete(logits, target, axis=1).max(axis=1, initial=-np.inf)
    cut = max(count // 2 * fewest, len(leads) // _HARD)
    hard, easy = np.split(embeddings[np.argsort(leads, kind="stable")], [cut])
    return np.array([*_means(hard, count // 2), *_means(easy, count - count // 2)])


def _means(points: Array, count: int) -> list[Array]:
    """Of groups of even size, cut apart across the direction in which the points spread most."""
    centre = points.mean(axis=0)
    if count == 1:
        return [centre]
    offsets = points - centre
    places = offsets[:, offsets.var(axis=0).argmax()]
    for _ in range(_POWER_STEPS):
        places = offsets @ (places @ offsets)
        places /= np.abs(places).max() or 1
    lower, upper = np.split(points[np.argsort(places)], [len(points) * (count // 2) // count])
    return _means(lower, count // 2) + _means(upper, count - count // 2)
