"""The updates that a retrain may use, and how much each participant weighs."""

from dataclasses import dataclass

import numpy as np

from siftline_central.federation.stand_ins import StandIns
from siftline_central.jobs import Gathered
from siftline_central.store.database import Store
from siftline_central.store.records import Release
from siftline_central.training.source import NEW_CLASS_SAMPLES
from siftline_common.errors import ProtocolError
from siftline_common.federated.changes import Shape, Tensors, unpack_changes
from siftline_common.federated.head import HEAD
from siftline_common.federated.means import MEANS, MOST_GROUPS
from siftline_common.protocol.parcels import Update
from siftline_common.samples.labels import positions, respelled
from siftline_common.schema import MAX_CLASSES, Array

_MOST_LAG = 3  # releases; each halves an update
REMEMBERED = 20  # releases, for which a silent site keeps its weight
_MOST_SAMPLES = 50_000  # that a site is believed
_LARGEST_CHANGE = 1000.0
# A site that has no shared classes claims their samples too, so it gets less.
_HOLDERS_SAY = 0.15, 0.4


@dataclass(frozen=True)
class Share:
    """A site's latest update. `lag` is None if it has been used, or is of no use any more."""

    site: int
    update: Update
    names: tuple[str, ...]  # of its classes
    lag: int | None

    def by_class(self, counts: list[int], classes: tuple[str, ...]) -> Array:
        return self._placed(self._believed(counts), classes)

    def changes(self, shapes: dict[str, Shape], classes: tuple[str, ...]) -> Tensors:
        """With the last layer's rows in the order of `classes`."""
        own = {name: (len(self.names), *shapes[name][1:]) for name in HEAD}
        changes = unpack_changes([c for c in self.update.changes if c.name != MEANS], shapes | own)
        if not all(np.abs(change).max() < _LARGEST_CHANGE for change in changes.values()):
            raise ProtocolError("its changes are out of range")
        changes |= {name: self._placed(changes[name], classes) for name in HEAD if name in changes}
        return {name: change / 2 ** (self.lag or 0) for name, change in changes.items()}

    def stand_ins(self, features: int, classes: tuple[str, ...], wanted: Array) -> StandIns:
        """For those of `classes` that are flagged as `wanted`. There may be none."""
        groups = np.array(self.update.groups or [0] * len(self.names))
        samples = self._believed(self.update.samples)
        if len(groups) != len(samples) or (groups > np.ceil(samples).clip(0, MOST_GROUPS)).any():
            raise ProtocolError("its means do not fit its classes")
        shape = int(groups.sum()), features
        coded = [change for change in self.update.changes if change.name == MEANS and shape[0]]
        means = unpack_changes(coded, {MEANS: shape}).get(MEANS, np.zeros(shape, np.float32))
        points, own, worth = StandIns.of(means, groups, samples)
        targets = self._places(classes)[own]
        kept = (targets >= 0) & wanted[targets]
        return StandIns(points[kept], targets[kept], worth[kept])

    def _believed(self, counts: list[int]) -> Array:
        believed = min(1, _MOST_SAMPLES / max(1, sum(self.update.samples)))
        return np.array([believed * count for count in counts], float)

    def _places(self, classes: tuple[str, ...]) -> Array:
        return positions(respelled(self.names, classes), classes)

    def _placed(self, rows: Array, classes: tuple[str, ...]) -> Array:
        places = self._places(classes)
        placed = np.zeros((len(classes), *rows.shape[1:]), rows.dtype)
        placed[places[places >= 0]] = rows[places >= 0]
        return placed


def read_shares(store: Store, gathered: Gathered, base: Release) -> list[Share]:
    history, kept = store.history, set(store.history.numbers())
    line = [base.number]
    while len(line) <= _MOST_LAG and (earlier := history.release(line[-1]).base) in kept:
        line.append(earlier)
    shares, classes = [], history.newest().classes
    for site in gathered.sites:
        if (held := store.updates.get(site, gathered.until)) is None:
            continue
        update = held.update
        # A class has one position in all releases, so the count tells which its release had.
        names = (*classes[: len(update.samples) - len(update.new_classes)], *update.new_classes)
        whole = len(names) == len(update.samples) == len(update.wrong) and any(update.samples)
        if whole and abs(base.number - update.release) < REMEMBERED:
            fresh = not held.used and update.release in line
            shares.append(Share(site, update, names, line.index(update.release) if fresh else None))
    return shares


def with_new_classes(classes: tuple[str, ...], shares: list[Share]) -> tuple[str, ...]:
    for share in (each for each in shares if each.lag is not None):
        for name, count in zip(share.names, share.update.samples, strict=True):
            if count >= NEW_CLASS_SAMPLES and respelled([name], classes)[0] not in classes:
                classes = (*classes, name)
    return classes[:MAX_CLASSES]


def weights_of(counts: Array) -> Array:
    """From participants × classes. Half goes by samples, and half by the part held of each class.

    So the only holder of a rare class is heard, however small it is.

    >>> weights_of(np.array([[90.0, 0.0], [0.0, 10.0]])).round(3).tolist()
    [0.7, 0.3]
    """
    counts = counts[:, counts.any(axis=0)]
    by_class = (counts / counts.sum(axis=0)).mean(axis=1)
    return np.asarray((counts.sum(axis=1) / counts.sum() + by_class) / 2)


def row_emphasis(counts: Array, private: Array) -> Array:
    """Participants × classes: factors for the last layer's rows, which leave the mean weight at 1.

    Everyone else only pushes a `private` class down, so its holders get more say in its row.

    >>> row_emphasis(np.array([[50.0, 0.0], [0.0, 50.0]]), np.array([False, True])).tolist()
    [[1.0, 0.85], [1.0, 1.15]]
    """
    parts = counts / np.maximum(counts.sum(axis=0), 1e-9)
    shared = counts[:, ~private].sum(axis=1) / counts.sum(axis=1).clip(1e-9)
    say = np.interp(shared, (0, 0.5), _HOLDERS_SAY) @ parts
    emphasis = 1 - say + say * parts / weights_of(counts)[:, None]
    return np.where(private, emphasis, 1)
