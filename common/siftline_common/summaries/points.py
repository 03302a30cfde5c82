"""Embeddings as points of few dimensions, for finding neighbours."""

import functools

import numpy as np

from siftline_common.schema import Array

_DIMENSIONS = 48
_FOLDED = 256  # features; a wider embedding is first summed down to about this many
_ONE_THREAD = 2**19 - 1  # OpenBLAS keeps a product of this many multiplications on one thread


def project(embeddings: Array) -> Array:
    """N×features to N points of few dimensions, at about the same relative distances."""
    points = embeddings.astype(np.float32, copy=False)
    if points.shape[1] > _DIMENSIONS:
        signs, directions = _projection(points.shape[1])
        with np.errstate(invalid="ignore", over="ignore"):
            if len(signs) > 1:
                points = np.einsum("ngf,gf->nf", points.reshape(-1, *signs.shape), signs)
            points = product(points, directions)
    return np.where(np.abs(points) < 1e12, points, 0)  # one wild sample must not spoil the rest


def product(rows: Array, matrix: Array) -> Array:
    """A few rows at a time. BLAS would spread one large product over threads, which spin, and on
    busy cores take twenty times as long."""
    step = 1 << max(0, (_ONE_THREAD // max(1, matrix.size)).bit_length() - 1)  # its kernels' sizes
    if len(rows) <= step:
        return np.asarray(rows @ matrix)
    result = np.empty((len(rows), matrix.shape[1]), np.result_type(rows, matrix))
    whole = len(rows) - len(rows) % step
    blocks = rows[:whole].reshape(-1, step, rows.shape[1])
    np.matmul(blocks, matrix, out=result[:whole].reshape(len(blocks), step, -1))
    np.matmul(rows[whole:], matrix, out=result[whole:])
    return result


def squared_lengths(points: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->i", points, points))


@functools.lru_cache(maxsize=4)
def _projection(features: int) -> tuple[Array, Array]:
    """Signs with which equal groups of features are added up, and directions among those sums."""
    groups = max(n for n in range(1, max(1, features // _FOLDED) + 1) if features % n == 0)
    rng = np.random.default_rng(0)
    directions = np.linalg.qr(rng.standard_normal((features // groups, _DIMENSIONS)))[0]
    signs = rng.choice([-1, 1], (groups, features // groups))
    return signs.astype(np.float32), directions.astype(np.float32)
