"""Samples as a caller has them, turned into a layout's prepared form.

The result is always a fresh array, so the caller may reuse its buffer for the next sample.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from siftline_common.errors import InputError
from siftline_common.learning.linear.rows import is_sparse
from siftline_common.samples.cells import finite_float32
from siftline_common.samples.clips import prepare_clip
from siftline_common.samples.images import prepare_image
from siftline_common.samples.labels import label_text
from siftline_common.samples.rows import RowCoder
from siftline_common.samples.sparse import batch_of, matrix_rows, prepare_row
from siftline_common.schema import Array, Clips, Images, Layout, Sequences, Sparse, Table

__all__ = ["label_text", "prepare", "prepare_batch"]

# By identity, because hashing a wide layout costs more than preparing a row. A coder holds its
# layout, so an id cannot be reused while it is listed here.
_coders: dict[int, RowCoder] = {}
_MAX_CODERS = 16


def prepare(layout: Layout, sample: object) -> Array:
    """A batch of one.

    >>> from siftline_common.schema import Column
    >>> table = Table((Column("speed"), Column("wind", ("N", "S"))))
    >>> prepare(table, {"wind": "S", "speed": "2.5", "operator": "Ada"}).tolist()
    [[2.5, 1.0]]
    """
    if isinstance(layout, Sparse):
        return batch_of([prepare_row(layout, sample)])
    if type(sample) is np.ndarray and sample.dtype == layout.dtype and sample.shape == layout.shape:
        return _copy(layout, sample[None])
    if isinstance(layout, Images):
        return prepare_image(sample, layout)[None]
    if isinstance(layout, Clips):
        return prepare_clip(sample, layout.shape)[None]
    if isinstance(layout, Table):
        return _coder(layout).code([sample])
    return _sequence(layout, sample)[None]


def prepare_batch(layout: Layout, samples: Iterable[object]) -> Array:
    """N prepared samples, from an array along its first axis or from any sequence of samples."""
    batch: Any = samples
    if isinstance(layout, Sparse):
        if is_sparse(batch):
            return batch_of(matrix_rows(layout, batch))
    elif hasattr(batch, "columns") and hasattr(batch, "to_dict"):
        batch = batch.to_dict("records")  # A data frame, whose columns must be found by name.
    elif hasattr(batch, "__array__"):
        batch = np.asarray(batch)
        if batch.shape[1:] == layout.shape:
            if batch.dtype == layout.dtype:
                return _copy(layout, batch)
            if layout.dtype is np.float32 and batch.dtype.kind in "biuf":
                return _copy(layout, finite_float32(batch))
        elif _is_one_sample(layout, batch):
            raise InputError(
                f"an array of the shape {batch.shape} is not a batch of samples like "
                f"{layout.shape}; put a single sample in a list"
            )
    if isinstance(batch, str | bytes | Mapping) or not isinstance(batch, Iterable):
        raise InputError(f"a batch is a list or an array of samples, not a {type(batch).__name__}")
    batch = list(batch)
    prepared = np.empty((len(batch), *layout.shape), layout.dtype)
    for place, sample in enumerate(batch):
        try:
            prepared[place] = prepare(layout, sample)[0]
        except InputError as error:
            raise InputError(f"sample {place}: {error}") from None
    return prepared


def _copy(layout: Layout, batch: Array) -> Array:
    batch = batch.copy()
    if layout.dtype is np.float32:
        if np.count_nonzero(np.isinf(batch)):  # Three times as fast as any() on a short row.
            batch[np.isinf(batch)] = np.nan
        if type(layout) is Table:
            _coder(layout).forget_unknown(batch)
    return batch


def _coder(table: Table) -> RowCoder:
    coder = _coders.get(id(table))
    if coder is None:
        if len(_coders) >= _MAX_CODERS:
            _coders.clear()
        coder = _coders[id(table)] = RowCoder(table)
    return coder


def _is_one_sample(layout: Layout, array: Array) -> bool:
    if array.ndim == 0:
        return True
    if array.dtype.kind not in "biuf" or len(array) == 0:
        return False
    # Each line of one colour image would pass for a grey image that is three pixels wide.
    one_image = isinstance(layout, Images) and array.ndim == 3 and array.shape[2] <= 4
    return one_image or array.shape == layout.shape


def _sequence(layout: Sequences, sample: object) -> Array:
    steps, channels = layout.shape
    expected = f"a sequence is {steps} steps × {channels} channels of numbers"
    try:
        values = finite_float32(sample)
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"{expected}, not this {type(sample).__name__}") from None
    if values.shape != layout.shape and (channels, values.shape) != (1, (steps,)):
        raise InputError(f"{expected}, and this one has the shape {values.shape}")
    return values.reshape(layout.shape)
