"""Measuring releases against labels."""

from collections.abc import Iterable, Sequence

import numpy as np

from siftline_common.errors import ReleaseError
from siftline_common.metric import Metric
from siftline_common.protocol.reports import Duel
from siftline_common.release.runtime import Model
from siftline_common.samples.labels import positions, respelled
from siftline_common.schema import Array


def answers(model: Model, inputs: Array) -> Array:
    """The class that `model` gives each sample, as an object array of names."""
    probabilities, _ = model.run(inputs)
    return np.asarray(np.array(model.schema.classes, object)[probabilities.argmax(axis=1)])


def score_answers(
    metric: Metric, classes: tuple[str, ...], labels: Array, answered: Array
) -> float | None:
    """Over the samples that have a label, be it one of `classes` or not. None if none has."""
    labelled = np.flatnonzero(labels)
    truth = respelled(labels[labelled], classes)
    named = tuple(dict.fromkeys(filter(None, [*classes, *truth, *answered[labelled]])))
    return metric.measure(named, positions(truth, named), positions(answered[labelled], named))


def score(model: Model, inputs: Array, labels: Array, metric: Metric | None = None) -> float | None:
    """By the release's own metric, unless another is given."""
    metric = metric or model.conduct.metric
    return score_answers(metric, model.schema.classes, labels, answers(model, inputs))


def choices(model: Model, inputs: Array) -> Array:
    """The position of each answer. A release that fails on a sample must not pass for wrong."""
    if not len(inputs):
        return np.zeros(0, np.int64)
    try:
        probabilities, _ = model.run(inputs)
    except Exception as error:  # onnxruntime's errors have no common base
        raise ReleaseError(f"it does not run: {error}") from error
    if not np.isfinite(probabilities).all():
        raise ReleaseError("it gives probabilities that are not numbers")
    return np.asarray(probabilities.argmax(axis=1))


def duel(
    serving: Model, served: Array, rival: Model, rivalled: Array, labels: Sequence[str | None]
) -> Duel:
    """From the `choices` of both, by the newer one's metric."""
    newer = max(serving, rival, key=lambda model: model.number)
    classes, metric = newer.schema.classes, newer.conduct.metric
    truth = positions(labels, classes)
    right: Iterable[Array] = (metric.right(classes, truth, each) for each in (served, rivalled))
    return Duel.of(serving.number, rival.number, truth, *right)
