import itertools
import math

import numpy as np
import pytest

from siftline_central.decisions import cara
from siftline_central.decisions.staleness import completed, noise

NAN = math.nan
SMALL = np.array([[0, NAN, NAN, NAN], [1, 0, NAN, NAN], [6, 4, 0, NAN], [7, 5, 1, 0]])

both_timings = pytest.mark.parametrize("same_period", [True, False])
seeds = pytest.mark.parametrize("seed", range(5))


def drawn(seed, periods=8):
    """Whole numbers, some negative, so that ties occur."""
    staleness = np.random.default_rng(seed).integers(-2, 8, (periods, periods)).astype(float)
    staleness[np.triu_indices(periods)] = NAN
    np.fill_diagonal(staleness, 0)
    return staleness


def cost_of_rule(staleness, price, same_period, retrains):
    total, serving = price, 0
    for t in range(1, len(staleness)):
        if retrains(t, serving):
            total += price + (0 if same_period else staleness[t, serving])
            serving = t
        else:
            total += staleness[t, serving]
    return total


@pytest.mark.parametrize(
    ("choices", "published", "live"),
    [
        ([0, 0, 0, 0], 3 + 1 + 6 + 7, 3 + 1 + 6 + 7),
        ([0, 0, 2, 2], 3 + 1 + 3 + 1, 3 + 1 + 6 + 3 + 1),
        ([0, 1, 1, 0], 3 + 3 + 4 + 0.5 + 7, 3 + 1 + 3 + 4 + 5 + 0.5),
    ],
)
def test_a_plan_pays_for_its_models_recalls_and_staleness(choices, published, live):
    assert cara.cost_of(SMALL, choices, 3, 0.5, same_period=True) == published
    assert cara.cost_of(SMALL, choices, 3, 0.5) == live


def test_the_live_oracle_retrains_before_the_staleness_comes():
    assert cara.oracle(SMALL, 3, same_period=True) == cara.Plan(8, (0, 0, 2, 2))
    staleness = np.array([[0, NAN, NAN], [1, 0, NAN], [9, 0, 0]])
    assert cara.oracle(staleness, 3) == cara.Plan(7, (0, 1, 1))


def test_the_oracle_needs_no_history():
    assert cara.oracle(np.zeros((0, 0)), 3) == cara.Plan(0, ())
    assert cara.oracle(np.full((1, 1), NAN), 3) == cara.Plan(3, (0,))


@seeds
@both_timings
def test_the_oracle_is_the_cheapest_of_all_plans(seed, same_period):
    staleness = drawn(seed)
    least = min(
        cost_of_rule(staleness, 4, same_period, lambda t, _, at=at: at[t - 1])
        for at in itertools.product([False, True], repeat=7)
    )
    plan = cara.oracle(staleness, 4, same_period=same_period)
    assert plan.cost == least
    assert cara.cost_of(staleness, plan.choices, 4, same_period=same_period) == least
    assert cost_of_rule(staleness, 4, same_period, lambda t, _: t in plan.retrains) == least


@seeds
@both_timings
@pytest.mark.parametrize("price", [0.5, 4, 100])
@pytest.mark.parametrize(
    ("fit", "retrains"),
    [
        (cara.fit_threshold, lambda staleness, t, p, limit: staleness[t, p] > limit),
        (cara.fit_cumulative, lambda staleness, t, p, limit: staleness[p : t + 1, p].sum() > limit),
        (cara.fit_period, lambda staleness, t, p, limit: t - p >= limit),
    ],
)
def test_no_parameter_beats_the_fitted_one(seed, same_period, price, fit, retrains):
    staleness = drawn(seed)

    def cost(limit):
        return cost_of_rule(
            staleness, price, same_period, lambda t, p: retrains(staleness, t, p, limit)
        )

    assert cost(fit(staleness, price, same_period=same_period)) == min(map(cost, range(-15, 50)))


def test_of_equal_thresholds_the_highest_is_fitted():
    # 1, 4 and 5 all retrain once, in the third period.
    assert cara.fit_threshold(SMALL, 3, same_period=True) == 5


def test_scpe_is_the_excess_over_the_oracle_in_percent():
    assert cara.scpe(150, 120) == 25
    assert cara.scpe(100, 120) == 0


def test_drift_adds_up_across_a_retrain():
    staleness = np.full((5, 5), NAN)
    staleness[1:3, 0] = 1, 3
    staleness[3:, 2] = 2, 6
    drift = np.array([0, 1, 3, 5, 9])
    assert np.array_equal(completed(staleness), np.tril(drift[:, None] - drift))


def test_completion_keeps_what_was_measured_and_does_not_spread_its_noise():
    staleness = np.full((5, 5), NAN)
    staleness[1:, 0] = 4, -4, 2, -2
    filled = completed(staleness)
    assert filled[:, 0].tolist() == [0, 4, -4, 2, -2]
    assert not filled[:, 1:].any()


@pytest.mark.parametrize("offset", [0, -50])
def test_noise_is_measured_whatever_the_offset(offset):
    staleness = np.full((400, 400), NAN)
    staleness[1:, 0] = np.random.default_rng(0).normal(offset, 5, 399)
    assert noise(staleness, 10) == pytest.approx(5, rel=0.15)
