"""Embeddings as points of few dimensions, for finding neighbours."""

import functools

import numpy as np

from siftline_common.schema import Array

_DIMENSIONS = 48


def project(embeddings: Array) -> Array:
    """N×features to N points of few dimensions, at about the same relative distances."""
    points = embeddings.astype(np.float32, copy=False)
    if points.shape[1] > _DIMENSIONS:
        with np.errstate(invalid="ignore", over="ignore"):
            points = product(points, _directions(points.shape[1]))
    return np.where(np.abs(points) < 1e12, points, 0)  # one wild sample must not spoil the rest


def product(rows: Array, matrix: Array) -> Array:
    """Row by row. BLAS would spread one product over threads, which spin, and on busy cores take
    twenty times as long."""
    return np.asarray(rows[:, None, :] @ matrix)[:, 0]


def squared_lengths(points: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->i", points, points))


@functools.lru_cache(maxsize=4)
def _directions(features: int) -> Array:
    drawn = np.random.default_rng(0).standard_normal((features, _DIMENSIONS))
    return np.linalg.qr(drawn)[0].astype(np.float32)
