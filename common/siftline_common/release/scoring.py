"""Measuring a release against labels."""

import numpy as np

from siftline_common.release.runtime import Model
from siftline_common.samples.labels import respelled
from siftline_common.schema import Array


def answers(model: Model, inputs: Array) -> Array:
    """The class that `model` gives each sample, as an object array of names."""
    probabilities, _ = model.run(inputs)
    return np.asarray(np.array(model.schema.classes, object)[probabilities.argmax(axis=1)])


def accuracy(model: Model, inputs: Array, labels: Array) -> float | None:
    """Over the samples that have a label. None if none has."""
    labelled = np.flatnonzero(labels)
    if not len(labelled):
        return None
    truth = np.array(respelled(labels[labelled], model.schema.classes), object)
    correct = answers(model, inputs)[labelled] == truth
    return float(correct.mean())
