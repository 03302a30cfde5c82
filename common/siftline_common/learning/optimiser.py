"""The optimiser."""

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from siftline_common.learning.trainable import Trainable

_KERNEL_RATE = 7.5  # Muon's rate, in units of AdamW's
_MOMENTUM = 0.9


class Optimiser:
    """Muon for convolution kernels, and AdamW for the rest.

    Muon steps along the momentum with its singular values evened out, so weak directions learn as
    fast as strong ones. That matters when a retrain has only some hundred steps. The classes in
    `torch.optim` are no use here: its Muon takes no kernels, and each spends over a second on
    importing the compiler.
    """

    def __init__(self, network: Trainable, weight_decay: float) -> None:
        self._decay = weight_decay
        self._manner = manner = network.manner
        self._weights = weights = [p for p in network.parameters() if p.requires_grad]
        self._kernels = {p: torch.zeros_like(p) for p in weights if manner.muon and p.dim() > 2}
        self._moments = {
            p: (torch.zeros_like(p), torch.zeros_like(p), torch.zeros((), device=p.device))
            for p in weights
            if p not in self._kernels
        }

    def step(self, rate: float) -> None:
        """Use the gradients up. A weight that the loss does not depend on stays as it is."""
        if self._manner.clip:
            nn.utils.clip_grad_norm_(self._weights, self._manner.clip)
        with torch.no_grad():
            self._step_kernels(_KERNEL_RATE * rate)
            self._step_others(rate)
        for weights in self._weights:
            weights.grad = None

    def _step_kernels(self, rate: float) -> None:
        for kernel, momentum in self._kernels.items():
            if (gradient := kernel.grad) is not None:
                momentum.lerp_(gradient, 1 - _MOMENTUM)
                direction = _orthogonalise(gradient.lerp(momentum, _MOMENTUM).flatten(1))
                kernel.mul_(1 - rate * self._decay)
                kernel.sub_(direction.view(kernel.shape), alpha=rate)

    def _step_others(self, rate: float) -> None:
        rows = [(p, p.grad, *moments) for p, moments in self._moments.items() if p.grad is not None]
        if not rows:
            return
        weights, gradients, means, squares, counts = map(list, zip(*rows, strict=True))
        adamw(
            weights,
            gradients,
            means,
            squares,
            [],
            counts,
            fused=True,
            amsgrad=False,
            beta1=_MOMENTUM,
            beta2=0.99,
            lr=rate,
            weight_decay=self._decay,
            eps=1e-8,
            maximize=False,
        )


def _orthogonalise(matrix: Tensor) -> Tensor:
    """Push the singular values towards 1, by Muon's quintic Newton-Schulz iteration."""
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(3):
        gram = matrix @ matrix.T
        matrix = 3.4445 * matrix + (-4.775 * gram + 2.0315 * gram @ gram) @ matrix
    return matrix
