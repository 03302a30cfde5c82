"""A batch of dense or sparse rows, as a linear learner reads it.

Each row gains a last feature that is 1, whose weight is the intercept. `weights` is always
(features + 1) × columns, float32.
"""

from collections.abc import Iterator
from itertools import pairwise, repeat
from typing import Any, NamedTuple

import numpy as np

from siftline_common.errors import InputError
from siftline_common.schema import Array
from siftline_common.summaries.points import product, squared_lengths

_LARGEST = 1e12  # beyond this, a score could overflow float32


class Csr(NamedTuple):
    """The attributes by which a scipy CSR matrix is read, for callers without scipy."""

    data: Array
    indices: Array
    indptr: Array
    shape: tuple[int, int]


class DenseRows:
    def __init__(self, matrix: Array) -> None:
        self.count, self.features = matrix.shape
        self._values = np.ones((self.count, self.features + 1), np.float32)
        self._values[:, :-1] = _checked(matrix)
        self._places = np.arange(self.features + 1)

    def each(self, span: slice) -> Iterator[tuple[Array, Array]]:
        """The features that each of these rows holds, and their values."""
        return zip(repeat(self._places), self._values[span])

    def squares(self) -> Array:
        """‖x‖² of each row, without the intercept's feature."""
        return squared_lengths(self._values[:, :-1]).astype(float)

    def scores(self, weights: Array, start: int, stop: int) -> Array:
        return product(self._values[start:stop], weights)


class SparseRows:
    def __init__(self, matrix: Csr) -> None:
        self.count, self.features = matrix.shape
        data, indices, indptr, _ = canonical(matrix)
        self._starts = indptr + np.arange(self.count + 1)
        self._bounds: list[int] = self._starts.tolist()
        given, lasts = np.ones(self._bounds[-1], bool), self._starts[1:] - 1
        self._places, self._values = np.empty(len(given), np.intp), np.empty(len(given), np.float32)
        given[lasts], self._places[lasts], self._values[lasts] = False, self.features, 1
        self._places[given], self._values[given] = indices, _checked(data)

    def each(self, span: slice) -> Iterator[tuple[Array, Array]]:
        bounds, places, values = (
            self._bounds[span.start : span.stop + 1],
            self._places,
            self._values,
        )
        return ((places[a:b], values[a:b]) for a, b in pairwise(bounds))

    def squares(self) -> Array:
        terms = np.square(self._values)
        terms[self._starts[1:] - 1] = 0
        return np.add.reduceat(terms, self._starts[:-1]).astype(float)

    def scores(self, weights: Array, start: int, stop: int) -> Array:
        if weights.shape[1] > 1 or start == stop:  # then a product for each row is the faster
            rows = self.each(slice(start, stop))
            scores = [values.dot(weights.take(places, 0)) for places, values in rows]
            return np.array(scores, np.float32).reshape(stop - start, weights.shape[1])
        span = slice(self._bounds[start], self._bounds[stop])
        terms = weights.take(self._places[span]) * self._values[span]
        return np.add.reduceat(terms, self._starts[start:stop] - span.start)[:, None]


Rows = DenseRows | SparseRows


def rows_of(matrix: Any) -> Rows:
    if is_sparse(matrix):
        return SparseRows(csr_of(matrix))
    try:
        dense = np.asarray(matrix)
    except ValueError:
        raise InputError("the rows differ in length") from None
    if dense.ndim != 2:
        raise InputError(f"give rows × features, not {dense.shape}; put one row in a list")
    return DenseRows(dense)


def is_sparse(matrix: object) -> bool:
    return hasattr(matrix, "tocsr") or hasattr(matrix, "indptr")


def csr_of(matrix: Any) -> Csr:
    """From any of scipy's formats. CSC has CSR's attributes, so those alone cannot be trusted."""
    matrix = matrix.tocsr() if hasattr(matrix, "tocsr") else matrix
    count, features = (1, *matrix.shape)[-2:]  # a row of a sparse array has one axis
    data, indices, indptr = map(np.asarray, (matrix.data, matrix.indices, matrix.indptr))
    return Csr(data, indices, indptr, (count, features))


def canonical(matrix: Csr) -> Csr:
    """With each row's features in rising order, and repeated ones added up."""
    data, indices, indptr, (count, features) = matrix
    if not (
        len(indptr) == count + 1 and indptr[0] == 0 and indptr[-1] == len(indices) == len(data)
    ):
        raise InputError("the sparse matrix's data, indices, indptr and shape do not agree")
    if len(indices) and not 0 <= indices.min() <= indices.max() < features:
        raise InputError(f"a sparse row names a feature outside 0 to {features - 1:,}")
    rising = np.ones(len(indices) + 1, bool)
    rising[1:-1] = indices[1:] > indices[:-1]
    rising[indptr] = True
    if rising.all():
        return matrix
    rows = np.repeat(np.arange(count), np.diff(indptr))
    cells, cell_of = np.unique(rows * features + indices, return_inverse=True)
    starts = np.searchsorted(cells, np.arange(count + 1) * features)
    return Csr(np.bincount(cell_of, data), cells % features, starts, matrix.shape)


def _checked(values: Array) -> Array:
    if values.dtype.kind not in "biuf":
        raise InputError(f"rows must hold numbers, not {values.dtype}")
    if values.size and not -_LARGEST <= float(values.min()) <= float(values.max()) <= _LARGEST:
        raise InputError(f"rows must hold no NaN, and no value beyond ±{_LARGEST:g}")
    return values
