"""What the training loop needs of a network, be it built in or the user's own."""

import abc
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from siftline_common.schema import Array, Layout, sample_bytes

PAGE_BYTES = 250_000  # of the samples that a network answers at a time


@dataclass(frozen=True)
class Manner:
    """How a network is best trained. Rates are multiples of `training.learning_rate`."""

    rate: float = 1
    warm_rate: float = 1  # when it goes on from earlier weights
    weight_decay: float = 0.05
    muon: bool = True  # for convolution kernels
    clip: float | None = None  # the longest gradient
    bfloat16: bool = True
    augment: bool = True
    refit_norms: bool = True  # measure batch norm again at the end


class Trainable(nn.Module, abc.ABC):
    def __init__(self, layout: Layout, classes: int, manner: Manner) -> None:
        super().__init__()
        self.layout = layout
        self.classes = classes
        self.manner = manner

    @abc.abstractmethod
    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Prepared samples, or float copies of them, to logits and an embedding."""

    @abc.abstractmethod
    def calibrate(self, inputs: Array) -> None:
        """Measure whatever it standardises its inputs by."""

    @abc.abstractmethod
    def inherit(self, state: dict[str, Tensor]) -> bool:
        """Take an earlier network's weights, if it differs only by having fewer classes."""


def inherit_weights(network: nn.Module, state: dict[str, Tensor]) -> bool:
    """Load `state` if it fits. Its last layer, named `head`, may have fewer rows."""
    own = network.state_dict()
    if own.keys() != state.keys():
        return False
    state = dict(state)
    for name in ("head.weight", "head.bias"):
        if state[name].shape[1:] == own[name].shape[1:]:
            state[name] = torch.cat([state[name], own[name][len(state[name]) :]])
    if any(state[name].shape != own[name].shape for name in own):
        return False
    network.load_state_dict(state)
    return True


def probabilities(network: Trainable, inputs: Array) -> Array:
    """N×classes. It leaves `network` in eval mode."""
    device = next(network.parameters()).device
    page = 1 + PAGE_BYTES // sample_bytes(network.layout)
    with torch.no_grad():
        logits = [
            network.eval()(torch.from_numpy(inputs[start : start + page].copy()).to(device))[0]
            for start in range(0, len(inputs), page)
        ]
    return torch.cat(logits).softmax(dim=1).cpu().numpy()
