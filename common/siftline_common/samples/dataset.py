"""What reading a file or folder gives."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from siftline_common.schema import Array, Layout


@dataclass(frozen=True)
class Dataset:
    """N prepared samples. `labels` and `sites` are object arrays of text; None is unlabelled."""

    layout: Layout
    inputs: Array
    labels: Array
    sites: Array | None = None

    def __len__(self) -> int:
        return len(self.inputs)

    def take(self, rows: Array | Sequence[int] | slice) -> "Dataset":
        """The samples at these positions, in this slice or under this mask."""
        index = rows if isinstance(rows, slice) else np.asarray(rows)
        if not isinstance(index, slice) and index.size == 0:
            index = slice(0)  # NumPy takes an empty list for floats, which cannot index.
        return Dataset(
            self.layout,
            np.ascontiguousarray(self.inputs[index]),
            self.labels[index],
            None if self.sites is None else self.sites[index],
        )


@dataclass(frozen=True)
class Data:
    """`skipped` has one "path: cause" for each corrupt image; `notes` are for the user, once."""

    train: Dataset
    test: Dataset | None = None
    skipped: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
