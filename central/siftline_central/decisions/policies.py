"""The built-in retraining policies. None keeps state: the situation holds all that they know."""

from collections.abc import Callable
from dataclasses import dataclass

from siftline_central.decisions import cara
from siftline_central.decisions.situation import Decision, Keep, Policy, Recall, Retrain, Situation
from siftline_central.decisions.staleness import completed

__all__ = ["BUILT_IN", "Decision", "Keep", "Policy", "Recall", "Retrain", "Situation", "completed"]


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
    periods: int

    def decide(self, situation: Situation) -> Decision:
        age = situation.now - situation.since
        reason = f"it has served {age} periods, and a retrain is due after {self.periods}"
        return Retrain(reason) if age >= self.periods else Keep(reason)


def _fitted(situation: Situation, fit: Callable[..., float], unfitted: float) -> float:
    history = situation.staleness
    if situation.offline:
        history = history[: situation.offline, : situation.offline]
    elif len(history) < 8:
        return unfitted
    return fit(completed(history), situation.retrain_cost, same_period=situation.same_period)


class CaraThreshold:
    def decide(self, situation: Situation) -> Decision:
        limit = _fitted(situation, cara.fit_threshold, situation.retrain_cost)
        cost = situation.cycle[-1:].sum()
        reason = f"it cost {cost:.0f} mistakes in the last period, and the limit is {limit:.0f}"
        return Retrain(reason) if cost > limit else Keep(reason)


class CaraCumulative:
    def decide(self, situation: Situation) -> Decision:
        limit = _fitted(situation, cara.fit_cumulative, situation.retrain_cost)
        cost = situation.cycle.sum()
        reason = f"keeping it has cost {cost:.0f} mistakes so far, and the limit is {limit:.0f}"
        return Retrain(reason) if cost > limit else Keep(reason)


class CaraPeriodic:
    def decide(self, situation: Situation) -> Decision:
        return Periodic(int(_fitted(situation, cara.fit_period, 8))).decide(situation)


class Auto:
    def decide(self, situation: Situation) -> Decision:
        cost, price = situation.cycle.sum(), situation.retrain_cost
        reason = (
            f"keeping it has cost {cost:.0f} mistakes so far, and a retrain must save {price:.0f}"
        )
        if cost <= price:
            return Keep(reason)
        row = situation.staleness[-1]
        for column in sorted(situation.recallable, key=lambda column: row[column])[:1]:
            if row[column] < row[situation.serving] / 4:
                return Recall(column, f"an earlier release would cost {row[column]:.0f} mistakes")
        return Retrain(reason)


BUILT_IN: dict[str, Policy] = {
    "auto": Auto(),
    "cara-t": CaraThreshold(),
    "cara-ct": CaraCumulative(),
    "cara-p": CaraPeriodic(),
    "on-drift": OnDrift(),
    "never": Never(),
}
