"""What a retraining policy is told, and what it may answer."""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np

from siftline_common.schema import Array


@dataclass(frozen=True)
class Situation:
    """All that a policy knows. Costs are in the unit of staleness, which live is mistakes.

    `staleness` is T×T: [t, p] is what the model trained in period p cost in period t, for p <= t,
    and NaN where unknown. The last row is now, and its last column is NaN. The diagonal is 0
    where a model was trained, and NaN in a column that stands for one from before the first row.
    """

    staleness: Array
    serving: int  # the column of the model that serves
    since: int  # the row of the last retrain or recall, where the present cycle starts
    retrain_cost: float
    recall_cost: float  # infinite when recall is off
    drifted: bool  # a drift alarm rose in this cycle
    offline: int = 0  # leading periods in which every model's staleness is known
    same_period: bool = False  # a new model already serves the present period, as in CARA
    returning: bool = False  # an earlier model has just gained much ground; never twice in a row
    wear: float = 0  # what each period of age adds to staleness, by the gains of past retrains

    @property
    def now(self) -> int:
        return len(self.staleness) - 1

    @property
    def cycle(self) -> Array:
        """The serving model's known staleness since it was trained or recalled, oldest first."""
        costs = self.staleness[self.since + 1 :, self.serving]
        return costs[np.isfinite(costs)]

    @property
    def recallable(self) -> list[int]:
        if np.isinf(self.recall_cost):
            return []
        known = np.flatnonzero(np.isfinite(self.staleness[-1, :-1]))
        return [int(column) for column in known if column != self.serving]


@dataclass(frozen=True)
class Keep:
    reason: str


@dataclass(frozen=True)
class Retrain:
    reason: str


@dataclass(frozen=True)
class Recall:
    column: int
    reason: str


Decision = Keep | Retrain | Recall


@runtime_checkable
class Policy(Protocol):
    def decide(self, situation: Situation) -> Decision:
        """Called once a period. The reason is one plain sentence for the operator."""


def mistakes(cost: float) -> str:
    """A cost, for a reason.

    >>> mistakes(1234.5), mistakes(2.46), mistakes(1), mistakes(-0.01)
    ('1,234 mistakes', '2.5 mistakes', '1 mistake', '0 mistakes')
    """
    number = f"{cost:,.0f}" if abs(cost) >= 10 else f"{cost:z.1f}".removesuffix(".0")
    return "1 mistake" if number == "1" else f"{number} mistakes"
