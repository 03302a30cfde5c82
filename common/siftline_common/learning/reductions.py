"""Fixed maps that make an encoded sample smaller before any weight sees it.

They are layers of the network, so a release applies just what training did. They come after
standardising, where a missing value has become a zero and a flag, and no column's unit swamps the
others. Their numbers are buffers, which neither training nor rounding changes.

A full matrix would cost more time and bytes than the layer that it is meant to shrink. So each
cuts the values into blocks, and applies one small matrix to every block.
"""

import hashlib
import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from siftline_common.learning.shapes import Design, Shape, blocks
from siftline_common.schema import Array

_UNIT = 2.0**-12  # of the spectrum's matrix, which is thus the same on any machine


def reducer_for(design: Design, whole: Shape) -> nn.Module:
    """From an encoded sample of shape `whole` to one of the design's shape."""
    if design.reduction == "shrink":
        return _Shrink(whole, design.shape)
    size, kept = whole[-1], design.shape[-1]
    parts = blocks(design.reduction, size, kept)
    inputs, outputs = math.ceil(size / parts), math.ceil(kept / parts)
    if design.reduction == "spectrum":
        return _Spectrum(whole, parts, _low_pass(inputs, outputs), kept)
    matrix = np.ones((inputs, 1)) if design.reduction == "hashing" else _walsh(inputs, outputs)
    return _Sketch(size, parts, matrix, kept)


class _Shrink(nn.Module):
    """Averages by a whole factor, so that no pixel is skipped, and interpolates the rest."""

    def __init__(self, whole: Shape, shape: Shape) -> None:
        super().__init__()
        self._whole, self._shape = whole, shape
        sides = list(zip(whole[-2:], shape[-2:], strict=True))
        self._factors = [old // new for old, new in sides]
        self._uneven = any(old % new for old, new in sides)

    def forward(self, maps: Tensor) -> Tensor:
        maps = maps.reshape(-1, math.prod(self._whole[:-2]), *self._whole[-2:])
        if max(self._factors) > 1:
            maps = functional.avg_pool2d(
                maps, self._factors, ceil_mode=True, count_include_pad=False
            )
        if self._uneven:
            maps = functional.interpolate(maps, self._shape[-2:], mode="bilinear")
        return maps.reshape(-1, *self._shape)


class _Spectrum(nn.Module):
    """N×C×T to fewer steps, which hold just the low frequencies of each block of steps."""

    matrix: Tensor

    def __init__(self, whole: Shape, parts: int, matrix: Array, kept: int) -> None:
        super().__init__()
        self._blocks = whole[0], parts, len(matrix)
        self._padding = parts * len(matrix) - whole[1]
        self._kept = kept
        self.register_buffer("matrix", torch.tensor(matrix / _UNIT).round().short())

    def forward(self, signals: Tensor) -> Tensor:
        if self._padding:
            signals = functional.pad(signals, (0, self._padding), mode="replicate")
        low = signals.reshape(-1, *self._blocks) @ (self.matrix.float() * _UNIT)
        return low.flatten(2)[:, :, : self._kept]


class _Sketch(nn.Module):
    """Deals a row's features into blocks, each with a random sign, and mixes each block."""

    order: Tensor
    signs: Tensor
    matrix: Tensor

    def __init__(self, size: int, parts: int, matrix: Array, kept: int) -> None:
        super().__init__()
        self._blocks, self._kept = (parts, len(matrix)), kept
        # A hash, as the streams of random generators change between versions.
        noise = np.frombuffer(hashlib.shake_128(b"siftline").digest(4 * parts * len(matrix)), "<u4")
        order = noise.argsort(kind="stable")
        filled = order < size  # the blocks can have a few places to spare
        order_type = torch.int16 if size <= 2**15 else torch.int32
        self.register_buffer("order", torch.tensor(order * filled, dtype=order_type))
        self.register_buffer("signs", torch.tensor(np.where(noise % 2, 1, -1) * filled).char())
        self.register_buffer("matrix", torch.tensor(matrix).char())

    def forward(self, rows: Tensor) -> Tensor:
        scales = self.signs.float() / math.sqrt(self._blocks[1])  # so that variance stays as it was
        dealt = rows.index_select(1, self.order.long()) * scales
        return (dealt.reshape(-1, *self._blocks) @ self.matrix.float()).flatten(1)[:, : self._kept]


def _low_pass(inputs: int, outputs: int) -> Array:
    """A cosine transform cut to `outputs` terms, then its inverse at that length.

    Steps hold the same as the terms do, but every family can read them as it would the whole.
    """

    def cosines(length: int) -> Array:
        return np.cos(np.pi * np.outer(np.arange(length) + 0.5, np.arange(outputs)) / length)

    weights = np.where(np.arange(outputs), 2, 1) / inputs
    return np.asarray((cosines(inputs) * weights) @ cosines(outputs).T)


def _walsh(inputs: int, outputs: int) -> Array:
    """A corner of a Hadamard matrix. Unlike random signs, no column repeats what others say."""
    matrix: Array = np.ones((1, 1))
    while len(matrix) < inputs:
        matrix = np.kron([[1, 1], [1, -1]], matrix)
    return matrix[:inputs, :outputs]
