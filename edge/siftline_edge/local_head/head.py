"""A head as it stands at one moment. It is immutable, so any thread may answer with it."""

from dataclasses import dataclass

import numpy as np

from siftline_common.learning.linear.rows import DenseRows
from siftline_common.release.runtime import Model
from siftline_common.schema import Array
from siftline_edge.predictor import Answer, Observed

SPARE_CLASSES = 4  # for labels that the release does not know
_MOST_FEATURES = 1024
_WILD = 1e9
_QUIET = 0.3  # of the mean variance, added to each feature's so that noise is not blown up
_LENGTH = 4.0
_SAY = 2.0  # the length of the release's own answer in a row, which makes a swap quick to learn
_PRIOR, _LEAST_CHANCE = 0.1, 1e-3  # a sure release is most of a margin, which labels can outweigh
_UNUSED = -1e3
_SHARPNESS = 4.0  # a margin of 1 between two classes reads as 98%


def readings(probabilities: Array, embeddings: Array) -> Array:
    """What the head sees of N samples: the release's probabilities, and then its embedding."""
    embeddings = embeddings.reshape(len(embeddings), -1)
    if (width := embeddings.shape[1]) > _MOST_FEATURES:
        starts = np.arange(_MOST_FEATURES) * width // _MOST_FEATURES
        embeddings = np.add.reduceat(embeddings, starts, axis=1)
    joined = np.hstack([probabilities, embeddings], dtype=np.float32)
    return np.where(np.abs(joined) < _WILD, joined, 0)


@dataclass(frozen=True)
class Lens:
    """From readings to a learner's rows. `classes` are the release's, and then the site's own."""

    model: Model
    classes: tuple[str, ...]
    centre: Array
    spread: Array

    @classmethod
    def fitted(cls, model: Model, classes: tuple[str, ...], recent: Array) -> "Lens":
        """After a change, what tells classes apart is small beside what has moved them all."""
        embeddings = recent[:, len(model.schema.classes) :]
        variance = embeddings.var(axis=0)
        spread = np.sqrt(variance + _QUIET * variance.mean())
        return cls(model, classes, embeddings.mean(axis=0), np.maximum(spread, 1 / _WILD))

    def view(self, readings: Array) -> tuple[DenseRows, Array]:
        """The rows, and the release's scores, which the weights correct."""
        known = len(self.model.schema.classes)
        rows = ((readings[:, known:] - self.centre) / self.spread).clip(-_WILD, _WILD)
        rows *= _LENGTH / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1)
        chances = np.zeros((len(rows), known + SPARE_CLASSES), np.float32)
        chances[:, :known] = readings[:, :known]
        priors = _PRIOR * np.log(chances + _LEAST_CHANCE)
        priors[:, len(self.classes) :] = _UNUSED
        return DenseRows(np.hstack([_SAY * readings[:, :known], rows])), priors


@dataclass(frozen=True)
class Head:
    lens: Lens
    weights: Array

    def scores(self, readings: Array) -> Array:
        rows, priors = self.lens.view(readings)
        return np.asarray(rows.scores(self.weights, 0, rows.count) + priors)


def answers(seen: Observed, head: Head | None) -> list[Answer]:
    """What callers get: the head's answers, if there is one for this release."""
    if head is None or head.lens.model is not seen.model:
        return seen.answers()
    scores = _SHARPNESS * head.scores(readings(seen.probabilities, seen.embeddings))
    chances = np.exp(scores - scores.max(axis=1, keepdims=True))
    chances /= chances.sum(axis=1, keepdims=True)
    names, known = head.lens.classes, seen.probabilities.shape[1]
    return [
        Answer(plain.id, names[best], row.item(best), row[:known], plain.release, local=True)
        for plain, row, best in zip(
            seen.answers(), chances, chances.argmax(axis=1).tolist(), strict=True
        )
    ]
