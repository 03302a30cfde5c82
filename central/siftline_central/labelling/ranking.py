"""Which samples are most worth a person's time.

A sample's value is the model's uncertainty. Each pick then takes value from the samples near it,
and all of it from its duplicates. Beyond a short distance it takes none, so an outlier gains
nothing by lying far out.
"""

import numpy as np

from siftline_common.schema import Array
from siftline_common.summaries.points import squared_lengths

_NEAR = 0.1  # of the squared distance between two samples of different kinds
_LEAST_VALUE = 0.02  # so that what the model is sure of, and has never been shown, comes in time
_UNLIKE = 30


def values(probabilities: Array) -> Array:
    """One less the margin between the two likeliest classes.

    >>> values(np.array([[0.5, 0.5, 0], [0.75, 0, 0.25]])).tolist()
    [1.0, 0.5]
    """
    second, first = np.sort(probabilities, axis=1)[:, -2:].T
    return np.asarray(1 - (first - second))


def rank(points: Array, worth: Array, labelled: Array, count: int) -> list[int]:
    """The first `count` rows. `labelled` are points that the model has yet to learn from.

    >>> rank(np.array([[0.0], [0.0], [9.0]]), np.array([1, 0.9, 0.3]), np.zeros((0, 1)), 3)
    [0, 2, 1]
    """
    if not len(points):
        return []
    near, worth = _NEAR * _spread(points), worth + _LEAST_VALUE
    novelty, order = np.ones(len(points)), list[int]()

    def cover(point: Array) -> None:
        np.minimum(novelty, -np.expm1(-squared_lengths(points - point) / near), out=novelty)

    for point in labelled:
        cover(point)
    for _ in range(min(count, len(points))):
        order.append(row := int((worth * (novelty + 1e-6)).argmax()))
        cover(points[row])
        worth[row] = -1
    return order


def _spread(points: Array) -> float:
    """Most pairs may be duplicates, and a few wild. So samples are first thinned to unlike ones,
    each the farthest from those before, and the spread is that among the first few dozen."""
    chosen, distances = [0], squared_lengths(points - points[0])
    while len(chosen) < _UNLIKE and distances.max() > 0:
        chosen.append(row := int(distances.argmax()))
        np.minimum(distances, squared_lengths(points - points[row]), out=distances)
    unlike = points[chosen]
    pairs = [squared_lengths(unlike[:row] - unlike[row]) for row in range(1, len(unlike))]
    return float(np.median(np.concatenate(pairs))) if pairs else 1.0
