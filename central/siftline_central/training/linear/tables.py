"""On a table, the release is a network without hidden layers, whose weights are learnt online.

So it codes cells, is rounded, and travels as any network does.
"""

import numpy as np
import torch
from msgspec.structs import replace

from siftline_central.training.linear.passes import Task, learn_weights, logit_factors
from siftline_central.training.master import Master
from siftline_central.training.retrain import TrainedNetwork
from siftline_common.learning.fit import repeatable
from siftline_common.learning.linear.rows import DenseRows
from siftline_common.learning.model_settings import ModelSettings
from siftline_common.learning.networks import Network
from siftline_common.schema import Array

_LENGTH = 1.0  # of a typical row, so that the settings mean the same for any table
_MEASURED_ROWS = 1000


@torch.no_grad()
def learn_table(task: Task, master: Master) -> TrainedNetwork:
    inputs, settings = task.course.first.inputs, task.recipe.training
    with repeatable(task.seed, settings.threads):
        network = Network(task.schema, replace(task.recipe, model=ModelSettings(depth=0))).eval()
        warm = network.inherit(master.trained)
        base, course = master.served if warm else {}, task.course
        trained = TrainedNetwork(network, task.schema, inputs, settings, task.seed, warm, base)
        if warm and course.instead and course.instead(network, course):
            return trained
        network.calibrate(inputs)

        def coded(rows: Array) -> Array:
            return np.asarray(network.encoder(torch.tensor(rows)).numpy())

        lengths = np.linalg.norm(coded(inputs[:: 1 + len(inputs) // _MEASURED_ROWS]), axis=1)
        gain = _LENGTH / (float(lengths.mean()) or 1)
        weights = learn_weights(
            task,
            lambda rows: DenseRows(gain * coded(rows)),
            np.full(network.head.in_features, gain),
            _scores(master) if warm else None,
        )
    logits = torch.from_numpy(weights * logit_factors(weights.shape[1]))
    network.head.weight.copy_(logits[:-1].T)
    network.head.bias.copy_(logits[-1])
    return trained


def _scores(master: Master) -> Array:
    logits = np.vstack([master.trained["head.weight"].numpy().T, master.trained["head.bias"]])
    if logits.shape[1] == 2:
        return np.asarray(np.diff(logits) / np.diff(logit_factors(1)))
    return np.asarray(logits / logit_factors(logits.shape[1]))
