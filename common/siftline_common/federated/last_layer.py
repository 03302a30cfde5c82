"""Finding, in any network, the weights that turn its embedding into its logits."""

from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from siftline_common.errors import SiftlineError
from siftline_common.federated.changes import Tensors
from siftline_common.federated.head import BIASES, WEIGHTS
from siftline_common.learning.head import Head
from siftline_common.learning.trainable import Trainable
from siftline_common.schema import Array


class NoLastLayerError(SiftlineError):
    def __init__(self) -> None:
        super().__init__(
            "the model's logits are not one linear layer, with biases, on its embedding"
        )


@dataclass(frozen=True)
class LastLayer:
    """The rows of `layers` are the classes. They see (embedding − `centre`) × `gain`."""

    layers: list[nn.Linear]
    centre: Tensor
    gain: Tensor

    @classmethod
    @torch.no_grad()
    def of(cls, network: Trainable, probe: Array) -> "LastLayer":
        calls: list[tuple[nn.Linear, tuple[Tensor, ...]]] = []
        with ExitStack() as hooks:
            for layer in network.modules():
                if isinstance(layer, nn.Linear) and layer.bias is not None:
                    note = layer.register_forward_pre_hook(lambda *call: calls.append(call))
                    hooks.enter_context(note)
            logits, embedding = network.eval()(torch.tensor(probe))
        centre, gain = torch.zeros(embedding.shape[1]), torch.ones(())
        if isinstance(network, Head):
            centre, gain = network.centre, network.gain
        seen = (embedding - centre) * gain
        layers = [layer for layer, given in calls if given and torch.equal(given[0], seen)]
        if sum(layer.out_features for layer in layers) != network.classes:
            raise NoLastLayerError
        rebuilt = torch.cat([layer(seen) for layer in layers], dim=1)
        if not torch.allclose(rebuilt.softmax(dim=1), logits.softmax(dim=1), atol=1e-4):
            raise NoLastLayerError
        return cls(layers, centre, gain)

    @torch.no_grad()
    def logits(self, embeddings: Array) -> Array:
        seen = (torch.tensor(embeddings) - self.centre) * self.gain
        return torch.cat([layer(seen) for layer in self.layers], dim=1).numpy()

    @torch.no_grad()
    def blank(self, classes: Array) -> None:
        """Each class that is flagged gets the mean of the others' logits."""
        flagged = torch.from_numpy(classes)
        for kind in ("weight", "bias"):
            parts = [getattr(layer, kind) for layer in self.layers]
            rows = torch.cat(parts)
            rows[flagged] = rows[~flagged].mean(dim=0)
            for part, values in zip(parts, self._split(rows), strict=True):
                part.copy_(values)

    @torch.no_grad()
    def add(self, head: Tensors) -> None:
        weights, biases = (torch.tensor(head[name]).float() for name in (WEIGHTS, BIASES))
        changes = self._split(weights / self.gain), self._split(biases + weights @ self.centre)
        for layer, weight, bias in zip(self.layers, *changes, strict=True):
            layer.weight.add_(weight)
            layer.bias.add_(bias)

    def _split(self, rows: Tensor) -> tuple[Tensor, ...]:
        return tuple(rows.split([layer.out_features for layer in self.layers]))
