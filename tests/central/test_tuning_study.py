"""The search, on a made-up trainer and its clock."""

import itertools
import math

import pytest
from msgspec.structs import replace

from siftline_central.tuning.records import Choice, Findings
from tests.tuning_rigs import MadeUp, ground, steps_of, studied, truth

GRID = [
    Choice(6400, epochs, "dense", 1, width)
    for epochs, width in itertools.product(range(1, 61), range(4, 65, 4))
]


def true_score(choice):
    accuracy, seconds = truth(choice)
    return 0.6 * accuracy - 0.4 * math.tanh(seconds / 20 - 1)


@pytest.fixture(scope="module")
def free():
    """A study that may give up any accuracy."""
    return studied(trials=30, max_loss=100)


def test_the_search_ends_near_the_best_score_there_is(free):
    study, findings = free
    assert len(study.trials) == 30
    assert study.trials[0].acquisition == "incumbent"
    assert true_score(findings.top[0].choice) > max(map(true_score, GRID)) - 0.005
    assert findings.improves


def test_every_function_of_the_portfolio_gets_trials(free):
    assert {"lcb", "ei", "pi"} <= {trial.acquisition for trial in free[0].trials}


def test_the_top_three_are_ranked_and_predict_what_a_training_gives(free):
    top = free[1].top
    assert len(top) == 3
    for one, other in itertools.combinations((each.choice for each in top), 2):
        similar = steps_of(one) == pytest.approx(steps_of(other), rel=0.1)
        assert not (similar and one.architecture == other.architecture)
    assert top[0].score >= top[1].score >= top[2].score
    for each in top:
        accuracy, seconds = truth(each.choice)
        assert each.accuracy == pytest.approx(accuracy, abs=0.005)
        assert each.seconds == pytest.approx(seconds, rel=0.1)
        assert each.loss == pytest.approx(3 * (1 - accuracy), rel=0.1)


def test_the_front_runs_from_fast_to_accurate_through_the_best(free):
    findings = free[1]
    assert findings.top[0] in findings.front
    assert findings.front[0].seconds < findings.top[0].seconds < findings.front[-1].seconds
    assert findings.front[-1].accuracy >= findings.incumbent.accuracy


def test_the_last_trials_repeat_the_leaders(free):
    study, findings = free
    assert study.trials[-1].acquisition == "repeat"
    repeated = {trial.choice for trial in study.trials if trial.acquisition == "repeat"}
    assert repeated & {each.choice for each in findings.top}


def test_the_seed_decides_the_orders():
    first, again, other = (studied(trials=5, seed=seed)[0].trials for seed in (0, 0, 1))
    assert first == again != other


def test_no_candidate_gives_up_more_accuracy_than_is_allowed(free):
    study, findings = studied(max_loss=0.5)
    best = max(truth(trial.choice)[0] for trial in study.trials)
    assert truth(free[1].top[0].choice)[0] < best - 0.02  # Score alone would
    assert findings.top
    assert all(truth(each.choice)[0] > best - 0.005 - 0.002 for each in findings.top)  # and noise


def test_a_users_score_steers_the_search(tmp_path):
    (tmp_path / "own.py").write_text("def score(a, seconds):\n    return -abs(seconds - 10)\n")
    _, findings = studied(score=f"{tmp_path}/own.py:score", max_loss=100)
    assert truth(findings.top[0].choice)[1] == pytest.approx(10, rel=0.1)


@pytest.mark.parametrize("seed", range(3))
def test_luck_alone_does_not_unseat_the_incumbent(seed):
    assert not studied(MadeUp(lambda choice: (0.9, 2.0)), seed=seed, trials=12)[1].improves


def test_the_study_plans_its_trials_to_fit_the_budget():
    runner = MadeUp()
    study, _ = studied(runner, budget="100s", trials=500)
    assert 85 < runner.spent_s < 103  # a real runner would also cut the last one short
    assert runner.orders[0].left_s == 100
    assert 3 < len(study.trials) < 500


