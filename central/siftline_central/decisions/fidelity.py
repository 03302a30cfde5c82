"""Choosing the fidelity at which sites send when they are short of bytes.

A coarser fidelity harms each sample, and buys more of them. Error falls about as the number of
samples to the power −0.2, so the best fidelity has the least (error + harm) × bytes ** 0.2:

- error is the probability that the model withholds from the label of a lossless sample;
- harm is half of the probability that coding moves between classes, the half that goes wrong;
- bytes count down only to where a site could send half of its traffic, as the rest teaches little.
"""

import functools

import numpy as np

from siftline_common.release.runtime import Model
from siftline_common.samples import codec
from siftline_common.schema import Array, Layout, sample_bytes
from siftline_common.site_settings import LOSSLESS

LEARNING_CURVE = 0.2
_USEFUL_SHARE = 0.5
_FRAMING_BYTES = 3  # a sample's id and label, and its part of the packet
_BATCH_SAMPLES = 32
_TRIAL_SAMPLES, _TRIAL_BYTES = 128, 300_000


def trial_rows(targets: Array, layout: Layout, rng: np.random.Generator) -> Array:
    """Samples to measure on, with the classes drawn evenly so that rare ones count."""
    count = max(4, min(_TRIAL_SAMPLES, _TRIAL_BYTES // sample_bytes(layout)))
    chances = 1 / np.bincount(targets)[targets]
    rows = rng.choice(
        len(targets), min(count, len(targets)), replace=False, p=chances / chances.sum()
    )
    return np.sort(rows)


def choose_fidelity(model: Model, inputs: Array, targets: Array, bytes_per_seen: float) -> str:
    """`inputs` arrived lossless. `bytes_per_seen` is the fleet's uplink over its traffic."""
    layout = model.schema.layout
    exact, _ = model.run(inputs)
    error = 1 - float(exact[np.arange(len(inputs)), targets].mean())

    least_each = bytes_per_seen / _USEFUL_SHARE

    @functools.cache
    def loss(fidelity: str) -> float:
        step = min(_BATCH_SAMPLES, codec.largest_batch(layout, fidelity))
        size_bytes, decoded = 0, []
        for batch in np.split(inputs, range(step, len(inputs), step)):
            number, data = codec.encode(batch, layout, fidelity)
            size_bytes += len(data)
            decoded.append(codec.decode(number, data, layout, len(batch))[0])
        moved = np.abs(model.run(np.concatenate(decoded))[0] - exact).sum(axis=1).mean() / 2
        each = max(size_bytes / len(inputs) + _FRAMING_BYTES, least_each)
        return float((error + moved / 2) * each**LEARNING_CURVE)

    if loss(LOSSLESS) <= error * least_each**LEARNING_CURVE:
        return LOSSLESS  # none can do better, and trying them takes seconds for large images
    return min(codec.fidelities(layout), key=loss)
