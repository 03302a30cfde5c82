"""Real trials, in this process."""

import dataclasses
import itertools
import math

import numpy as np
import pytest

from siftline_central.training.learners import learner_for
from siftline_central.tuning.records import Choice
from siftline_central.tuning.trials import Order, measure, run_trial
from siftline_common.learning.course import Course, Synopsis
from siftline_common.metric import Metric
from tests.recipes import recipe
from tests.tuning_rigs import ground

GROUND = ground(pooled=400, checked=100, overhead_s=50.0)
CHOICE = Choice(320, 8, "dense", 1, 8)  # 40 steps


def trial(on=GROUND, choice=CHOICE, start=None, **limits):
    """Each look at the clock takes a second."""
    return run_trial(on, start or recipe(), Order(choice, 0, **limits), itertools.count().__next__)


def judged(targets, counts=None, metric=None):
    targets = np.array(targets)
    check = Synopsis(np.zeros((len(targets), 2), np.float32), targets, np.arange(len(targets)))
    counts = np.ones(len(targets)) if counts is None else np.array(counts, float)
    return dataclasses.replace(
        GROUND, check=check, check_weights=counts, metric=metric or GROUND.metric
    )


def test_a_trial_gives_what_a_training_of_its_recipe_gives():
    done, applied = trial(), CHOICE.apply(recipe())
    course = Course.drawn(GROUND.pool, applied.synopsis, 0)
    learnt = learner_for(applied).learn(course, GROUND.schema, seed=0, weights=None)
    assert (done.state, done.steps, done.warm, done.overhead_s) == ("done", 40, False, 50)
    assert (done.accuracy, done.loss) == measure(GROUND, learnt.probabilities(GROUND.check.inputs))
    assert 50 < done.seconds < 50 + done.wall_s

    serving = dataclasses.replace(GROUND, weights=learnt.weights())
    assert trial(serving).warm
    assert not trial(serving, Choice(320, 1, "dense", 2, 8)).warm


def test_a_recipe_that_converges_is_tried_to_convergence():
    coin = np.random.default_rng(0).integers(2, size=400)  # nothing to learn, so it ends soon
    on = dataclasses.replace(GROUND, pool=dataclasses.replace(GROUND.pool, targets=coin))
    done = trial(on, Choice(400, 1000, "dense", 1, 8, steps="converge"))
    assert done.state == "done"
    assert done.steps < 500  # which a table's training takes when it is planned


def test_a_trial_that_would_take_too_long_stops_early_with_a_projection():
    whole, stopped = trial(), trial(worth_s=52)
    assert (stopped.state, stopped.accuracy) == ("stopped", None)
    assert stopped.reason.startswith("too slow")
    assert stopped.wall_s < whole.wall_s / 2
    assert stopped.seconds == pytest.approx(whole.seconds, abs=2)
    assert trial(worth_s=70).state == "done"


def test_a_trial_that_learns_too_little_stops_at_its_glimpse():
    swapped = dataclasses.replace(GROUND.check, targets=1 - GROUND.check.targets)
    stopped = trial(dataclasses.replace(GROUND, check=swapped), least_glimpse=0.6)
    assert stopped.state == "stopped"
    assert stopped.reason.startswith("too poor")
    assert stopped.glimpse < 0.6
    assert trial(least_glimpse=0.6).state == "done"


def test_a_glimpse_keeps_a_rare_class_and_the_weight_of_each():
    few = judged([0] * 2995 + [1] * 5, counts=[2] * 3000).glimpsed
    assert np.bincount(few.check.targets).tolist() == [251, 5]
    np.testing.assert_allclose(np.bincount(few.check.targets, few.check_weights), [5990, 10])


def test_a_training_that_diverges_or_raises_is_a_failed_trial():
    diverged = trial(start=recipe(learning_rate=1e30))
    assert (diverged.state, diverged.reason) == ("failed", "the training diverged")
    damaged = trial(dataclasses.replace(GROUND, weights=b"damaged"))
    assert damaged.state == "failed"
    assert "weights are damaged" in damaged.reason


def test_a_check_sample_counts_for_as_many_as_it_stands_for():
    accuracy, loss = measure(judged([0, 1], counts=[3, 1]), np.array([[0.8, 0.2], [0.6, 0.4]]))
    assert accuracy == 0.75
    assert loss == pytest.approx(-(3 * math.log(0.8) + math.log(0.4)) / 4)


def test_recall_is_measured_at_the_allowed_false_alarms():
    on = judged([0] * 4 + [1] * 4, metric=Metric("recall", "b", false_alarms=0.25))
    chances = np.array([0.01, 0.02, 0.1, 0.4, 0.05, 0.2, 0.3, 0.45])  # one false alarm: above 0.1
    assert measure(on, np.c_[1 - chances, chances])[0] == 0.75
