"""Sparse rows: from what a caller has to the prepared form, and from that to flat arrays."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from siftline_common.errors import InputError
from siftline_common.learning.linear.rows import canonical, csr_of, is_sparse
from siftline_common.schema import END, MAX_ENTRIES, MAX_INDEX, Array, Sparse, split_rows, to_bytes

_PADDED_ENTRIES = 16_384
_FORMS = 'a sparse row is {index: value}, text such as "3:1 17:0.5", or a row of a matrix'


class Entries(NamedTuple):
    """Those of a batch, row after row. `counts` has the number in each row."""

    counts: Array
    indexes: Array
    values: Array

    @classmethod
    def of(cls, inputs: Array) -> "Entries":
        pairs = np.frombuffer(to_bytes(inputs), np.float32).reshape(-1, 2)
        given = pairs[:, 0] != END[0]
        counts = np.diff(np.flatnonzero(~given), prepend=-1) - 1
        return cls(counts, pairs[:, 0][given].astype(np.int64), pairs[:, 1][given])

    @property
    def rows(self) -> Array:
        """The row of each entry."""
        return np.repeat(np.arange(len(self.counts)), self.counts)

    def sums(self, terms: Array) -> Array:
        """For each row, of a term for each entry."""
        return np.bincount(self.rows, terms, len(self.counts))

    def batch(self) -> Array:
        pairs = np.empty((len(self.values) + len(self.counts), 2), np.float32)
        pairs[:] = END
        pairs[np.arange(len(self.values)) + self.rows] = np.c_[self.indexes, self.values]
        return split_rows(pairs.tobytes())


def prepared_row(indexes: Array, values: Array) -> Array:
    """From float64 arrays in any order. Zeros are left out."""
    with np.errstate(over="ignore"):
        values = values.astype(np.float32)
    indexes, values = indexes[values != 0], values[values != 0]
    if len(values) > MAX_ENTRIES:
        raise InputError(f"the row has {len(values):,} values, and the limit is {MAX_ENTRIES:,}")
    if (bad := ~((indexes >= 0) & (indexes <= MAX_INDEX) & (indexes == np.floor(indexes)))).any():
        raise InputError(
            f"the index {indexes[bad][0]:.12g} is not a whole number from 0 to {MAX_INDEX:,}"
        )
    if (bad := ~np.isfinite(values)).any():
        raise InputError(f"the value at index {indexes[bad][0]:.0f} is not a finite float32")
    order = np.argsort(indexes, kind="stable")
    row = np.empty((len(order) + 1, 2), np.float32)
    row[:-1, 0], row[:-1, 1], row[-1] = indexes[order], values[order], END
    if (bad := row[1:, 0] == row[:-1, 0]).any():
        raise InputError(f"the index {row[1:, 0][bad][0]:.0f} occurs twice")
    row.flags.writeable = False
    return row


def row_from_words(words: list[str]) -> Array:
    """Each is INDEX:VALUE."""
    indexes, values = [], []
    for word in words:
        index, _, value = word.partition(":")
        try:
            indexes.append(float(index))
            values.append(float(value))
        except ValueError:
            raise InputError(f"{word[:40]!r} is not INDEX:VALUE, such as 17:0.5") from None
    return prepared_row(np.array(indexes), np.array(values))


def prepare_row(layout: Sparse, sample: Any) -> Array:
    if isinstance(sample, str):
        return row_from_words(sample.split())
    if is_sparse(sample):
        if len(rows := matrix_rows(layout, sample)) != 1:
            raise InputError(f"this matrix has {len(rows):,} rows; give it as a batch")
        return rows[0]
    try:
        array = np.array(list(sample.items()) if isinstance(sample, Mapping) else sample, float)
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"{_FORMS}, in numbers; this {type(sample).__name__} is not") from None
    if array.ndim == 1:
        return prepared_row(np.arange(len(array), dtype=float) + layout.first_index, array)
    if array.shape[1:] != (2,):
        raise InputError(f"{_FORMS}, not an array of the shape {array.shape}")
    return prepared_row(array[:, 0], array[:, 1])


def matrix_rows(layout: Sparse, matrix: Any) -> list[Array]:
    """Of a scipy sparse matrix, whose first column is the project's first index."""
    data, indices, indptr, _ = canonical(csr_of(matrix))
    indexes = indices.astype(float) + layout.first_index
    return [prepared_row(indexes[span], data[span]) for span in map(slice, indptr, indptr[1:])]


def batch_of(rows: list[Array]) -> Array:
    return np.fromiter(rows, object, len(rows))


def padded_pages(inputs: Array) -> Iterator[tuple[Array, Array]]:
    """Positions in `inputs`, and those rows as N×length×2. Rows of like length go together."""
    lengths = np.fromiter(map(len, inputs), int, len(inputs))
    left = np.argsort(-lengths, kind="stable")
    while len(left):
        longest = lengths[left[0]]
        page, left = np.split(left, [max(1, _PADDED_ENTRIES // longest)])
        padded = np.zeros((len(page), longest, 2), np.float32)
        for place, row in enumerate(inputs[page]):
            padded[place, : len(row) - 1] = row[:-1]
        yield page, padded
