"""Rounding the change to one tensor to whole steps, within a number of bits.

At under two bits a weight, rounding each weight to its nearest point does harm. But a layer's
inputs are correlated, so the weights not yet rounded can make up for the errors of those that are.
This is Babai's nearest-plane rounding, known for networks as GPTQ.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

_BLOCK = 1024  # inputs rounded together; the cost grows with its cube
_COLUMN_WORK = 30_000  # the multiplications that one turn of a Python loop is worth
_PROBED = 50_000  # weights, from which the entropy of a large tensor is judged
_DEAD_ZONE = 0.1  # of a step; leaning towards zero saves more in bits than it adds in error
# Two penalties on each weight's squared distance, in units of the inputs' mean variance.
_TRUST = 0.1  # from its trained value, as sites will meet inputs unlike the samples
_THRIFT = 0.04  # from the base, as a change that the outputs hardly show is not worth its bits


def careful_work(weights: Tensor) -> int:
    """About how many multiplications `round_carefully` takes for each step that it tries."""
    columns = weights[0].numel()
    return columns * (min(columns, _BLOCK) * len(weights) + _COLUMN_WORK)


def round_carefully(
    change: Tensor, rows: Tensor, unit: float, budget: float
) -> tuple[Tensor, float]:
    """The change in multiples of the finest step that `budget` bits allow, and the bits it takes.

    The step is a whole number of `unit`s. `rows` are what the flattened weights multiply.
    """
    parts = zip(change.flatten(1).split(_BLOCK, 1), rows.split(_BLOCK, 1), strict=True)
    thrift = _THRIFT * 0.25 ** max(0, budget / change.numel() - 1.5)  # as the squared step falls
    blocks = [_Block(*part, thrift) for part in parts]
    largest = max(float(block.change.abs().max()) for block in blocks)
    step, q = _search(
        lambda step: torch.cat([block.round(step) for block in blocks], dim=1),
        largest,
        unit,
        budget,
    )
    return (q * step).reshape(change.shape), _entropy_bits(q)


def round_plainly(change: Tensor, unit: float, budget: float) -> tuple[Tensor, float]:
    """As `round_carefully`, but each weight alone."""
    probe = change.flatten()
    if len(probe) > _PROBED:
        generator = torch.Generator().manual_seed(0)
        probe = probe[torch.randint(len(probe), [_PROBED], generator=generator)]
    share, largest = len(probe) / change.numel(), float(change.abs().max())
    # The probe may miss the few weights that changed, and they must not cost more than 13 bits.
    unit = max(unit, 2.0 ** (math.frexp(largest)[1] - 12)) if largest else unit
    step, q = _search(lambda step: _nearest(probe / step), largest, unit, budget * share)
    return _nearest(change / step) * step, _entropy_bits(q) / share


def _nearest(values: Tensor) -> Tensor:
    return functional.softshrink(values, _DEAD_ZONE).round_()


def _search(
    integers: Callable[[float], Tensor], largest: float, unit: float, budget: float
) -> tuple[float, Tensor]:
    # In units. The first is too fine to exist, and the second leaves every weight as it was.
    fine, coarse = 0, math.ceil(2 * largest / unit) + 1
    best = None
    while coarse > max(fine + 1, 1.02 * fine):
        step = max(fine + 1, math.isqrt(max(fine, 1) * coarse))
        q = integers(step * unit)
        if _entropy_bits(q) <= budget:
            coarse, best = step, q
        else:
            fine = step
    return coarse * unit, integers(coarse * unit) if best is None else best


class _Block:
    """Some columns of the change to a layer's weights, ready to be rounded at any step."""

    def __init__(self, change: Tensor, inputs: Tensor, thrift: float) -> None:
        rows, columns = inputs.shape
        # Columns are rounded from the last to the first, and those that vary most should go first.
        covariance = (inputs.T @ inputs).double() / rows
        order = covariance.diagonal().argsort(stable=True)
        covariance = covariance[order][:, order]
        variance = max(float(covariance.diagonal().mean()), 1e-12)
        # A covariance from few rows misses more.
        covariance.diagonal().add_(variance * _TRUST * (1 + 2 * columns / rows))
        pull = covariance @ change.T[order].double()
        covariance.diagonal().add_(variance * thrift)
        factor = torch.linalg.cholesky(covariance)
        self.change = torch.cholesky_solve(pull, factor).float()  # columns × outputs
        self._carry = (factor / factor.diagonal()).T.contiguous().float()
        self._carried = self._carry @ self.change
        self._restore = order.argsort()

    def round(self, step: float) -> Tensor:
        """The integers `q`, outputs × columns."""
        q = torch.zeros_like(self.change)
        columns = zip(q, self._carried / step, self._carry, strict=True)
        rounded_so_far = q.T
        for column, wanted, carry in reversed(list(columns)):
            column.copy_(_nearest(torch.addmv(wanted, rounded_so_far, carry, alpha=-1)))
        return q[self._restore].T


def _entropy_bits(integers: Tensor) -> float:
    counts = integers.unique(return_counts=True)[1].double()
    return float(-(counts * (counts / counts.sum()).log2()).sum())
