"""The default selector.

It chooses where to ask, and hardly looks at the answer. A rule that prefers mistakes sends wrong
labels, and where labels are uncertain it sends the unlikely ones, until the stored samples teach
the opposite of the traffic. A choice that ignores the sample's own label leaves each label as
likely among the sent samples as it is at the site. So a sample's value is the largest of:

- the model's doubt, as in `margin`, raised near a rare class and lowered for an absurd label;
- the agreement of its labelled neighbours that the model is wrong there, which is drift. Wrong
  labels are scattered, so they find no such agreement;
- for a mistake on a rare class, that class's rarity, because it has no neighbours to speak for it.

The value that an earlier near-duplicate holds is then taken off. The more the model doubts all
traffic, the less a ranking tells, so the more a draw and freshness weigh in. Last comes the cost.
"""

import numpy as np

from siftline_common.schema import Array
from siftline_edge.batch import UNKNOWN_CLASS, Batch
from siftline_edge.neighbours import RIGHT, Memory, covered, drift, lift

_REMEMBERED = 512
_PAGE = 128  # samples compared at a time
_HORIZON = 2000  # samples over which the traffic's doubt and classes are averaged
_FIRST_FEW = 20  # samples, which say too little of the traffic to leave anything to a draw
_ABSURD = 0.2  # of an even chance; label smoothing alone gives a class a quarter of this
_RARE = 0.25  # of an even share
_MOST_BOOST = 4
_UNKNOWN_VALUE = 2.0  # above any other
_COPY_VALUE = 0.1  # the part that an exact copy keeps
_MOST_LEEWAY = 0.8  # for the draw and freshness; at 1 the values would count for nothing


class Auto:
    """Keeps a few hundred kilobytes of recent traffic. The same calls give the same scores."""

    def __init__(self) -> None:
        self._release: int | None = None
        self._labelled = Memory(_REMEMBERED)
        self._promising = Memory(_REMEMBERED)
        self._fresh_ids = range(0)  # those that arrived under this release
        self._classes: tuple[str, ...] = ()
        self._counts: Array = np.zeros(0)
        self._doubt_sum = 0.0

    def score(self, batch: Batch) -> Array:
        if (batch.release, batch.classes) != (self._release, self._classes):
            self._begin_release(batch)
        if len(batch) == 0:
            return np.zeros(0)
        chances = np.where(np.isfinite(batch.probabilities), batch.probabilities, 0)
        first, second, doubt = _contest(chances)
        if not batch.revisit:
            self._note_traffic(batch, first, doubt)
        usual_doubt = self._doubt_sum / (self._counts.sum() + _FIRST_FEW)
        if not self._counts.any():  # after a restart, the spool must not escape the discounts
            usual_doubt = float(doubt.mean())

        values = self._own_values(batch, chances, first, second, doubt)
        leeway = np.where(batch.labels == UNKNOWN_CLASS, 0, min(usual_doubt, _MOST_LEEWAY))
        stale = (batch.ids < self._fresh_ids.start) | (batch.ids >= self._fresh_ids.stop)
        points = None
        if batch.revisit:
            self._promising.forget(batch.ids)
        if len(self._labelled.ids) or batch.labelled.any():
            points = lift(batch.embeddings)
            values = np.maximum(values, self._drift(batch, points, first))
        values *= 1 - leeway * stale
        # Only samples of about the usual value or more are worth comparing and remembering.
        rows = np.flatnonzero(values >= 0.99 * usual_doubt)
        points = lift(batch.embeddings[rows]) if points is None else points[rows]
        values[rows] = self._less_copies(batch.ids[rows], points, values[rows])
        values *= batch.draws ** (leeway / (1 - leeway))
        return values if batch.costs is None else values / batch.costs

    def _begin_release(self, batch: Batch) -> None:
        """Embeddings compare only within a release. The traffic's averages carry over."""
        self._labelled, self._promising = Memory(_REMEMBERED), Memory(_REMEMBERED)
        self._fresh_ids = range(0)
        counts = dict(zip(self._classes, self._counts, strict=True))
        self._counts = np.array([counts.get(name, 0.0) for name in batch.classes])
        self._release, self._classes = batch.release, batch.classes

    def _note_traffic(self, batch: Batch, predicted: Array, doubt: Array) -> None:
        start = self._fresh_ids.start if self._fresh_ids else int(batch.ids[0])
        self._fresh_ids = range(start, int(batch.ids[-1]) + 1)
        classes = np.where(batch.labels >= 0, batch.labels, predicted)
        kept = (1 - 1 / _HORIZON) ** len(batch)
        self._counts = kept * self._counts + np.bincount(classes, minlength=len(self._counts))
        self._doubt_sum = kept * self._doubt_sum + float(doubt.sum())

    def _own_values(
        self, batch: Batch, chances: Array, first: Array, second: Array, doubt: Array
    ) -> Array:
        # The added one keeps a class from looking rare before enough traffic has been seen.
        rarity = np.maximum(1 - (self._counts + 1) / (_RARE * self._counts.mean() + 1), 0)
        boost = 1 + (_MOST_BOOST - 1) * np.maximum(rarity[first], rarity[second])
        values: Array = 1 - (1 - doubt) ** boost
        own = chances[np.arange(len(batch)), np.maximum(batch.labels, 0)]
        values *= np.where(batch.labelled, np.minimum(own * len(rarity) / _ABSURD, 1), 1)
        values = np.maximum(values, (batch.labels == second) * rarity[second])
        return np.where(batch.labels == UNKNOWN_CLASS, _UNKNOWN_VALUE, values)

    def _drift(self, batch: Batch, points: Array, predicted: Array) -> Array:
        missed = np.where(batch.labels == predicted, RIGHT, batch.labels)
        agreement, labelled = np.zeros(len(batch)), batch.labelled
        for page in _pages(len(batch)):
            ids, known = batch.ids[page], np.flatnonzero(labelled[page])
            if batch.revisit:
                self._labelled.forget(ids)
            self._labelled.add(ids[known], points[page][known], missed[page][known])
            agreement[page] = drift(self._labelled, points[page], known)
        return agreement

    def _less_copies(self, ids: Array, points: Array, values: Array) -> Array:
        overlap = np.zeros(len(ids))
        for page in _pages(len(ids)):
            self._promising.add(ids[page], points[page], values[page])
            overlap[page] = covered(self._promising, ids[page], points[page])
        return np.asarray(values - (1 - _COPY_VALUE) * np.minimum(overlap, values))


def _pages(count: int) -> list[slice]:
    return [slice(start, start + _PAGE) for start in range(0, count, _PAGE)]


def _contest(chances: Array) -> tuple[Array, Array, Array]:
    """The likeliest class, the runner-up, and one less the gap between them."""
    rows, first = np.arange(len(chances)), chances.argmax(axis=1)
    others = chances.copy()
    others[rows, first] = -1
    second = others.argmax(axis=1)
    return first, second, 1 - (chances[rows, first] - chances[rows, second]).clip(0, 1)
