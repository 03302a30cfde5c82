"""The default retraining policy.

Staleness alone says little: a replacement costs κ and then goes stale too. What counts is the
*going rate*, the least cost per period, retrains included, that the models so far could have had.
A model that costs more than that is worth replacing (the optimal rule where staleness only rises).

Staleness also spikes, and is measured with noise. So the excess over the going rate has to add up
to a share of κ, beyond what noise explains, in some run of periods that ends now. The wait also
lets a change settle before a model is trained on it. A recall is judged likewise, on what the
earlier model would have saved.
"""

import math
from dataclasses import dataclass

import numpy as np

from siftline_central.decisions.situation import (
    Decision,
    Keep,
    Recall,
    Retrain,
    Situation,
    mistakes,
)
from siftline_central.decisions.staleness import measured, noise
from siftline_common.schema import Array

_RATE_STEPS = 6  # the iteration is Newton's method, and has settled by then
_SHARE_OF_MARGIN_AFTER_ALARM = 0.6


@dataclass(frozen=True)
class _Run:
    """The latest periods that add up to most beyond their margin for noise."""

    periods: int
    total: float
    margin: float

    @classmethod
    def ending(cls, values: Array, margin_each: float) -> "_Run":
        totals = values[::-1].cumsum()
        margins = margin_each * np.sqrt(np.arange(1, len(values) + 1))
        best = int((totals - margins).argmax())
        return cls(best + 1, float(totals[best]), float(margins[best]))

    def __str__(self) -> str:
        return "the last period" if self.periods == 1 else f"the last {self.periods} periods"


@dataclass(frozen=True)
class Auto:
    """Raising any of these makes changes rarer and later."""

    retrain_share: float = 0.25  # of a retrain's cost, that the excess must reach
    recall_share: float = 0.5  # of a recall's cost, that the earlier model must have saved
    standard_errors: float = 2.5

    def decide(self, situation: Situation) -> Decision:
        cycle, price = situation.cycle, situation.retrain_cost
        if not len(cycle):
            return Keep("its mistakes have not been measured yet")
        rate, deviation = going_rate(situation), noise(situation.staleness, price)
        margin = self.standard_errors * deviation
        if situation.drifted:
            margin *= _SHARE_OF_MARGIN_AFTER_ALARM
        run = _Run.ending(cycle - rate, margin)
        limit = self.retrain_share * price + run.margin
        worn = run.total > limit and cycle[-1] > rate - deviation
        repaid_at_once = situation.same_period and cycle[-1] > price + margin

        columns = situation.recallable
        if worn or repaid_at_once:
            # The choice is now between a recall and a retrain, so the lesser evil will not do.
            columns = [c for c in columns if self._sound(situation, c, run, rate, deviation)]
        recall = self._recall(situation, columns, margin, run if worn else None)
        if recall:
            return recall
        if situation.returning:  # the period in which conditions return shows some of both
            return Keep("an earlier release is catching up, and the next period may recall it")
        if repaid_at_once:
            return Retrain(
                f"keeping it would cost {mistakes(cycle[-1])} in this period alone, "
                f"and a retrain costs {mistakes(price)}"
            )
        cost = (
            f"keeping it has cost {mistakes(max(0, run.total))} above the going rate "
            f"({mistakes(rate)} a period) in {run}"
        )
        if worn:
            return Retrain(f"{cost}, and a retrain is due at {mistakes(limit)}")
        if (worn_away := situation.wear * len(cycle) ** 2 / 2) > price:
            return Retrain(
                f"by what recent retrains gained, keeping it has cost {mistakes(worn_away)}, "
                f"and a retrain costs {mistakes(price)}"
            )
        if run.total > limit:
            return Keep(f"{cost}, but it has recovered")
        return Keep(f"{cost}, and a retrain is due at {mistakes(limit)}")

    def _sound(
        self, situation: Situation, column: int, run: _Run, rate: float, deviation: float
    ) -> bool:
        """Whether an earlier model would have come through the run without being worn itself."""
        costs = _known(situation.staleness[-run.periods :, column])
        if situation.same_period and costs[-1] + situation.recall_cost > situation.retrain_cost:
            return False
        limit = self.retrain_share * situation.retrain_cost + deviation * math.sqrt(len(costs))
        return bool(costs[-1] <= rate or (costs - rate).sum() <= limit)

    def _recall(
        self, situation: Situation, columns: list[int], margin: float, worn: _Run | None
    ) -> Recall | None:
        if situation.recall_cost >= situation.retrain_cost:
            return None
        rows = situation.staleness[situation.since + 1 :]
        offers = []
        for column in columns:
            savings = _known(rows[:, situation.serving] - rows[:, column])
            if not len(savings) or savings[-1] <= 0:
                continue
            if worn:  # the need for a change is proven, and this one is the cheaper
                savings = savings[-worn.periods :]
                run = _Run(len(savings), float(savings.sum()), 0)
            else:
                run = _Run.ending(savings, margin)
            if run.total > self.recall_share * situation.recall_cost + run.margin:
                offers.append((run.total / run.periods, column, run))
        if not offers:
            return None
        _, column, run = max(offers)
        return Recall(
            column,
            f"an earlier release would have saved {mistakes(run.total)} in {run}, "
            f"and recalling it costs {mistakes(situation.recall_cost)}",
        )


def going_rate(situation: Situation) -> float:
    """The least cost per period, had each model been replaced at its best time or not yet.

    Only models that were followed from their training count, and the one that serves.
    """
    staleness, price = situation.staleness, situation.retrain_cost
    known = measured(staleness)
    lives = np.isfinite(staleness.diagonal())
    lives[situation.serving] = True
    lives &= known.any(axis=0)
    if not lives.any():
        return 0.0
    paid = np.where(known[:, lives], staleness[:, lives], 0).cumsum(axis=0)
    ages = known[:, lives].cumsum(axis=0)
    if lives.sum() == 1:
        # One model cannot show that the next would be as stale, so a retrain gets its chance.
        return max(0.0, float(min(paid[-1, 0], price) / ages[-1, 0]))
    # A row for each period after which a life could end, and a last row for not ending it.
    periods = np.vstack([ages + situation.same_period, ages[-1]])
    costs = np.where(periods > 0, np.vstack([paid + price, paid[-1]]), np.inf)
    columns = np.arange(costs.shape[1])
    rate = costs[-1].sum() / periods[-1].sum()
    for _ in range(_RATE_STEPS):
        ends = (costs - rate * periods).argmin(axis=0)
        rate = costs[ends, columns].sum() / periods[ends, columns].sum()
    return max(0.0, float(rate))


def _known(values: Array) -> Array:
    known: Array = values[np.isfinite(values)]
    return known
