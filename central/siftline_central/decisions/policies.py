"""The built-in retraining policies. None keeps state: the situation holds all that they know."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

from siftline_central.decisions import cara
from siftline_central.decisions.auto_policy import Auto
from siftline_central.decisions.situation import (
    Decision,
    Keep,
    Policy,
    Recall,
    Retrain,
    Situation,
    mistakes,
)
from siftline_central.decisions.staleness import completed, noise
from siftline_common.schema import Array

__all__ = ["BUILT_IN", "Decision", "Keep", "Policy", "Recall", "Retrain", "Situation", "completed"]

_STANDARD_ERRORS = 3


class Never:
    def decide(self, situation: Situation) -> Decision:
        return Keep("the policy is never to retrain")


class OnDrift:
    def decide(self, situation: Situation) -> Decision:
        if situation.drifted:
            return Retrain("a drift alarm rose since this model began to serve")
        return Keep("no drift alarm has risen since this model began to serve")


@dataclass(frozen=True)
class Periodic:
    periods: float

    def decide(self, situation: Situation) -> Decision:
        if math.isinf(self.periods):
            return Keep("no retrain so far would have saved the mistakes that it costs")
        age = situation.now - situation.since
        reason = f"its age in periods is {age}, and a retrain is due at {self.periods:g}"
        return Retrain(reason) if age >= self.periods else Keep(reason)


@dataclass(frozen=True)
class Schedule:
    """Retrains in the rows that are multiples of `periods`, so it needs a window that stays put."""

    periods: int

    def decide(self, situation: Situation) -> Decision:
        reason = f"this is period {situation.now}, and a retrain is due every {self.periods}"
        due = situation.now > situation.since and situation.now % self.periods == 0
        return Retrain(reason) if due else Keep(reason)


@dataclass(frozen=True)
class Threshold:
    limit: float

    def decide(self, situation: Situation) -> Decision:
        return _against(self.limit, situation.cycle[-1:], "in the last period")


@dataclass(frozen=True)
class Cumulative:
    limit: float

    def decide(self, situation: Situation) -> Decision:
        return _against(self.limit, situation.cycle, "so far")


def _against(limit: float, costs: Array, when: str) -> Decision:
    if not len(costs):
        return Keep("its mistakes have not been measured yet")
    cost = float(costs.sum())
    due = f"above {mistakes(limit)}" if limit > -math.inf else "in every period"
    reason = f"keeping it has cost {mistakes(cost)} {when}, and a retrain is due {due}"
    return Retrain(reason) if cost > limit else Keep(reason)


class Cara(ABC):
    """A rule with one parameter, fitted on the offline prefix, or live on the whole history."""

    def decide(self, situation: Situation) -> Decision:
        return self.fitted(situation).decide(situation)

    def fitted(self, situation: Situation) -> Policy:
        if situation.offline:
            prefix = situation.staleness[: situation.offline, : situation.offline]
            return self._rule(situation, completed(prefix), -math.inf)
        history, price = completed(situation.staleness), situation.retrain_cost
        margin = _STANDARD_ERRORS * noise(situation.staleness, price)
        # Until a retrain would clearly have paid, a fit only learns the highest value seen.
        best = cara.oracle(history, price, same_period=situation.same_period)
        saving = price + history[:, 0].sum() - best.cost
        informative = saving > margin * math.sqrt(len(history))
        return self._rule(situation, history if informative else None, margin)

    @abstractmethod
    def _rule(self, situation: Situation, history: Array | None, margin: float) -> Policy:
        """`margin` is what noise may add to one period's staleness. No limit is set below it."""


class CaraThreshold(Cara):
    def _rule(self, situation: Situation, history: Array | None, margin: float) -> Policy:
        limit = situation.retrain_cost
        if history is not None:
            limit = cara.fit_threshold(history, limit, same_period=situation.same_period)
        return Threshold(max(limit, margin))


class CaraCumulative(Cara):
    def _rule(self, situation: Situation, history: Array | None, margin: float) -> Policy:
        limit = situation.retrain_cost
        if history is not None:
            limit = cara.fit_cumulative(history, limit, same_period=situation.same_period)
        return Cumulative(max(limit, margin * math.sqrt(max(1, len(situation.cycle)))))


class CaraPeriodic(Cara):
    def _rule(self, situation: Situation, history: Array | None, margin: float) -> Policy:
        if history is None:
            return Periodic(math.inf)
        price = situation.retrain_cost
        periods = cara.fit_period(history, price, same_period=situation.same_period)
        # The fit also chose a phase, which only a fixed first row can preserve.
        return Schedule(periods) if situation.offline else Periodic(periods)


BUILT_IN: dict[str, Policy] = {
    "auto": Auto(),
    "cara-t": CaraThreshold(),
    "cara-ct": CaraCumulative(),
    "cara-p": CaraPeriodic(),
    "on-drift": OnDrift(),
    "never": Never(),
}
