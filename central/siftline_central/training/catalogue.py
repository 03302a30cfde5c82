"""A list of the samples that may teach, whose cost does not grow with the store.

A small store is listed whole. Of a large one, the list has the latest samples, and short runs of
older ones at random places, each weighted by how many it stands for. A class that this leaves with
few gets its latest ones too. Only the index of labels is read.
"""

import math
from dataclasses import dataclass

import numpy as np

from siftline_central.store.samples import SampleStore
from siftline_common.schema import Array

_SEEKS = 40_000  # in the index, for all labels together
_RUNS = 64, 8000
_FEW = 0.01  # of a full list, for each class; and all such extras at most double it


@dataclass(frozen=True)
class Catalogue:
    """In order of arrival."""

    positions: Array
    codes: Array  # places in `labels`
    stands_for: Array
    blind: Array  # whether it was listed without regard to its label
    labels: list[str]

    def take(self, rows: Array) -> "Catalogue":
        columns = self.positions, self.codes, self.stands_for, self.blind
        positions, codes, stands_for, blind = (column[rows] for column in columns)
        return Catalogue(positions, codes, stands_for, blind, self.labels)


def list_samples(samples: SampleStore, most: int, rng: np.random.Generator) -> Catalogue:
    """About `most` of the labelled samples, or all."""
    labels, last, count = samples.labels(), samples.last_position(), samples.labelled_count()
    latest, runs, stands_for = 0, [], 1.0  # the latest are those above that position
    if count > most:
        width = last * most // count // 2
        latest = last - width
        if last > 2 * count:  # labelled samples are few among the positions, and may lie together
            latest = max(latest, _before_latest(samples, most // 2))
        length = math.ceil(width / np.clip(_SEEKS // len(labels), *_RUNS))
        cells = math.ceil(latest / length)
        starts = length * rng.choice(cells, math.ceil(width / length), replace=False)
        runs = [(start, min(start + length, latest)) for start in np.sort(starts).tolist()]
        stands_for = cells / len(runs)

    few, columns = math.ceil(most * min(_FEW, 1 / max(1, len(labels)))), [np.zeros((4, 0))]
    for code, label in enumerate(labels):
        positions = found = samples.with_label(label, [*runs, (latest, last)])
        whole_after = latest
        if runs and len(found) < few:
            extra = samples.latest_with_label(label, few)
            positions, whole_after = np.union1d(found, extra), min(latest, extra.min() - 1)
        weights = np.where(positions > whole_after, 1, stands_for)
        blind = np.isin(positions, found) if positions is not found else np.ones(len(found))
        columns.append(np.stack([positions, np.full(len(positions), code), weights, blind]))
    table = np.concatenate(columns, axis=1)
    positions, codes, weights, blind = table[:, table[0].argsort(kind="stable")]
    return Catalogue(positions.astype(np.int64), codes.astype(np.int64), weights, blind > 0, labels)


def _before_latest(samples: SampleStore, wanted: int) -> int:
    """A position with about `wanted` labelled samples above it, or more."""
    share = 2 * wanted / samples.labelled_count()
    counts = samples.label_counts().items()
    latest = [samples.latest_with_label(label, math.ceil(share * n)) for label, n in counts]
    return int(np.sort(np.concatenate(latest))[-wanted]) - 1
