"""Decision thresholds, as offsets to the classes' logits that serve the metric."""

import numpy as np

from siftline_central.store.samples import INITIAL
from siftline_central.training.material import Material, Part
from siftline_central.training.portions import evenly
from siftline_common.metric import Metric
from siftline_common.release.runtime import Model
from siftline_common.schema import Array

_TAUGHT_SAMPLES = 2000
_FEWEST_MEASURED = 5
_STRENGTHS = np.linspace(0, 1, 11)


def find_offsets(
    model: Model,
    metric: Metric,
    material: Material,
    rng: np.random.Generator,
    unseen: tuple[int, ...] = (),
) -> tuple[float, ...]:
    """`model` has none yet.

    The `unseen` classes are rare in the store, but not in the traffic. They are not lifted, and
    nor is a class without samples, which could only take the answers of the others.
    """
    taught = material.taught.take(evenly(material.taught.targets, _TAUGHT_SAMPLES, rng))
    parts = [(_logits(model, part), part.targets) for part in (material.measured, taught)]
    offsets = np.zeros(len(material.classes))
    if metric.name == "recall":
        target = material.classes.index(metric.of)
        measured, known = (_margins(logits[targets != target], target) for logits, targets in parts)
        offsets[target] = -_threshold(measured, known, metric.false_alarms) - 0.001
    else:
        shares = _traffic_shares(material)
        untaught = np.bincount(taught.targets, minlength=len(shares)) == 0
        shares[[*unseen, *np.flatnonzero(untaught)]] = shares.max()
        offsets = _balancing(parts, shares)
    return tuple(offsets.round(3).tolist())


def _threshold(measured: Array, taught: Array, rate: float) -> float:
    """The margin that a share `rate` of unseen other samples will exceed, on average.

    A new sample is as likely to fall in any gap among the measured ones. With too few of those,
    the training samples may only raise the threshold, as the model has learnt them by heart.
    """
    if above := int(rate * (len(measured) + 1)):
        return float(np.sort(measured)[-above])
    return max([*measured, float(np.quantile(taught, 1 - rate)) if len(taught) else 0.0])


def _balancing(parts: list[tuple[Array, Array]], shares: Array) -> Array:
    """Bayes' rule would divide each probability by its class's share of the traffic.

    But training has lifted rare classes and smoothed all, so only some power of that share is due.
    The power is chosen on soft recalls, which put the line midway where the classes are apart.
    """
    (measured, measured_targets), (taught, taught_targets) = parts
    lacking = np.bincount(measured_targets, minlength=len(shares)) < _FEWEST_MEASURED
    logits = np.concatenate([measured, taught[lacking[taught_targets]]])
    targets = np.concatenate([measured_targets, taught_targets[lacking[taught_targets]]])
    weights, full = 1 / np.bincount(targets)[targets], np.log(shares.max() / shares)

    def recall(strength: float) -> float:
        margins = _margins(logits + strength * full, targets)
        return float(weights @ np.tanh(margins))

    return np.asarray(max(_STRENGTHS, key=recall) * full)


def _traffic_shares(material: Material) -> Array:
    """From the samples that no selector chose."""
    taught = material.taught
    targets = np.r_[material.measured.targets, taught.targets[taught.index.sites == INITIAL]]
    return (np.bincount(targets, minlength=len(material.classes)) + 1) / (len(targets) + 1)


def _logits(model: Model, part: Part) -> Array:
    if not len(part.inputs):
        return np.zeros((0, len(model.schema.classes)))
    return np.log(np.maximum(model.run(part.inputs)[0], 1e-30)).astype(float)


def _margins(logits: Array, own: Array | int) -> Array:
    """How far the class `own` leads the best other."""
    rows, others = np.arange(len(logits)), logits.copy()
    others[rows, own] = -np.inf
    return np.asarray(logits[rows, own] - others.max(axis=1))
