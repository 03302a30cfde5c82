"""Figures with their uncertainty."""

import math
from statistics import NormalDist

import numpy as np

from siftline_central.store.records import Release
from siftline_central.web.routing import Answer
from siftline_common.schema import Array

_Z = NormalDist().inv_cdf(0.975)


class Estimate(Answer):
    """A share, with its 95% Wilson interval."""

    value: float
    low: float
    high: float
    labels: int
    """How many labelled samples it rests on."""


def estimate(value: float, labels: float, effective: float | None = None) -> Estimate:
    """Labels of unequal weight are worth fewer, `effective`, ones."""
    count, value = effective or labels, min(max(value, 0), 1)
    pull = _Z**2 / count
    middle = (value + pull / 2) / (1 + pull)
    half = math.sqrt(pull * value * (1 - value) + pull**2 / 4) / (1 + pull)
    low, high = max(0, min(value, middle - half)), min(1, max(value, middle + half))
    return Estimate(value=value, low=low, high=high, labels=round(labels))


def scored(release: Release, score: float | None, truth: Array, counts: Array) -> Estimate | None:
    """A `score` by the release's metric, on `counts` samples of the classes in `truth`."""
    labelled = np.bincount(truth, counts, len(release.classes))
    spread = labelled @ release.metric.weights(release.classes, labelled) ** 2
    return estimate(score, labelled.sum(), 1 / spread) if score is not None and spread else None


def held_out_score(release: Release) -> Estimate | None:
    truth, _, counts = np.array(release.evidence.confusion, np.int64).reshape(-1, 3).T
    return scored(release, release.score, truth, counts)
