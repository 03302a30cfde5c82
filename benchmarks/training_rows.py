"""The generated table of the training benchmarks, and stores that hold much data."""

from pathlib import Path

import numpy as np

from siftline_central.store.database import Store
from siftline_common.protocol.parcels import Sample
from siftline_common.samples.dataset import Dataset
from siftline_common.schema import Column, Schema, Table

_COLUMNS, _CLOUDS, _CLASSES = 32, 64, 4
_RADIUS = 4.75  # of the clouds' centres, in deviations: it sets how hard the table is

SCHEMA = Schema(
    Table(tuple(Column(f"x{place}") for place in range(_COLUMNS))),
    tuple(map(str, range(_CLASSES))),
)
TRAIN, TEST = 0, 1


def rows(count: int, part: int = TRAIN) -> Dataset:
    """Overlapping Gaussian clouds. A class is 16 of them, so no plane parts it from the rest."""
    centres = np.random.default_rng(0).standard_normal((_CLOUDS, _COLUMNS))
    centres = (centres * _RADIUS / _COLUMNS**0.5).astype(np.float32)
    rng = np.random.default_rng([2, part])
    clouds = rng.integers(_CLOUDS, size=count)
    inputs = centres[clouds] + rng.standard_normal((count, _COLUMNS), np.float32)
    return Dataset(SCHEMA.layout, inputs, np.array(SCHEMA.classes, object)[clouds % _CLASSES])


def add_samples(path: Path, data: Dataset) -> None:
    """As if one site had sent them."""
    store = Store(path, durable=False)
    pairs = enumerate(zip(data.inputs, data.labels, strict=True))
    with store.transaction:
        store.samples.add(1, 1, (Sample(i, x.tobytes(), label) for i, (x, label) in pairs), 0)
    store.close()
