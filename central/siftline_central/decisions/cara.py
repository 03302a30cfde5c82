"""Cost-aware retraining (Mahadevan and Mathioudakis, 2024): costs, the oracle and the fits.

    staleness    T×T; [t, p] is what the model trained in period p costs in period t, for p <= t
    choices      T; the column of the model that period t ends with. The first is always 0.
    same_period  whether a choice already serves the period in which it is made, as published.
                 A live coordinator learns a period's staleness only after paying it.

Every plan pays for its first model. Everything here needs the whole lower triangle, and reads
nothing above it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from siftline_common.schema import Array


@dataclass(frozen=True)
class Plan:
    cost: float
    choices: tuple[int, ...]

    @property
    def retrains(self) -> tuple[int, ...]:
        """The periods after the first in which a model is trained."""
        return tuple(t for t, column in enumerate(self.choices) if t and column == t)


def oracle(staleness: Array, retrain_cost: float, *, same_period: bool = False) -> Plan:
    """The cheapest keeps and retrains, in hindsight. It never recalls.

    >>> staleness = np.array([[0, 0, 0], [4, 0, 0], [4, 0, 0]])
    >>> oracle(staleness, 3, same_period=True)
    Plan(cost=6.0, choices=(0, 1, 1))
    """
    periods = len(staleness)
    if not periods:
        return Plan(0.0, ())
    least = np.full(periods, float(retrain_cost))  # so far, by the column that serves
    replaced = np.zeros(periods, int)
    for t in range(1, periods):
        kept = least[:t] + staleness[t, :t]
        before = least[:t] if same_period else kept
        replaced[t] = before.argmin()
        least[t] = retrain_cost + before[replaced[t]]
        least[:t] = kept
    choices = np.zeros(periods, int)
    end, column = periods, int(least.argmin())
    while column:
        choices[column:end] = column
        end, column = column, int(replaced[column])
    return Plan(float(least.min()), tuple(choices.tolist()))


def cost_of(
    staleness: Array,
    choices: Sequence[int],
    retrain_cost: float,
    recall_cost: float = math.inf,
    *,
    same_period: bool = False,
) -> float:
    """A choice of the period's own column is a retrain, and any other change is a recall."""
    total = retrain_cost if len(choices) else 0.0
    for t in range(1, len(choices)):
        before, after = choices[t - 1], choices[t]
        if after != before:
            total += retrain_cost if after == t else recall_cost
        served = after if same_period else before
        if served != t:
            total += staleness[t, served]
    return float(total)


def scpe(cost: float, oracle_cost: float) -> float:
    """Strategy cost percentage error. Beating the oracle, which takes recalls, counts as zero."""
    return 100 * max(0.0, cost - oracle_cost) / oracle_cost


def fit_threshold(staleness: Array, retrain_cost: float, *, same_period: bool = False) -> float:
    """CARA-T: the best τ for retraining when a period's staleness exceeds it."""
    return _fit(staleness, staleness, retrain_cost, same_period)


def fit_cumulative(staleness: Array, retrain_cost: float, *, same_period: bool = False) -> float:
    """CARA-CT: the best τ for retraining when the staleness since the last retrain exceeds it."""
    return _fit(np.tril(staleness, -1).cumsum(axis=0), staleness, retrain_cost, same_period)


def fit_period(staleness: Array, retrain_cost: float, *, same_period: bool = False) -> int:
    """CARA-P: the best number of periods between retrains. T means that none paid."""
    periods = np.arange(len(staleness))
    ages = periods[:, None] - periods
    costs = _costs(ages, periods, staleness, retrain_cost, same_period)
    return _last_least(costs) + 1


def _fit(signal: Array, staleness: Array, retrain_cost: float, same_period: bool) -> float:
    # Cost is a step function of τ, so trying the observed values is exact.
    observed = np.unique(signal[np.tri(len(signal), k=-1, dtype=bool)])
    if not len(observed):
        return math.inf
    thresholds = np.r_[-np.inf, observed]
    return float(
        thresholds[_last_least(_costs(signal, thresholds, staleness, retrain_cost, same_period))]
    )


def _costs(
    signal: Array, thresholds: Array, staleness: Array, retrain_cost: float, same_period: bool
) -> Array:
    """For each threshold, the cost of retraining whenever the signal exceeds it."""
    serving = np.zeros(len(thresholds), int)
    costs = np.zeros(len(thresholds))
    for t in range(1, len(staleness)):
        retrains, stale = signal[t, serving] > thresholds, staleness[t, serving]
        costs += np.where(retrains, retrain_cost + (0 if same_period else stale), stale)
        serving[retrains] = t
    return costs


def _last_least(costs: Array) -> int:
    """Ties are many, and the one that retrains least readily does best on later periods."""
    return int(np.flatnonzero(np.isclose(costs, costs.min(), rtol=1e-9, atol=0))[-1])
