"""Earlier states of a weight vector, kept without copying it.

A snapshot holds only the values that were overwritten between it and the next one. So taking one
is free, an update costs what it touches, and the number of features plays no part. A weight's value
in a snapshot is the first that this or a later snapshot has noted, or else its present value.
"""

from collections.abc import Callable, Sequence

import numpy as np

from siftline_common.schema import Array

_SLACK = 100_000  # values that a snapshot may note again before it is compacted
_NOTE_VALUES = 32  # what the Python objects of one note weigh, in values


class Snapshot:
    """`notes` are pairs of flat positions and their old values, in order of time.

    Within a note the latest come first, since of repeated assignments numpy keeps the last.
    """

    def __init__(self, key: float, log_weight: float) -> None:
        self.key = key
        self.log_weight = log_weight
        self.notes: list[tuple[Array, Array]] = []
        self._room, self._compacted, self._was_read = _SLACK, True, False

    def note(self, positions: Array, old: Array) -> None:
        self.notes.append((positions, old))
        self._compacted = False
        self._room -= len(positions) + _NOTE_VALUES
        if self._room < 0:
            self.compact()

    def absorb(self, later: "Snapshot") -> None:
        """Take over the notes of the next snapshot, which is being dropped."""
        for positions, old in later.notes:
            self.note(positions, old)

    def read(self) -> tuple[Array, Array]:
        """All notes as one. Compacting them first pays only if they are read again."""
        if self._was_read:
            return self.compact()
        self._was_read = True
        return self._joined()

    def _joined(self) -> tuple[Array, Array]:
        if len(self.notes) == 1:
            return self.notes[0]
        positions, old = (np.concatenate(part) for part in zip(*self.notes[::-1], strict=True))
        return positions, old

    def compact(self) -> tuple[Array, Array]:
        """Leave one note, with the earliest value at each position, and return it."""
        if not self._compacted:
            positions, old = self._joined()
            # This needs no sort. Untouched pages of `earliest` are never allocated.
            earliest = np.empty(positions.max() + 1, np.int32)
            order = np.arange(len(positions), dtype=np.int32)
            earliest[positions] = order
            first = np.flatnonzero(earliest.take(positions) == order)
            self.notes = [(positions.take(first).astype(np.int32), old.take(first))]
            self._compacted = True
            self._room = _SLACK + len(first)
        return self.notes[0]


def blend(
    snapshots: Sequence[Snapshot],
    shares: Array,
    present: Array,
    of: Callable[[Array], Array] = np.asarray,
) -> Array:
    """The weighted mean of `of(vector)` over the snapshots, oldest first, and then `present`.

    Nothing is subtracted, so a weight that is zero in all of them comes out as exactly zero.
    """
    reached = np.cumsum(shares)
    total, covered = np.zeros(present.size, np.float32), np.zeros(present.size, np.float32)
    for snapshot, share in zip(snapshots, (reached[:-1] / reached[-1]).tolist(), strict=True):
        positions, old = snapshot.read()
        positions = positions.astype(np.intp, copy=False)
        total[positions] += of(old) * (share - covered[positions])
        covered[positions] = share
    total += of(present.ravel()) * (1 - covered)
    return total.reshape(present.shape)
