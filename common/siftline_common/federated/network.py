"""Training a change to all of a network but its last layer. This needs torch.

Batch norm and the standardising of inputs stay as the release has them. Measured on one site's
samples they would suit no other, and an average of them would suit no average of the weights.
"""

import functools
from dataclasses import replace
from typing import Self

import numpy as np
import torch
from msgspec import structs
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from siftline_common.federated.changes import Tensors
from siftline_common.federated.head import Outputs, logits_of, softmax
from siftline_common.federated.last_layer import LastLayer
from siftline_common.learning.course import Course, Synopsis
from siftline_common.learning.fit import batch_size, fit, repeatable
from siftline_common.learning.model_settings import ModelSettings
from siftline_common.learning.networks import Network
from siftline_common.learning.settings import Recipe, SynopsisSettings, TrainingSettings
from siftline_common.learning.trainable import Trainable, probabilities
from siftline_common.protocol.messages import Blueprint, Call
from siftline_common.release.runtime import Model
from siftline_common.release.tensors import tensors_in
from siftline_common.schema import Array, Schema

_IN_GRAPH = "network."
_PROBE_SAMPLES = 8
_RATE = 0.67  # of training.learning_rate
_MOST_EPOCHS = 20
_SURE = 0.93  # label smoothing leaves about this for a sample that is learnt
_MOST_EMPHASIS = 30


def rebuilt(
    onnx: bytes, model: Model, blueprint: Blueprint, classes: tuple[str, ...], inputs: Array
) -> Network | None:
    """The network of a release, grown to `classes`. None unless it answers as the release does."""
    recipe = Recipe(
        ModelSettings(blueprint.family, blueprint.depth, blueprint.width, blueprint.pooling),
        SynopsisSettings(reduction=blueprint.reduction, keep=blueprint.keep),
    )
    with repeatable(0, 1):
        network = Network(Schema(model.schema.layout, classes), recipe)
    found = {
        tensor.name.decode().removeprefix(_IN_GRAPH): torch.tensor(
            np.frombuffer(onnx, "<f4", tensor.size_bytes // 4, tensor.offset)
        )
        for tensor in tensors_in(onnx)
        if tensor.is_float32
    }
    for name, layer in network.named_modules():
        if isinstance(layer, _BatchNorm) and f"{name}.scale" in found:  # it was folded
            found[f"{name}.weight"] = found[f"{name}.scale"] * (1 + layer.eps) ** 0.5
            found[f"{name}.bias"] = found.get(f"{name}.shift", torch.zeros(0))
    for name, tensor in network.state_dict().items():
        if name in found and len(found[name]) <= tensor.numel():
            tensor.view(-1)[: len(found[name])] = found[name]
    probe, known = inputs[:_PROBE_SAMPLES], len(model.schema.classes)
    LastLayer.of(network, probe).blank(np.arange(len(classes)) >= known)
    wanted = softmax(logits_of(model.run(probe)[0], model.conduct.offsets))
    got = softmax(logits_of(probabilities(network, probe))[:, :known])
    return network if np.allclose(got, wanted, atol=0.005) else None


def body_of(network: Trainable, last: LastLayer) -> dict[str, Tensor]:
    """The weights that `train_body` changes."""
    fixed = [*last.layers, *(each for each in network.modules() if isinstance(each, _BatchNorm))]
    left_out = {weights for layer in fixed for weights in layer.parameters()}
    named = network.named_parameters()
    return {name: each for name, each in named if each.requires_grad and each not in left_out}


def train_body(
    network: Trainable,
    head: Tensors,
    samples: Synopsis,
    outputs: Outputs,
    call: Call,
    rng: np.random.Generator,
    limit_s: float,
) -> Tensors:
    """Change `network` by `head`, and train the rest of it. Returns the change to the rest."""
    last = LastLayer.of(network, samples.inputs[:_PROBE_SAMPLES])
    last.add(head)
    if not (body := body_of(network, last)):
        return {}
    before = {name: weights.detach().clone() for name, weights in body.items()}
    network.requires_grad_(False)
    for name, weights in body.items():
        weights.requires_grad_(True)
        if call.proximal:
            weights.register_hook(functools.partial(_pulled, weights, before[name], call.proximal))

    settings = TrainingSettings(
        learning_rate=_RATE * call.learning_rate, flips=call.flips, time_limit=f"{limit_s:f}s"
    )
    size = batch_size(network.layout, settings)
    steps = min(call.steps, -(-_MOST_EPOCHS * len(samples) // size))
    # Most samples are learnt already, and a short training would see few of the others.
    own = softmax(outputs.changed_logits(head))[np.arange(len(samples)), samples.targets]
    lacking = np.maximum(_SURE - own, 0).astype(float)
    chances = 1 + np.minimum(lacking / (lacking.mean() + 1e-12), _MOST_EMPHASIS)
    rows = np.sort(
        rng.choice(len(samples), min(steps * size, 2 * len(samples)), p=chances / chances.sum())
    )
    seed = int(rng.integers(2**31))
    with repeatable(seed, settings.threads):
        course = Course(samples.take(rows), len(samples))
        fit(_Steady(network), course, structs.replace(settings, steps=steps), seed=seed, warm=True)
    return {name: (body[name].detach() - before[name]).contiguous().numpy() for name in body}


def _pulled(weights: Tensor, start: Tensor, proximal: float, gradient: Tensor) -> Tensor:
    """With the gradient of FedProx's term."""
    return gradient + proximal * (weights.detach() - start.to(weights.device))


class _Steady(Trainable):
    """A network whose statistics training leaves alone."""

    def __init__(self, network: Trainable) -> None:
        # Without batch norm to make up for it, decay would be most of the change.
        manner = replace(network.manner, refit_norms=False, weight_decay=0)
        super().__init__(network.layout, network.classes, manner)
        self.network = network

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        return self.network.forward(inputs)

    def calibrate(self, inputs: Array) -> None:
        pass

    def inherit(self, state: dict[str, Tensor]) -> bool:
        return self.network.inherit(state)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for layer in self.modules():
            if isinstance(layer, _BatchNorm):
                layer.eval()
        return self
