"""Fitting the last layer to private classes, with their sites' means standing in for samples."""

from typing import NamedTuple

import numpy as np

from siftline_central.federation.orphans import ridge
from siftline_common.federated.changes import Tensors
from siftline_common.federated.head import Outputs, train_head
from siftline_common.federated.last_layer import LastLayer
from siftline_common.protocol.messages import Call
from siftline_common.schema import Array

_SPREAD = 1.5  # samples lie further from the middle of their class than means of them do
_BIAS_INPUT = 0.5  # this fit sees the whole fleet's mix, so its biases may learn


class StandIns(NamedTuple):
    """Points in the serving release's embedding, their classes, and the samples each is worth."""

    points: Array
    targets: Array
    worth: Array

    @classmethod
    def of(cls, means: Array, groups: Array, samples: Array) -> "StandIns":
        """From one site. By class, it made so many `groups` of so many `samples`."""
        targets = np.repeat(np.arange(len(groups)), groups)
        middles = np.zeros((len(groups), means.shape[1]), np.float32)
        np.add.at(middles, targets, means / groups[targets, None])
        worth = samples[targets] / groups[targets]
        return cls(_SPREAD * means - (_SPREAD - 1) * middles[targets], targets, worth)

    @classmethod
    def joined(cls, parts: list["StandIns"]) -> "StandIns":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def moved(self, before: Outputs, after: Outputs) -> "StandIns":
        """As the other layers' change would move them, judging by how it moved these samples."""
        if not (shifts := after.embeddings - before.embeddings).any():
            return self
        inputs, factors = ridge(before.embeddings, shifts)
        points = self.points + (self.points @ inputs[:, :-1].T + 1) @ factors
        return self._replace(points=points.astype(np.float32))

    def fitting_change(
        self,
        last: LastLayer,
        stored: Outputs,
        targets: Array,
        traffic: Array,
        call: Call,
        rng: np.random.Generator,
    ) -> Tensors:
        """`targets` are the `stored` samples', and `traffic` is the whole fleet's, by class.

        A class weighs by the root of its traffic. A rare one is then learnt, and still does not
        claim more of the others' samples than it is worth.
        """
        outputs = Outputs(
            np.vstack([stored.logits, last.logits(self.points)]),
            np.vstack([stored.embeddings, self.points]),
        )
        worth = np.r_[np.ones(len(targets)), self.worth]
        targets = np.r_[targets, self.targets]
        chances = worth / np.bincount(targets, worth)[targets] * np.sqrt(traffic[targets])
        chances /= chances.sum()
        return train_head(outputs, targets, call, rng, chances=chances, bias_input=_BIAS_INPUT)
