"""Tallies of all of a site's traffic, which its reports carry."""

import numpy as np

from siftline_common.protocol.parcels import CONFIDENCE_BINS, Tally
from siftline_common.schema import Array
from siftline_edge.selectors import UNKNOWN_CLASS


def tally_answers(release: int, probabilities: Array) -> Tally:
    """
    >>> tally = tally_answers(1, np.array([[0.75, 0.25], [0.0, 1.0], [0.05, 0.95]]))
    >>> tally.predicted, tally.confidence
    ([1, 2], [0, 0, 0, 0, 0, 0, 0, 1, 0, 2])
    """
    confidence = np.nan_to_num(probabilities.max(axis=1))
    bins = np.minimum(confidence * CONFIDENCE_BINS, CONFIDENCE_BINS - 1).astype(int)
    return Tally(release, _counts(probabilities.argmax(axis=1)), _counts(bins), [], [], 0)


def tally_labels(release: int, predicted: Array, labels: Array) -> Tally:
    """`labels` is as in `Batch.labels`.

    >>> tally = tally_labels(1, np.array([0, 1, 1, 0, 0]), np.array([1, 1, 0, -1, -2]))
    >>> tally.labelled, tally.correct, tally.unknown
    ([1, 2], [0, 1], 1)
    """
    labelled, correct = _counts(labels[labels >= 0]), _counts(labels[labels == predicted])
    return Tally(release, [], [], labelled, correct, int((labels == UNKNOWN_CLASS).sum()))


def _counts(values: Array) -> list[int]:
    counts: list[int] = np.bincount(values).tolist()
    return counts
