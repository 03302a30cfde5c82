"""Which point to try next: three acquisition functions, and a hedge over them.

Glossary, for arrays of M points:

    mean, spread   the normal belief about a point's Score
    best           the highest Score believed of a point that was tried
    z              (mean − best) / spread
    Φ, φ           the standard normal's distribution and density

The literature minimises, so its lower confidence bound is here a bound on the Score from above.
"""

from typing import Literal

import numpy as np
from scipy.special import ndtr, softmax

from siftline_common.schema import Array

Function = Literal["lcb", "ei", "pi"]
FUNCTIONS: tuple[Function, ...] = ("lcb", "ei", "pi")

_BOUND_SPREADS = 1.96
_MEMORY = 0.7  # of a function's gains, at each round
_GREED = 2.0  # the function with the most gains is e² times as likely as that with the least


def promise(mean: Array, spread: Array, best: float, margin: float) -> Array:
    """3×M, by `FUNCTIONS`: more is better, and none is negative.

    An improvement counts for PI only beyond `margin`, or PI would creep along beside the best.
    """
    z = np.maximum((mean - best) / spread, -7)
    # A softened positive part, so that points still rank when no bound reaches the best.
    bound = spread * np.logaddexp(0, 8 * (z + _BOUND_SPREADS)) / 8
    expected = spread * (z * ndtr(z) + np.exp(-z * z / 2) / np.sqrt(2 * np.pi))
    return np.stack([bound, np.maximum(expected, 0), ndtr(z - margin / spread)])


class Hedge:
    """GP-Hedge: each function nominates a point, and one is drawn by a softmax of their gains.

    Gains fade and are scaled to their range, so the draw does not depend on the units of Score.
    """

    def __init__(self) -> None:
        self._gains = np.zeros(len(FUNCTIONS))

    def reward(self, scores: Array) -> None:
        """What is now believed of each function's last nominee."""
        self._gains = _MEMORY * self._gains + scores

    def chances(self) -> Array:
        return np.asarray(softmax(_GREED * self._gains / (np.ptp(self._gains) or np.inf)))
