"""Asking the retraining policy, at the end of a period."""

import logging
import math

from siftline_central.config import NEVER, PERIODIC, RetrainingSettings
from siftline_central.decisions.hindsight import matrix_of
from siftline_central.decisions.policies import BUILT_IN
from siftline_central.decisions.situation import Keep, Policy, Recall, Retrain, Situation
from siftline_central.decisions.watch import WINDOW_PERIODS
from siftline_central.store.database import Store
from siftline_central.store.journal import Entry, Kind
from siftline_common.errors import InputError
from siftline_common.plugins import instance_of, load_object

log = logging.getLogger(__name__)
_RECALL_PART = 0.1  # of a retrain's cost


def load_policy(name: str) -> Policy:
    """The periodic one goes by the clock, so between its times it is never."""
    if name in (*BUILT_IN, PERIODIC):
        return BUILT_IN.get(name, BUILT_IN[NEVER])
    found = instance_of(load_object(name), name)
    if not isinstance(found, Policy):
        raise InputError(f"{name} is no policy: it needs a method decide(situation)")
    return found


def consult(policy: Policy, store: Store, settings: RetrainingSettings) -> Entry:
    """A keep, a retrain or a recall, for the period that has just ended."""
    periods, rollout = store.journal.periods(WINDOW_PERIODS), store.history.rollout()
    last = periods[-1]
    matrix = matrix_of(periods, store.history.trained_after())
    situation = Situation(
        matrix.staleness,
        serving=matrix.columns[last.release],
        since=matrix.first_row + max(rollout.cycle - periods[0].number, -1),
        retrain_cost=last.retrain_cost,
        recall_cost=_RECALL_PART * last.retrain_cost if settings.recall else math.inf,
        drifted=rollout.drifted,
        wear=last.wear,
        returning=last.returning and settings.recall,
    )
    try:
        match decision := policy.decide(situation):
            case Keep() | Retrain():
                kind = Kind.KEEP if isinstance(decision, Keep) else Kind.RETRAIN
                return Entry(last.at, kind, last.release, str(decision.reason), last.number)
            case Recall(column, reason) if column in situation.recallable:
                release = next(n for n, each in matrix.columns.items() if each == column)
                return Entry(last.at, Kind.RECALL, release, str(reason), last.number)
        raise ValueError(f"it answered {decision!r}")
    except Exception as error:  # a user's policy may raise anything, and the coordinator goes on
        log.exception("the retraining policy failed")
        reason = f"the policy failed: {type(error).__name__}: {error}"
        return Entry(last.at, Kind.KEEP, last.release, reason, last.number)
