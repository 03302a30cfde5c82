from types import SimpleNamespace

import numpy as np
import pytest

from siftline_central.decisions.fidelity import choose_fidelity
from siftline_central.decisions.worth import reason_to_wait
from siftline_common.schema import Images, Schema

LAYOUT = Images((16, 16))
RNG = np.random.default_rng(0)
TARGETS = np.arange(64) % 2


def watching(threshold):
    """A model that asks only whether the first pixel is above `threshold`."""

    def run(inputs):
        return np.where((inputs[:, 0, 0] > threshold)[:, None], [0.02, 0.98], [0.98, 0.02]), None

    return SimpleNamespace(schema=Schema(LAYOUT, ("a", "b")), run=run)


def noise(first_pixels):
    inputs = RNG.integers(0, 256, (64, 16, 16), dtype=np.uint8)
    inputs[:, 0, 0] = np.array(first_pixels)[TARGETS]
    return inputs


def test_the_coarsest_fidelity_is_chosen_where_it_does_no_harm():
    assert choose_fidelity(watching(128), noise([0, 255]), TARGETS, bytes_per_seen=0) == "2 levels"


def test_samples_stay_lossless_where_the_class_lies_in_the_last_bit():
    assert (
        choose_fidelity(watching(100), noise([100, 101]), TARGETS, bytes_per_seen=0) == "lossless"
    )


def test_nothing_is_lost_for_bytes_that_the_fleet_does_not_need():
    assert (
        choose_fidelity(watching(128), noise([0, 255]), TARGETS, bytes_per_seen=200) == "lossless"
    )


@pytest.mark.parametrize(
    ("changes", "waits"), [({}, False), ({"seen_each": 99}, True), ({"age_s": 999}, True)]
)
def test_a_release_goes_once_it_saves_enough_and_its_bytes_are_earned(changes, waits):
    terms = {"gain": 0.01, "size_bytes": 10_000, "seen_each": 100, "age_s": 1000}
    assert (
        bool(reason_to_wait(**terms | changes, min_gain_per_kb=0.1, downlink_bytes_per_s=10))
        == waits
    )
