"""Training a change to a release's last layer, with numpy alone.

The change is what to add to each logit: `WEIGHTS`, classes × features, times the embedding, plus
`BIASES`. It needs only a release's outputs, so it works for any kind of model. A class that
the release lacks starts from the mean of the other logits.
"""

from typing import NamedTuple

import numpy as np

from siftline_common.federated.changes import Tensors
from siftline_common.protocol.messages import Call
from siftline_common.schema import Array

WEIGHTS, BIASES = HEAD = "weights", "biases"

MOST_VALUES = 2**25  # of embeddings, in memory at once

_BATCH = 64
_RATE = 3.0  # on embeddings of length 1
_MOMENTUM = 0.9
_BIAS_INPUT = 0.1  # so that the weights do the learning; a bias would only follow the site's mix
_SMOOTHING = 0.05  # as in the coordinator's training, or each would undo the other's confidence
_NEVER = 1e-30


class Outputs(NamedTuple):
    """What the release makes of N samples."""

    logits: Array  # N×classes
    embeddings: Array  # N×features

    def take(self, rows: Array) -> "Outputs":
        return Outputs(self.logits[rows], self.embeddings[rows])

    def changed_logits(self, head: Tensors) -> Array:
        return np.asarray(self.logits + self.embeddings @ head[WEIGHTS].T + head[BIASES])


def widened(logits: Array, classes: int) -> Array:
    """
    >>> widened(np.array([[1.0, 3.0]]), 3).tolist()
    [[1.0, 3.0, 2.0]]
    """
    new = logits.mean(axis=1, keepdims=True).repeat(classes - logits.shape[1], axis=1)
    return np.concatenate([logits, new], axis=1)


def logits_of(probabilities: Array, offsets: tuple[float, ...] = ()) -> Array:
    """Up to a constant in each row, and without the `offsets` that a release's graph has added."""
    return np.asarray(
        np.log(np.maximum(probabilities, _NEVER)) - np.array(offsets or 0, np.float32)
    )


def softmax(logits: Array) -> Array:
    powers = np.exp(logits - logits.max(axis=1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=1, keepdims=True))


def train_head(
    outputs: Outputs,
    targets: Array,
    call: Call,
    rng: np.random.Generator,
    *,
    chances: Array | None = None,
    bias_input: float = _BIAS_INPUT,
) -> Tensors:
    """Plain gradient descent, which finds the least change that fits. Such changes average well."""
    length = max(float(np.sqrt(np.square(outputs.embeddings).sum(axis=1).mean())), 1e-12)
    inputs = np.pad(outputs.embeddings / length, ((0, 0), (0, 1)), constant_values=bias_input)
    classes = outputs.logits.shape[1]
    change, velocity = np.zeros((2, classes, inputs.shape[1]), np.float32)
    for step, rows in enumerate(rng.choice(len(inputs), (call.steps, _BATCH), p=chances)):
        errors = softmax(outputs.logits[rows] + inputs[rows] @ change.T) - _SMOOTHING / classes
        errors[np.arange(_BATCH), targets[rows]] -= 1 - _SMOOTHING
        velocity = _MOMENTUM * velocity + errors.T @ inputs[rows] / _BATCH
        rate = _RATE * (1 - step / call.steps)
        # FedProx's pull towards the release, as a division, which is stable at any strength.
        pull = rate / (1 - _MOMENTUM) * call.proximal / length**2
        change = (change - rate * velocity) / (1 + pull)
    return {WEIGHTS: change[:, :-1] / length, BIASES: change[:, -1] * bias_input}
