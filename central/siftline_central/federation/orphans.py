"""Keeping a private class while all of its holders are silent.

Everyone who lacks a class pushes its logit down, and only its holders push back. Without them it
would be gone in a few releases. So its row takes no part in such a retrain, and is then fitted
again to stand against the other classes as it did before, on the samples that the coordinator has.
"""

import numpy as np
from scipy.special import logsumexp

from siftline_common.federated.changes import Tensors
from siftline_common.federated.head import BIASES, WEIGHTS, Outputs
from siftline_common.schema import Array

_MOST_SAMPLES = 2000
_RIDGE = 1e-3  # in squared lengths of an embedding


def restoring_change(before: Outputs, after: Outputs, orphans: Array) -> Tensors:
    """`orphans` flags classes. The change is to their rows of the model that gave `after`."""

    def leads(outputs: Outputs) -> Array:
        logits = outputs.logits.astype(float)
        return np.asarray(logits - logsumexp(logits[:, ~orphans], axis=1, keepdims=True))

    inputs, factors = ridge(after.embeddings, (leads(before) - leads(after)) * orphans)
    change = (factors.T @ inputs).astype(np.float32)
    return {WEIGHTS: change[:, :-1], BIASES: change[:, -1]}


def ridge(embeddings: Array, wanted: Array) -> tuple[Array, Array]:
    """Some of the embeddings with a 1 appended, and their factors in a linear fit of `wanted`."""
    rows = slice(None, None, 1 + len(embeddings) // _MOST_SAMPLES)
    inputs = np.pad(embeddings[rows].astype(float), ((0, 0), (0, 1)), constant_values=1)
    gram = inputs @ inputs.T
    gram += _RIDGE * gram.diagonal().mean() * np.eye(len(gram))
    return inputs, np.linalg.solve(gram, wanted[rows])
