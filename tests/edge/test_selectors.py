import math
from pathlib import Path

import numpy as np
import pytest

from siftline_common.errors import InputError
from siftline_common.site_settings import SELECTORS
from siftline_edge.selectors import BUILT_IN, UNKNOWN_CLASS, UNLABELLED, Batch, load_selector
from tests.rigs import mails

EXAMPLE = f"{Path(__file__).parents[2]}/examples/novelty_selector.py:Novelty"
P = [
    [0.90, 0.06, 0.04],  # sure and right
    [0.50, 0.48, 0.02],  # torn and right
    [0.02, 0.95, 0.03],  # sure and wrong
    [0.25, 0.40, 0.35],  # unsure and wrong
]


def batch(labels=(0, 0, 0, 0), probabilities=P, **changes):
    count = len(probabilities)
    fields = {
        "ids": 2**62 + np.arange(count),
        "inputs": np.arange(2 * count).reshape(count, 2),
        "probabilities": np.array(probabilities, np.float32),
        "embeddings": np.eye(count),
        "labels": np.array(labels),
        "classes": ("a", "b", "c"),
        "release": 1,
    }
    return Batch(**fields | changes)


@pytest.mark.parametrize(
    ("name", "order"),
    [
        ("confidence", [3, 1, 0, 2]),
        ("margin", [1, 3, 0, 2]),
        ("entropy", [3, 1, 0, 2]),
        ("wrong-first", [3, 2, 1, 0]),
        ("loss", [2, 3, 1, 0]),
        ("boundary", [1, 3, 0, 2]),
        ("all", [0, 1, 2, 3]),
    ],
)
def test_each_rule_ranks_as_it_is_defined(name, order):
    assert np.argsort(-BUILT_IN[name].score(batch()), kind="stable").tolist() == order


def test_entropy_is_in_nats_and_copes_with_zero():
    scores = BUILT_IN["entropy"].score(batch([0, 0], [[0.5, 0.5, 0], [1, 0, 0]]))
    assert scores == pytest.approx([math.log(2), 0])


@pytest.mark.parametrize("name", SELECTORS)
def test_only_rules_that_need_a_label_hold_back_a_sample_without_one(name):
    scores = BUILT_IN[name].score(batch([0, UNLABELLED, UNKNOWN_CLASS, 2]))
    assert np.isfinite(scores).tolist() == [True, not BUILT_IN[name].needs_labels, True, True]


def test_random_is_uniform_and_gives_a_sample_the_same_draw_again():
    many = batch([0] * 10_000, [P[0]] * 10_000, embeddings=None)
    scores = BUILT_IN["random"].score(many)
    assert np.histogram(scores, 10, (0, 1))[0] == pytest.approx([1000] * 10, abs=120)
    assert (BUILT_IN["random"].score(many) == scores).all()


def test_the_example_keeps_state_and_holds_back_blank_inputs():
    selector = load_selector(EXAMPLE)
    selector.score(batch([0], [P[0]], embeddings=np.array([[0.0, 0.0]])))
    inputs, embeddings = np.array([[7, 7], [0, 0]]), np.array([[9.0, 0.0], [0.0, 0.0]])
    scores = selector.score(batch([0, 0], [P[1], P[1]], inputs=inputs, embeddings=embeddings))
    assert scores[0] == pytest.approx(0.5 * 6)  # the mean of all three embeddings is (3, 0)
    assert np.isnan(scores[1])


def test_the_example_takes_sparse_rows():
    assert np.isfinite(load_selector(EXAMPLE).score(batch(inputs=mails(4).inputs))).all()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("margn", "did you mean 'margin'"),
        ("no_such.py:X", "cannot load"),
        ("math:pi", "no selector"),
    ],
)
def test_a_bad_selector_name_gets_its_cause(name, message):
    with pytest.raises(InputError, match=message):
        load_selector(name)
