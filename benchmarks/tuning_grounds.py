"""What every tuner in the tuning benchmark is given: the samples, the ranges and the Score."""

import functools
from pathlib import Path
from typing import Any

import numpy as np

from siftline_central.tuning.settings import TuningSettings
from siftline_central.tuning.trials import Ground
from siftline_common.learning.course import Synopsis
from siftline_common.learning.settings import Recipe, SynopsisSettings, TrainingSettings
from siftline_common.metric import Metric
from siftline_common.samples.labels import class_names, positions
from siftline_common.samples.readers import Dataset, read_data
from siftline_common.schema import Schema

# The file, how to read it, and the largest synopsis, which keeps trials to about half a second.
DATA: dict[str, tuple[str, dict[str, Any], int]] = {
    "mnist": ("mnist.npz", {}, 1800),
    "watch": ("watch.npz", {}, 1800),
    "air": (
        "air.csv.gz",
        {"label": "air_in_6h", "ignore": ["time"], "site_column": "station"},
        24_000,
    ),
}
_SIZES = 6  # the largest synopsis over the smallest
_CHECK_SAMPLES = 2500
POOL_SAMPLES = 60_000


@functools.cache
def training_part(folder: Path, name: str) -> Dataset:
    """The test part is never used."""
    file, options, _ = DATA[name]
    return read_data(folder / file, **options).train


def ground_for(folder: Path, name: str, seed: int) -> Ground:
    """It has no weights, so every training starts cold. Each seed holds out other samples."""
    data = training_part(folder, name)
    classes = class_names(data.labels)
    targets = positions(data.labels, classes)
    rows = np.random.default_rng(seed).permutation(np.flatnonzero(targets >= 0))
    held = min(_CHECK_SAMPLES, len(rows) // 5)
    everything = Synopsis(data.inputs, targets, np.arange(len(targets)))
    check, pool = (
        everything.take(np.sort(part)) for part in (rows[:held], rows[held:][:POOL_SAMPLES])
    )
    schema = Schema(data.layout, classes)
    return Ground(schema, pool, len(pool), check, np.ones(held), Metric("accuracy"))


def settings_for(name: str) -> TuningSettings:
    """Score is plain SuBiTO's, with no floor. A tenth of a second is worth about 0.6 point."""
    most = DATA[name][2]
    return TuningSettings(
        trials=200,
        target_latency="5s",
        accuracy_weight=0.6,
        max_loss=100,
        synopsis=f"{most // _SIZES}..{most}",
        epochs="1..5",
        fewest_steps=1,
        depth="1..4",
        width="4..24",
        keep="0.5..1",
    )


def recipe_for(name: str) -> Recipe:
    """Every tuner's first trial: the default network, at the middle of the ranges."""
    size, epochs = round(DATA[name][2] / _SIZES**0.5), 3
    training = TrainingSettings(epochs=epochs, steps=-(-size * epochs // 64), flips=False)
    return Recipe(synopsis=SynopsisSettings(size=size), training=training)
