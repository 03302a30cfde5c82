"""The optimiser."""

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

_KERNEL_RATE = 7.5  # Muon's rate, in units of AdamW's
_MOMENTUM = 0.9


class Optimiser:
    """Muon for convolution kernels, and AdamW for the rest.

    Muon steps along the momentum with its singular values evened out, so weak directions learn as
    fast as strong ones. That matters when a retrain has only some hundred steps. The classes in
    `torch.optim` are no use here: its Muon takes no kernels, and each spends over a second on
    importing the compiler.
    """

    def __init__(self, network: nn.Module, weight_decay: float) -> None:
        self._decay = weight_decay
        self._kernels = [(p, torch.zeros_like(p)) for p in network.parameters() if p.dim() > 2]
        self._others: list[Tensor] = [p for p in network.parameters() if p.dim() <= 2]
        self._means = [torch.zeros_like(p) for p in self._others]
        self._squares = [torch.zeros_like(p) for p in self._others]
        self._counts = [torch.zeros(()) for _ in self._others]

    def step(self, rate: float) -> None:
        with torch.no_grad():
            self._step_kernels(_KERNEL_RATE * rate)
            adamw(
                self._others,
                [_gradient(p) for p in self._others],
                self._means,
                self._squares,
                [],
                self._counts,
                fused=True,
                amsgrad=False,
                beta1=_MOMENTUM,
                beta2=0.99,
                lr=rate,
                weight_decay=self._decay,
                eps=1e-8,
                maximize=False,
            )

    def _step_kernels(self, rate: float) -> None:
        for kernel, momentum in self._kernels:
            gradient = _gradient(kernel)
            momentum.lerp_(gradient, 1 - _MOMENTUM)
            direction = _orthogonalise(gradient.lerp(momentum, _MOMENTUM).flatten(1))
            kernel.mul_(1 - rate * self._decay).sub_(direction.view(kernel.shape), alpha=rate)


def _gradient(parameter: Tensor) -> Tensor:
    assert parameter.grad is not None
    return parameter.grad


def _orthogonalise(matrix: Tensor) -> Tensor:
    """Push the singular values towards 1, by Muon's quintic Newton-Schulz iteration."""
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(3):
        gram = matrix @ matrix.T
        matrix = 3.4445 * matrix + (-4.775 * gram + 2.0315 * gram @ gram) @ matrix
    return matrix
