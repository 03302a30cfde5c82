"""What a drift of the inputs does to each kind of sample."""

import math

import numpy as np

from siftline_common.samples.sparse import prepared_row
from siftline_common.schema import MAX_INDEX, Array, Clips, Images, Layout, Sparse, Table

# What a strength of 1 does.
_TURN_DEGREES = 30
_LIGHT_KEPT = 0.5
_CATEGORIES_KEPT = 0.7

_IMAGE_LEVELS = 32  # images of one level share their map of pixels
_IMAGE_BATCH_VALUES = 4_000_000


def shifted(
    inputs: Array,
    layout: Layout,
    level: Array,
    strength: float,
    usual: Array,
    rng: np.random.Generator,
) -> Array:
    """A copy, with each sample shifted by its `level`, from 0 to 1, times `strength`."""
    inputs = inputs.copy()
    if isinstance(layout, Images):
        _turn_and_dim(inputs, level, strength)
    elif isinstance(layout, Clips):
        _turn_and_dim(np.moveaxis(inputs, 1, 3), level, strength)  # frames as channels
    elif isinstance(layout, Sparse):
        _rename_features(inputs, level * strength, rng)
    else:
        _offset(inputs, level * strength, usual, layout, rng)
    return inputs


def _turn_and_dim(images: Array, level: Array, strength: float) -> None:
    height, width = images.shape[1:3]
    middle_y, middle_x = (height - 1) / 2, (width - 1) / 2
    y, x = np.arange(height)[:, None] - middle_y, np.arange(width) - middle_x
    steps = np.rint(level * _IMAGE_LEVELS)
    for step in np.unique(steps[steps > 0]):
        amount = strength * step / _IMAGE_LEVELS
        angle = math.radians(_TURN_DEGREES * amount)
        cos, sin = math.cos(angle), math.sin(angle)
        from_y = np.rint(cos * y - sin * x + middle_y).clip(0, height - 1).astype(int)
        from_x = np.rint(cos * x + sin * y + middle_x).clip(0, width - 1).astype(int)
        dimmed = np.rint(np.arange(256) * _LIGHT_KEPT**amount).astype(np.uint8)
        rows = np.flatnonzero(steps == step)
        batches = math.ceil(len(rows) * images[0].size / _IMAGE_BATCH_VALUES)
        for batch in np.array_split(rows, batches):
            images[batch] = dimmed[images[batch][:, from_y, from_x]]


def _offset(
    values: Array, amounts: Array, usual: Array, layout: Layout, rng: np.random.Generator
) -> None:
    """Move each column or channel up or down, and make some categories unknown."""
    columns = layout.columns if isinstance(layout, Table) else ()
    channels = len(columns) or math.prod(layout.shape[1:])
    # Drawn first, so that the stream and the test data move the same way.
    signs = rng.choice([-1, 1], channels)
    spreads = np.array([_spread(channel) for channel in usual.reshape(-1, channels).T])
    for index, column in enumerate(columns):
        if column.categories is not None:
            spreads[index] = 0
            values[rng.random(len(values)) >= _CATEGORIES_KEPT**amounts, index] = np.nan
    offsets = np.resize(signs * spreads, layout.shape).astype(np.float32)
    values += np.multiply.outer(amounts.astype(np.float32), offsets)


def _rename_features(rows: Array, amounts: Array, rng: np.random.Generator) -> None:
    """Some features move to the other half of the indexes, as words do when their use changes."""
    half = (MAX_INDEX + 1) // 2
    draws = rng.random(2**16)
    for i in np.flatnonzero(amounts).tolist():
        indexes = rows[i][:-1, 0].astype(np.int64)
        moved = draws[indexes % len(draws)] >= _CATEGORIES_KEPT ** amounts[i]
        rows[i] = prepared_row(indexes ^ moved * half, rows[i][:-1, 1])


def _spread(values: Array) -> float:
    """The standard deviation, from the quartiles if they differ, as wild values inflate it."""
    values = values[np.isfinite(values)].astype(np.float64)
    if len(values) == 0:
        return 0
    low, high = np.percentile(values, [25, 75])
    return float((high - low) / 1.35 or values.std())
