"""The optimiser."""

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from siftline_common.learning.trainable import Trainable

_KERNEL_RATE = 7.5  # Muon's rate, in units of AdamW's
_ROTATED_RATE = 2  # and SOAP's
_MOMENTUM, _SLOW_MOMENTUM = 0.9, 0.99
_EPSILON = 1e-8
_LONGEST_ROTATED_SIDE = 256  # finding the axes takes the cube of it
_STEPS_A_ROTATION = 20


class Optimiser:
    """Muon for convolution kernels, and AdamW for the rest.

    Muon steps along the momentum with its singular values evened out, so weak directions learn as
    fast as strong ones. That matters when a retrain has only some hundred steps. The classes in
    `torch.optim` are no use here: its Muon takes no kernels, and each spends over a second on
    importing the compiler.

    With `rotate`, small dense layers get SOAP. Its steps cost more, and a long training needs
    several times fewer.
    """

    def __init__(self, network: Trainable, weight_decay: float, *, rotate: bool = False) -> None:
        self._decay = weight_decay
        self._manner = manner = network.manner
        self._weights = weights = [p for p in network.parameters() if p.requires_grad]
        self._kernels = {p: torch.zeros_like(p) for p in weights if manner.muon and p.dim() > 2}
        dense = [m.weight for m in network.modules() if rotate and isinstance(m, nn.Linear)]
        self._rotated = {
            p: _Soap(p) for p in dense if p.requires_grad and max(p.shape) <= _LONGEST_ROTATED_SIDE
        }
        self._moments = {
            p: (torch.zeros_like(p), torch.zeros_like(p), torch.zeros((), device=p.device))
            for p in weights
            if p not in self._kernels and p not in self._rotated
        }

    def step(self, rate: float) -> None:
        """Use the gradients up. A weight that the loss does not depend on stays as it is."""
        if self._manner.clip:
            nn.utils.clip_grad_norm_(self._weights, self._manner.clip)
        with torch.no_grad():
            self._step_kernels(_KERNEL_RATE * rate)
            self._step_others(rate)
            for soap in self._rotated.values():
                soap.step(_ROTATED_RATE * rate, 1 - rate * self._decay)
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
            beta2=_SLOW_MOMENTUM,
            lr=rate,
            weight_decay=self._decay,
            eps=_EPSILON,
            maximize=False,
        )


class _Soap:
    """AdamW for one matrix, along the principal axes of its gradients' rows and columns.

    Features are correlated, so a step size for each weight suits none of the directions that
    matter. One for each pair of axes does.
    """

    def __init__(self, weights: Tensor) -> None:
        self._weights = weights
        self._mean, self._square = torch.zeros_like(weights), torch.zeros_like(weights)
        self._axes = [torch.eye(side).to(weights) for side in weights.shape]
        self._spreads = [torch.zeros_like(axes) for axes in self._axes]
        self._steps = 0

    def step(self, rate: float, kept: float) -> None:
        if (gradient := self._weights.grad) is None:
            return
        for spread, side in zip(self._spreads, (gradient, gradient.T), strict=True):
            spread.addmm_(side, side.T, beta=_SLOW_MOMENTUM)
        if self._steps % _STEPS_A_ROTATION == 0:
            self._rotate()
        self._steps += 1
        left, right = self._axes
        turned = left.T @ gradient @ right
        self._mean.lerp_(turned, 1 - _MOMENTUM)
        self._square.lerp_(turned.square_(), 1 - _SLOW_MOMENTUM)
        direction = self._mean / self._square.sqrt().add_(_EPSILON)
        unbiased = rate * (1 - _SLOW_MOMENTUM**self._steps) ** 0.5
        self._weights.addmm_(left @ direction, right.T, beta=kept, alpha=-unbiased)

    def _rotate(self) -> None:
        """The mean turns with the axes. The squares stay, as the axes keep their order."""
        mean = self._axes[0] @ self._mean @ self._axes[1].T
        # A training that has diverged is for the export to refuse.
        spreads = (spread.nan_to_num(0, 0, 0).double() for spread in self._spreads)
        self._axes = [torch.linalg.eigh(spread).eigenvectors.to(mean) for spread in spreads]
        self._mean = self._axes[0].T @ mean @ self._axes[1]


def _orthogonalise(matrix: Tensor) -> Tensor:
    """Push the singular values towards 1, by Muon's quintic Newton-Schulz iteration."""
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(3):
        gram = matrix @ matrix.T
        matrix = 3.4445 * matrix + (-4.775 * gram + 2.0315 * gram @ gram) @ matrix
    return matrix
