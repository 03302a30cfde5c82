import dataclasses
import math

import numpy as np
import pytest

from siftline_central.decisions import cara
from siftline_central.decisions.auto_policy import going_rate
from siftline_central.decisions.policies import (
    BUILT_IN,
    Cumulative,
    Keep,
    Periodic,
    Policy,
    Recall,
    Retrain,
    Schedule,
    Situation,
    Threshold,
)

PRICE = 40
AUTO = BUILT_IN["auto"]
PERIODS = np.arange(60)

every_policy = pytest.mark.parametrize("policy", BUILT_IN.values(), ids=BUILT_IN)
cost_aware = pytest.mark.parametrize("name", ["auto", "cara-t", "cara-ct", "cara-p"])


def situation(columns, serving=0, since=0, **changes):
    """`columns` gives each model's staleness, from the period after its training."""
    periods = max(column + len(costs) for column, costs in columns.items()) + 1
    staleness = np.full((periods, periods), np.nan)
    for column, costs in columns.items():
        staleness[column : column + len(costs) + 1, column] = [0, *costs]
    staleness[-1, -1] = np.nan
    plain = Situation(staleness, serving, since, PRICE, math.inf, drifted=False)
    return dataclasses.replace(plain, **changes)


def live(policy, conditions, *, noise=0.0, seed=0, recall_cost=math.inf):
    """A model's staleness is how far conditions are from those that it was trained in."""
    rng = np.random.default_rng(seed)
    truth = np.abs(conditions[:, None] - conditions).astype(float)
    seen = np.full_like(truth, np.nan)
    seen[0, 0] = 0
    trained, since, choices = [0], 0, [0]
    for t in range(1, len(truth)):
        serving = choices[-1]
        known = sorted({serving, *trained[-4:]})
        seen[t, known] = truth[t, known] + rng.normal(0, noise, len(known))
        now = Situation(seen[: t + 1, : t + 1], serving, since, PRICE, recall_cost, False)
        match policy.decide(now):
            case Retrain():
                serving = since = t
                trained.append(t)
                seen[t, t] = 0
            case Recall(column):
                serving, since = column, t
        choices.append(serving)
    plan = cara.Plan(cara.cost_of(truth, choices, PRICE, recall_cost), tuple(choices))
    return plan, cara.oracle(truth, PRICE)


@every_policy
def test_a_policy_keeps_the_model_when_nothing_is_known(policy):
    assert isinstance(policy, Policy)
    for periods in (1, 5):
        unknown = np.full((periods, periods), np.nan)
        assert isinstance(policy.decide(Situation(unknown, 0, 0, PRICE, 4, False)), Keep)


@every_policy
@pytest.mark.filterwarnings("error")
def test_any_history_gets_a_repeatable_and_possible_decision_with_a_reason(policy):
    rng = np.random.default_rng(0)
    for _ in range(150):
        periods = int(rng.integers(2, 20))
        staleness = rng.normal(rng.choice([-20, 0, 50]), 30, (periods, periods))
        staleness[(rng.random(staleness.shape) < rng.random()) | (np.tri(periods) == 0)] = np.nan
        staleness[-1, -1] = np.nan
        staleness.flags.writeable = False
        serving = int(rng.integers(periods - 1))
        now = Situation(
            staleness,
            serving,
            since=int(rng.integers(serving, periods)),
            retrain_cost=float(rng.choice([0, PRICE, 1e9])),
            recall_cost=float(rng.choice([0, 4, math.inf])),
            drifted=bool(rng.integers(2)),
            same_period=bool(rng.integers(2)),
        )
        decision = policy.decide(now)
        assert decision == policy.decide(now)
        assert decision.reason
        assert not {"nan", "inf", "-inf"} & set(decision.reason.split())
        if isinstance(decision, Recall):
            assert decision.column != serving
            assert np.isfinite([now.recall_cost, staleness[-1, decision.column]]).all()


@cost_aware
@pytest.mark.parametrize("noise", [0.3 * PRICE, PRICE])
def test_noise_on_a_still_stream_seldom_brings_a_retrain(name, noise):
    plans = [live(BUILT_IN[name], 0 * PERIODS, noise=noise, seed=seed)[0] for seed in range(4)]
    assert sum(len(plan.retrains) for plan in plans) <= 6  # in 240 periods


@cost_aware
def test_gradual_drift_is_followed_from_the_first_day(name):
    plan, best = live(BUILT_IN[name], 2 * PERIODS, noise=0.3 * PRICE)
    assert plan.cost < 1.5 * best.cost


