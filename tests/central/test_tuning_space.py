"""The tuner's settings, its Score, and the choices that it may try."""

import re

import numpy as np
import pytest
from scipy.stats import norm

from siftline_central.tuning.acquisition import Hedge, promise
from siftline_central.tuning.records import Candidate, Choice
from siftline_central.tuning.score import score_for
from siftline_central.tuning.settings import TuningSettings
from siftline_central.tuning.space import WARM, Space
from siftline_central.tuning.study import pareto_front
from siftline_common.errors import InputError
from siftline_common.learning.shapes import design_for
from siftline_common.schema import Clips, Images, Sequences
from tests.recipes import recipe
from tests.tuning_rigs import TABLE, USUAL, ground, steps_of


def choices(layout=TABLE, start=USUAL, pooled=1000, **settings):
    space = Space(ground(layout, pooled=pooled, checked=2), start, TuningSettings(**settings))
    rng = np.random.default_rng(0)
    drawn = space.sample(rng, 200)
    points = np.r_[drawn, space.near(rng, drawn, 200), space.serving(rng, 20)]
    return [space.choice(point) for point in points]


def span(choices, name):
    values = [getattr(choice, name) for choice in choices]
    return min(values), max(values)


def test_score_gives_the_published_check_value():
    score = score_for(TuningSettings(accuracy_weight=0.6, target_latency="10s"))
    assert score(np.array(0.6098), np.array(8.41957)) == pytest.approx(0.4286, abs=5e-5)


def own_score(tmp_path, body):
    (tmp_path / "own.py").write_text(f"def score(accuracy, seconds):\n    return {body}\n")
    return score_for(TuningSettings(score=f"{tmp_path}/own.py:score"))


def test_a_users_score_takes_plain_floats(tmp_path):
    score = own_score(tmp_path, "accuracy if seconds < 60 else -1")
    assert score(np.array([0.5, 0.9]), np.array([1.0, 61.0])).tolist() == [0.5, -1]


@pytest.mark.parametrize(
    ("body", "fault"),
    [("1 / 0", "raised ZeroDivisionError"), ("float('nan')", "gave nan"), ("None", "TypeError")],
)
def test_a_faulty_score_is_refused_before_any_trial(tmp_path, body, fault):
    with pytest.raises(InputError, match=rf"tuning\.score: .*{fault}"):
        own_score(tmp_path, body)


@pytest.mark.parametrize(
    ("key", "value", "advice"),
    [
        ("epochs", "9..3", "runs backwards"),
        ("epochs", "0..3", "not a range within 1.."),
        ("epochs", "1..2..3", "not a range"),
        ("epochs", "1%..3%", "not a range"),
        ("depth", "1.5..3", "not a range"),
        ("synopsis", "1%..200%", '"1%..20%"'),
        ("keep", "nan", "not a range"),
        ("families", "conv, lsmt", "lstm"),
        ("poolings", "", "unknown"),
        ("budget", "0s", "above zero"),
        ("score", "accuracy", "file.py:object"),
    ],
)
def test_a_bad_setting_is_named_with_advice(key, value, advice):
    with pytest.raises(InputError, match=f"{key}.*{re.escape(advice)}"):
        TuningSettings(**{key: value})


def test_choices_fill_the_operators_ranges_and_stay_inside():
    ranges = {"epochs": "2..9", "depth": "2..3", "width": "6..18", "keep": "0.5..0.75"}
    found = choices(
        Sequences((64, 1)), synopsis="10%..50%", families="gru rnn", fewest_steps=1, **ranges
    )
    assert span(found, "size") == (100, 500)
    assert [span(found, name) for name in ranges] == [(2, 9), (2, 3), (6, 18), (0.5, 0.75)]
    assert {(each.family, each.reduction) for each in found} == {
        ("gru", "spectrum"),
        ("rnn", "spectrum"),
    }


def test_a_synopsis_is_no_larger_than_the_store():
    assert span(choices(pooled=50), "size") == (50, 50)


def test_no_choice_takes_too_few_steps_unless_the_ranges_force_it():
    assert min(map(steps_of, choices(fewest_steps=150))) == 150
    forced = choices(fewest_steps=150, epochs="1..2", synopsis="100..300")
    assert {(each.size, each.epochs) for each in forced} == {(300, 2)}


@pytest.mark.parametrize(
    "layout", [TABLE, Images((28, 28)), Sequences((64, 2)), Clips((4, 24, 24, 1))], ids=str
)
def test_a_choice_deploys_the_network_that_it_describes(layout):
    for choice in choices(layout, pooled=10, depth="0..4"):
        applied = choice.apply(USUAL)
        design = design_for(applied, layout)
        assert (design.family, design.depth, design.reduction) == (
            choice.family,
            choice.depth,
            choice.reduction,
        )
        assert (applied.synopsis.size, applied.training.steps) == (choice.size, steps_of(choice))


def test_the_incumbent_trains_as_the_recipe_does():
    start = recipe(epochs=7, steps="auto", name="dense", depth=3, width=10)
    assert Space(ground(), start, TuningSettings()).incumbent.apply(start) == start


def test_the_layers_of_a_users_own_model_are_left_alone():
    start = recipe(name="net.py:Net")
    found = choices(start=start)
    assert {each.apply(start).model for each in found} == {start.model}
    assert len({each.epochs for each in found}) > 5


def test_only_the_serving_architecture_starts_from_its_weights():
    space = Space(ground(weights=b"some"), recipe(width=10), TuningSettings())
    rng = np.random.default_rng(0)
    points = np.r_[space.serving(rng, 5), space.sample(rng, 20)]
    assert points[:, WARM].tolist() == [1] * 5 + [0] * 20


def test_the_acquisition_functions_follow_their_definitions():
    mean, spread = np.array([0.9, 1.0, 1.3]), np.array([0.5, 0.1, 0.2])
    bound, expected, chance = promise(mean, spread, best=1.0, margin=0.05)
    np.testing.assert_allclose(bound, mean + 1.96 * spread - 1, atol=1e-5)
    gains = [norm(m, s).expect(lambda x: x - 1, lb=1) for m, s in zip(mean, spread, strict=True)]
    np.testing.assert_allclose(expected, gains, atol=1e-6)
    np.testing.assert_allclose(chance, norm.sf(1.05, mean, spread))


def test_the_hedge_leans_to_the_function_whose_nominees_do_well_in_any_units():
    hedge, scaled = Hedge(), Hedge()
    np.testing.assert_allclose(hedge.chances(), 1 / 3)
    hedge.reward(np.array([0.1, 0.3, 0.2]))
    scaled.reward(np.array([100, 300, 200]))
    np.testing.assert_allclose(hedge.chances(), np.exp([0, 2, 1]) / np.exp([0, 2, 1]).sum())
    np.testing.assert_allclose(scaled.chances(), hedge.chances())


def test_the_front_holds_what_nothing_else_matches_in_both_accuracy_and_time():
    pairs = [(0.9, 5), (0.8, 1), (0.85, 6), (0.7, 1), (0.95, 9), (0.9, 7)]
    front = pareto_front([Candidate(Choice(2, 1), a, 0, s, 0) for a, s in pairs])
    assert [(each.accuracy, each.seconds) for each in front] == [(0.8, 1), (0.9, 5), (0.95, 9)]
