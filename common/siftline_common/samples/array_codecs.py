"""Codecs for any batch's bytes, and for the numbers in tables and sequences."""

import math
from dataclasses import dataclass

import numpy as np

from siftline_common.compression import compress, decompress
from siftline_common.entropy import Coder, Decoder, Encoder, code_integers
from siftline_common.errors import ProtocolError
from siftline_common.schema import MAX_SAMPLE_BYTES, Array, Layout, Sparse, Table, sample_bytes

_CODED_VALUES = 200_000  # the coder runs in Python
_DECIMALS = 6
_DECIMAL_STEPS = 1 / 10 ** np.arange(_DECIMALS + 1)
_LARGEST_BITS = 40  # of a value in steps


class Packed:
    """Zstandard over the batch's bytes. It takes anything dense, and loses nothing."""

    def most(self, layout: Layout) -> int:
        return 0 if isinstance(layout, Sparse) else 2 * MAX_SAMPLE_BYTES // sample_bytes(layout)

    def encode(self, inputs: Array, layout: Layout) -> bytes:
        if layout.dtype is np.uint8:
            return compress(inputs.tobytes())
        # Like bytes of like columns compress well side by side: signs and exponents hardly vary.
        return compress(inputs.astype("<f4").reshape(len(inputs), -1).view(np.uint8).T.tobytes())

    def decode(self, data: bytes, layout: Layout, count: int) -> Array:
        size = count * sample_bytes(layout)
        raw = np.frombuffer(decompress(data, size), np.uint8)
        if len(raw) != size:
            raise ProtocolError("the samples do not have this project's shape")
        if layout.dtype is not np.uint8:
            raw = np.ascontiguousarray(raw.reshape(-1, count).T).view("<f4")
        return raw.reshape(count, *layout.shape)


@dataclass(frozen=True)
class Steps:
    """Each column, or channel, as whole numbers of a step of its own.

    With `bits`, the step is a power of two near the column's spread in this batch over 2 ** bits,
    so it follows drift. Categories and missing values stay exact. Without `bits`, the step is the
    power of ten at which the values were written, and `encode` gives up unless that loses nothing.
    """

    bits: int | None = None

    def most(self, layout: Layout) -> int:
        return _CODED_VALUES // math.prod(layout.shape) if layout.dtype is np.float32 else 0

    def encode(self, inputs: Array, layout: Layout) -> bytes | None:
        values = inputs.reshape(-1, layout.shape[-1]).T.astype(np.float64, order="C")
        missing = np.isnan(values)
        # A gap takes the column's middle value, which costs least.
        middle = np.nan_to_num(_lower_median(values))
        values = np.where(missing, middle[:, None], values)
        if self.bits is None:
            exponents = _decimal_exponents(values)
        else:
            exponents = _binary_exponents(values, self.bits, layout)
        steps = np.round(values / self._step(exponents))
        if np.abs(steps).max() >= 2**_LARGEST_BITS:
            return None
        steps = steps.astype(np.int64)
        if (
            self.bits is None
            and self._values(exponents, steps, missing).tobytes() != inputs.tobytes()
        ):
            return None
        anchors = np.round(middle / self._step(exponents)[:, 0]).astype(np.int64)
        if isinstance(layout, Table):
            changes = steps - anchors[:, None]
        else:  # a signal is closest to its own last value
            changes = np.diff(steps, axis=1, prepend=anchors[:, None])
        encoder = Encoder()
        _code(encoder, exponents, anchors, changes, missing)
        return encoder.finish()

    def decode(self, data: bytes, layout: Layout, count: int) -> Array:
        blank = np.zeros((layout.shape[-1], count * math.prod(layout.shape[:-1])), np.int64)
        decoder = Decoder(data)
        exponents, anchors, changes, missing = _code(
            decoder, blank[:, 0], blank[:, 0], blank, blank
        )
        decoder.finish()
        steps = anchors[:, None] + (
            changes if isinstance(layout, Table) else changes.cumsum(axis=1)
        )
        return self._values(exponents, steps, missing).reshape(count, *layout.shape)

    def _step(self, exponents: Array) -> Array:
        if self.bits is None:
            steps = _DECIMAL_STEPS[np.clip(-exponents, 0, _DECIMALS)]
        else:
            steps = np.ldexp(1.0, np.clip(exponents, -200, 200))
        return np.asarray(steps)[:, None]

    def _values(self, exponents: Array, steps: Array, missing: Array) -> Array:
        largest = float(np.finfo(np.float32).max)
        values = np.clip(steps * self._step(exponents), -largest, largest)
        return np.where(missing, np.nan, values).T.astype(np.float32, order="C")


def _code(
    coder: Coder, exponents: Array, anchors: Array, changes: Array, missing: Array
) -> tuple[Array, Array, Array, Array]:
    columns, length = changes.shape
    heads = np.concatenate([exponents, anchors, missing.any(axis=1)])
    exponents, anchors, gappy = code_integers(coder, heads, [columns] * 3).reshape(3, -1)
    rows = np.concatenate([changes, missing[gappy != 0]])
    # A short column does not pay for a scale of its own.
    sizes = [length] * len(rows) if length >= 4 else [changes.size, rows.size - changes.size]
    rows = code_integers(coder, rows.ravel(), sizes).reshape(rows.shape)
    missing = np.zeros(changes.shape, bool)
    missing[gappy != 0] = rows[columns:]
    return exponents, anchors, rows[:columns], missing


def _decimal_exponents(values: Array) -> Array:
    exponents = np.full(len(values), -_DECIMALS)
    for decimals in reversed(range(_DECIMALS)):
        exact = (values.round(decimals).astype(np.float32) == values).all(axis=1)
        exponents[exact] = -decimals
    return exponents


def _lower_median(values: Array) -> Array:
    """Of each row, leaving out NaNs."""
    present = (~np.isnan(values)).sum(axis=1)
    return np.asarray(np.sort(values, axis=1)[np.arange(len(values)), (present - 1) // 2])


def _binary_exponents(values: Array, bits: int, layout: Layout) -> Array:
    # Each value counts once, or a marker such as −9999 in most rows would set the step.
    distinct = np.sort(values, axis=1)
    distinct[:, 1:][np.diff(distinct, axis=1) == 0] = np.nan
    distances = np.abs(distinct - _lower_median(distinct)[:, None])
    spread, size = (
        _lower_median(np.where(d == 0, np.nan, d)) for d in (distances, np.abs(distinct))
    )
    # A column that does not vary here says nothing of its scale, so it keeps all 24 bits.
    exponents = np.where(
        np.isnan(spread), np.frexp(size)[1] - 24, np.frexp(np.fmin(spread, size))[1] - bits
    )
    whole = (values == values.round()).all(axis=1)
    exponents[whole] = np.maximum(exponents[whole], 0)
    if isinstance(layout, Table):
        exponents[[column.categories is not None for column in layout.columns]] = 0
    return np.asarray(exponents, np.int64)
