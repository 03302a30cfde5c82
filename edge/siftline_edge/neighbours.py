"""A short memory of samples in the model's embedding, and what it says about new ones."""

import numpy as np

from siftline_common.schema import Array
from siftline_common.summaries.points import product, project, squared_lengths

RIGHT = -1  # the note on a sample whose label the model had predicted

_VOTERS = 5
_COMMON = 0.1, 0.2  # shares of the memory, between which a twin ceases to be a surprise
_OTHER_START = 2**24  # ids this much higher are from before a restart, and so earlier
_CROWD = 16  # the neighbour whose distance counts as ordinary; a burst of copies is shorter
_NEAR, _NEAR_IN_BURST = 0.1, 0.7  # squared distances, as parts of the ordinary one
_BURST = 32  # samples
_RESOLUTION = 0.005  # of a point's squared length; nothing nearer is ordinary, whatever the crowd


def lift(embeddings: Array) -> Array:
    """Points, each followed by its squared length and a 1. One product then gives distances."""
    points = project(embeddings)
    lifted = np.ones((len(points), points.shape[1] + 2), np.float32)
    lifted[:, :-2], lifted[:, -2] = points, squared_lengths(points)
    return lifted


class Memory:
    """The last `capacity` lifted points, each with its sample's id and one number, its note."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.ids: Array = np.empty(0, np.int64)
        self.notes: Array = np.empty(0, np.float32)
        self._columns: Array = np.empty((0, 0), np.float32)  # −2 × point, 1, squared length

    def add(self, ids: Array, points: Array, notes: Array) -> None:
        last = slice(-self._capacity, None)
        columns = -2 * points.T
        columns[-2], columns[-1] = 1, points[:, -2]
        if len(self.ids):
            columns = np.concatenate([self._columns, columns], axis=1)
        self._columns = columns[:, last]
        self.notes = np.concatenate([self.notes, notes], dtype=np.float32)[last]
        self.ids = np.concatenate([self.ids, ids])[last]

    def forget(self, ids: Array) -> None:
        kept = ~np.isin(self.ids, ids)
        self.ids, self.notes = self.ids[kept], self.notes[kept]
        self._columns = self._columns[:, kept]

    def distances(self, points: Array) -> Array:
        """Squared, N×remembered."""
        return product(points, self._columns)


def drift(labelled: Memory, points: Array, own: Array) -> Array:
    """How far the neighbours of each point agree that the model is wrong there, from 0 to 1.

    A note is RIGHT, or else the label that the model missed. The result is the share of neighbours
    that are mistakes with one label, less the share that are right. The points at `own` are
    the newest in the memory, and do not vote on themselves.

    Drift often begins with too few samples to win a vote. So a mistake also counts if its nearest
    neighbour is the same mistake, unless that mistake is common enough to be there by chance.
    """
    agreement = np.zeros(len(points))
    if len(labelled.ids) <= _VOTERS or (labelled.notes == RIGHT).all():
        return agreement
    distances = labelled.distances(points)
    distances[own, np.arange(-len(own), 0)] = np.inf
    nearest = _take_nearest(distances)
    # Most points lie next to a right answer, and need no closer look.
    rows = np.flatnonzero(labelled.notes[nearest] != RIGHT)
    if len(rows) == 0:
        return agreement
    distances = distances[rows]
    voters = [nearest[rows], *(_take_nearest(distances) for _ in range(_VOTERS - 1))]
    votes = labelled.notes[np.array(voters)]
    right = votes == RIGHT
    agreeing = ((votes == votes[:, None]) & ~right).sum(axis=1).max(axis=0)
    agreement[rows] = np.maximum(agreeing - right.sum(axis=0), 0) / _VOTERS
    missed = labelled.notes[np.arange(-len(own), 0)]
    twins = (missed != RIGHT) & (missed == labelled.notes[nearest[own]])
    common = (missed[twins, None] == labelled.notes).mean(axis=1)
    agreement[own[twins]] = np.maximum(agreement[own[twins]], np.interp(common, _COMMON, (1, 0)))
    return agreement


def _take_nearest(distances: Array) -> Array:
    """Each row's nearest column, which is then struck out. A few of these beat a partition."""
    nearest: Array = distances.argmin(axis=1)
    distances[np.arange(len(nearest)), nearest] = np.inf
    return nearest


def covered(promising: Memory, ids: Array, points: Array) -> Array:
    """The most value that an earlier near-duplicate of each point holds. A note is a value.

    Nearness is judged against the point's other neighbours. A fixed radius would instead count all
    of a dense region as copies, and leave the budget to outliers. Samples that came close together
    may differ more, as the frames of one scene do.
    """
    distances = promising.distances(points)
    rank = min(_CROWD, len(promising.ids) // 2)
    ordinary = np.partition(distances, rank, axis=1)[:, rank]
    ordinary = np.maximum(ordinary, _RESOLUTION * points[:, -2] + 1e-12)
    near = np.flatnonzero(distances < _NEAR_IN_BURST * ordinary[:, None])
    rows, others = np.divmod(near, len(promising.ids))
    gaps = ids[rows] - promising.ids[others]
    radius = ordinary[rows] * (_NEAR + (_NEAR_IN_BURST - _NEAR) * np.exp(-np.abs(gaps) / _BURST))
    likeness = np.minimum(2 - 2 * distances[rows, others] / radius, 1)  # full within half of it
    most = np.zeros(len(ids))
    np.maximum.at(
        most, rows, ((gaps > 0) | (gaps < -_OTHER_START)) * likeness * promising.notes[others]
    )
    return most
