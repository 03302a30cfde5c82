"""Learning on sparse rows. Only the features that occur take room, whatever their indexes."""

import functools
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import softmax

from siftline_central.training.export import seal
from siftline_central.training.linear.graph import scaled, sketch, sparse_graph
from siftline_central.training.linear.passes import Task, learn_weights, logit_factors
from siftline_central.training.linear.weights import Listed, Weights, locate, round_weights
from siftline_central.training.master import Master
from siftline_common.learning.linear.learner import MAX_WEIGHTS
from siftline_common.learning.linear.rows import Csr, SparseRows
from siftline_common.release.manifest import PLAIN, Conduct
from siftline_common.samples.sparse import Entries
from siftline_common.schema import Array

_MEASURED_ROWS = 1000
_SCALE = "scale"  # in the master copy


@dataclass
class TrainedSparse:
    task: Task
    trained: Weights
    base: Listed | None  # what the last release served

    @property
    def warm(self) -> bool:
        return self.base is not None

    def probabilities(self, inputs: Array) -> Array:
        return self._answers(self.trained, (), inputs)[0]

    def release(self, number: int, conduct: Conduct = PLAIN) -> bytes:
        task = self.task
        graph = sparse_graph(self._served, _scale(task), conduct.offsets)
        answers = functools.partial(self._answers, self._served.weights(), conduct.offsets)
        return seal(graph, answers, task.schema, task.course.first.inputs, number, conduct)

    def weights(self) -> bytes:
        trained = Listed.of(self.trained).tensors()
        trained[_SCALE] = torch.tensor([_scale(self.task)], dtype=torch.float64)
        return Master(trained, self._served.tensors()).save()

    @functools.cached_property
    def _served(self) -> Listed:
        """The step is in proportion to the weights that rows meet."""
        inputs = self.task.course.first.inputs
        entries = scaled(inputs[:: 1 + len(inputs) // _MEASURED_ROWS], _scale(self.task))
        rows, known = locate(self.trained.features, entries.indexes)
        squares, shares = (self.trained.matrix**2).mean(axis=1)[rows] * known, entries.values**2
        usual = np.sqrt((squares * shares).sum() / (shares.sum() or 1)) or 1
        step = usual * 2 ** (1 - self.task.recipe.training.patch_bits)
        return round_weights(self.trained, self.base, float(step))

    def _answers(
        self, weights: Weights, offsets: tuple[float, ...], inputs: Array
    ) -> tuple[Array, Array]:
        entries = scaled(inputs, _scale(self.task))
        scores = _scores(weights, entries)
        logits = scores * logit_factors(scores.shape[1]) + np.array(offsets or 0)
        return softmax(logits, axis=1), np.hstack([scores, sketch(entries)])


def learn_sparse(task: Task, master: Master) -> TrainedSparse:
    scale, inputs = _scale(task), task.course.first.inputs
    warm = _SCALE in master.trained and master.trained[_SCALE].item() == scale
    earlier = Listed.from_tensors(master.trained).weights() if warm else None
    features, uses = _vocabulary(Entries.of(inputs), earlier, len(task.schema.classes))
    gains = np.ones(len(features)) if scale else _rarities(uses, len(inputs))

    def encode(rows: Array) -> SparseRows:
        return _rows(features, scaled(rows, scale), gains)

    start = None if earlier is None else earlier.over(features).matrix
    trained = Weights(features, learn_weights(task, encode, gains, start))
    return TrainedSparse(task, trained, Listed.from_tensors(master.served) if warm else None)


def _scale(task: Task) -> float:
    """0 stands for "auto"."""
    return next(iter(task.recipe.model.numbers("scale")), 0.0)


def _vocabulary(entries: Entries, earlier: Weights | None, classes: int) -> tuple[Array, Array]:
    """The features that get weights, and the rows that use each. The rarest give way first."""
    kept = np.zeros(1, int) if earlier is None else earlier.features
    features, uses = np.unique(np.r_[entries.indexes, kept], return_counts=True)
    uses[np.searchsorted(features, kept)] -= 1
    rows = np.sort(np.argsort(-uses, kind="stable")[: MAX_WEIGHTS // classes])
    return features[rows], uses[rows]


def _rarities(uses: Array, rows: int) -> Array:
    """Inverse document frequencies, typically 1. They speed learning, and fold into the weights."""
    rarities = np.log((rows + 1) / (uses + 1)) + 1
    return np.asarray(rarities / np.sqrt(np.average(rarities**2, weights=uses + 1e-9)))


def _rows(features: Array, entries: Entries, gains: Array | None = None) -> SparseRows:
    places, known = locate(features, entries.indexes)
    places, values = places[known], entries.values[known]
    starts = np.r_[0, entries.sums(known).cumsum()].astype(np.int64)
    shape = len(entries.counts), len(features)
    return SparseRows(
        Csr(values if gains is None else values * gains[places], places, starts, shape)
    )


def _scores(weights: Weights, entries: Entries) -> Array:
    rows = _rows(weights.features, entries)
    return rows.scores(weights.matrix, 0, rows.count)