def test_orders_say_when_a_trial_is_hopeless_or_has_run_away():
    runner = MadeUp()
    studied(runner, trials=12)
    incumbent, *rest = runner.orders
    assert (incumbent.worth_s, incumbent.least_glimpse) == (None, None)
    late = [order for order in rest[4:] if order.acquisition != "repeat"]
    assert all(0.5 < order.least_glimpse < 0.95 for order in late)
    assert any(order.worth_s for order in late)
    assert all(truth(order.choice)[1] < order.limit_s < math.inf for order in runner.orders)


def test_a_resumed_study_goes_on_where_it_was(free):
    before, runner = free[0].trials[:20], MadeUp()
    study, findings = studied(runner, done=before, trials=30, max_loss=100)
    assert study.trials[:20] == before
    assert len(runner.orders) == 10
    fresh = {order.choice for order in runner.orders if order.acquisition != "repeat"}
    assert fresh
    assert not fresh & {trial.choice for trial in before}
    assert findings.top[0].score == pytest.approx(free[1].top[0].score, abs=0.005)


def test_a_study_that_resumes_with_another_overhead_still_predicts_time(free):
    on = ground(overhead_s=5.0)
    _, findings = studied(on=on, done=free[0].trials, trials=30, max_loss=100)
    for each in findings.top:
        assert each.seconds - 5 == pytest.approx(truth(each.choice)[1], rel=0.1)


def test_the_last_study_gives_the_next_a_head_start(free):
    def shortfall(earlier):
        found = (studied(trials=3, max_loss=100, seed=s, earlier=earlier)[1] for s in range(4))
        return sum(free[1].top[0].score - true_score(each.top[0].choice) for each in found)

    assert shortfall(free[0].trials) < shortfall(()) / 3


def test_an_earlier_trial_is_never_a_candidate_untried(free):
    flattering = [replace(trial, accuracy=0.999) for trial in free[0].trials]
    study, findings = studied(trials=6, earlier=flattering)
    assert {each.choice for each in findings.front} <= {trial.choice for trial in study.trials}
    assert findings.top[0].accuracy == pytest.approx(truth(findings.top[0].choice)[0], abs=0.01)


def test_the_search_learns_to_avoid_choices_that_fail():
    runner = MadeUp(lambda choice: None if choice.depth == 1 else truth(choice))
    study, findings = studied(runner, trials=30, max_loss=100)
    assert 0 < sum(trial.state == "failed" for trial in study.trials) < 15  # the best all fail
    assert true_score(findings.top[0].choice) > max(map(true_score, GRID)) - 0.01


def test_any_candidate_improves_on_an_incumbent_that_fails():
    runner = MadeUp(lambda choice: None if steps_of(choice) >= 2000 else truth(choice))
    _, findings = studied(runner, trials=4)
    assert (findings.incumbent, findings.improves) == (None, True)


def test_an_incumbent_that_outlasted_the_budget_is_not_unseated_unseen(free):
    unfinished = replace(free[0].trials[0], state="stopped", accuracy=None, loss=None, seconds=None)
    _, findings = studied(done=[unfinished], trials=4)
    assert findings.top
    assert not findings.improves


def test_a_study_whose_every_trial_fails_gives_up_early():
    study, findings = studied(MadeUp(lambda choice: None), trials=100)
    assert (len(study.trials), findings) == (8, Findings())


def test_ranges_that_allow_one_choice_end_the_study_early():
    study, _ = studied(synopsis="3200", epochs="4", depth="2", width="16")
    assert len({trial.choice for trial in study.trials}) == 2  # with the incumbent
    assert len(study.trials) <= 6


def test_trials_that_run_at_once_are_of_different_choices():
    runner = MadeUp(slots=4)
    _, findings = studied(runner, trials=30, max_loss=100)
    fresh = [order.choice for order in runner.orders if order.acquisition != "repeat"]
    assert runner.most_at_once == 4
    assert len(set(fresh)) == len(fresh)
    assert true_score(findings.top[0].choice) > max(map(true_score, GRID)) - 0.01