def test_the_plain_rules_retrain_only_past_their_limits():
    now = situation({0: [9, 9, 9], 2: [1, 5, 2]}, serving=2, since=2)
    for keeps, retrains in [
        (Threshold(2), Threshold(1.9)),
        (Cumulative(8), Cumulative(7.9)),
        (Periodic(4), Periodic(3)),
        (Schedule(3), Schedule(5)),
    ]:
        assert isinstance(keeps.decide(now), Keep)
        assert isinstance(retrains.decide(now), Retrain)
    assert Cumulative(40).decide(now).reason == (
        "keeping it has cost 8 mistakes so far, and a retrain is due above 40 mistakes"
    )


def test_only_on_drift_takes_an_alarm_as_proof():
    alarmed = situation({0: [0, 0, 0]}, drifted=True)
    retraining = [name for name, p in BUILT_IN.items() if isinstance(p.decide(alarmed), Retrain)]
    assert retraining == ["on-drift"]
    assert isinstance(BUILT_IN["on-drift"].decide(situation({0: [500]})), Keep)


@pytest.mark.parametrize(
    ("name", "rule"),
    [("cara-t", Threshold(50)), ("cara-ct", Cumulative(50)), ("cara-p", Schedule(2))],
)
def test_cara_fits_on_the_offline_prefix_alone(name, rule):
    # The best plan for the prefix retrains once, in its third period.
    prefix = {0: [10, 60, 70], 1: [50, 60], 2: [10]}
    for later in (0, 999):
        now = situation(prefix | {4: [later] * 3}, 4, 4, offline=4, same_period=True)
        assert BUILT_IN[name].fitted(now) == rule
        assert BUILT_IN[name].decide(now) == rule.decide(now)


def test_the_going_rate_ends_each_life_at_its_best_time():
    # The first is best replaced after two periods, and the second is not yet due.
    now = situation({0: [0, 2, 30, 90], 4: [0, 3]}, serving=4, since=4)
    assert going_rate(now) == pytest.approx((2 + PRICE + 3) / 4)
    # As published, a retrain in the third period also spares that period's staleness.
    published = dataclasses.replace(now, same_period=True)
    assert going_rate(published) == pytest.approx((2 + PRICE + 3) / 5)


def test_models_from_before_the_window_do_not_raise_the_going_rate():
    now = situation({0: [200] * 11, 1: [1] * 10}, serving=1, since=1)
    now.staleness[0, 0] = now.staleness[1, 1] = np.nan
    assert going_rate(now) == 1


def test_auto_retrains_once_for_a_sudden_change():
    plan, _ = live(AUTO, 30 * (PERIODS >= 20))
    assert plan.retrains == (20,)


def test_auto_replaces_a_first_model_that_was_always_a_little_stale():
    assert isinstance(AUTO.decide(situation({0: [2] * 20})), Keep)
    assert isinstance(AUTO.decide(situation({0: [2] * 40})), Retrain)


def test_auto_bears_staleness_that_a_retrain_did_not_cure():
    assert isinstance(AUTO.decide(situation({0: [2] * 30, 30: [2] * 60}, 30, 30)), Keep)


def test_auto_keeps_a_model_that_has_recovered():
    decision = AUTO.decide(situation({0: [0] * 30 + [300, 0]}))
    assert decision == Keep(decision.reason)
    assert "recovered" in decision.reason


def test_an_alarm_lowers_the_evidence_that_auto_needs():
    # The noise is 10, so the limit on the excess falls from 10 + 25 to 10 + 15.
    history = {0: [10, -10] * 20 + [30]}
    assert isinstance(AUTO.decide(situation(history)), Keep)
    assert isinstance(AUTO.decide(situation(history, drifted=True)), Retrain)


def test_auto_recalls_when_conditions_return_and_so_beats_the_oracle():
    plan, best = live(AUTO, 50 * (PERIODS // 10 % 2), recall_cost=4)
    assert plan.choices == tuple(10 * (PERIODS // 10 % 2))
    assert plan.cost == 2 * PRICE + 5 * 50 + 4 * 4
    assert plan.cost < best.cost


@pytest.mark.parametrize(
    ("earlier", "recall_cost", "kind"),
    [(0, 4, Recall), (70, 4, Retrain), (0, PRICE, Retrain), (0, math.inf, Retrain)],
)
def test_auto_recalls_only_a_sound_model_and_only_if_that_is_cheaper(earlier, recall_cost, kind):
    history = {0: [0] * 19 + [100] * 20 + [earlier], 20: [0] * 19 + [100]}
    assert isinstance(AUTO.decide(situation(history, 20, 20, recall_cost=recall_cost)), kind)
