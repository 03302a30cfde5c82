import dataclasses
from collections import Counter

import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.svm import SVC

from siftline_sim import cameras
from siftline_sim.cameras import demo_frames


@pytest.fixture(scope="module")
def frames():
    return demo_frames(frames_per_site=400)


def test_frames_are_24_by_24_bytes_of_all_ten_digits(frames):
    for x, y, count in (
        (frames.initial_x, frames.initial_y, 300),
        (frames.stream_x, frames.stream_y, 1200),
        (frames.test_x, frames.test_y, 3000),
    ):
        assert (x.shape, x.dtype, y.shape) == ((count, 24, 24), np.uint8, (count,))
        assert set(y) == set(range(10))


def test_the_stream_mixes_three_sites_evenly(frames):
    assert Counter(frames.stream_site) == {"tilted": 400, "dim": 400, "glare": 400}
    assert len(set(frames.stream_site[:30])) == 3


def test_no_two_frames_are_alike(frames):
    assert len({frame.tobytes() for frame in frames.stream_x}) == 1200


def test_the_seed_decides_the_frames(frames):
    again, other = demo_frames(0, 400), demo_frames(1, 400)
    assert all(map(np.array_equal, dataclasses.astuple(frames), dataclasses.astuple(again)))
    assert not np.array_equal(frames.stream_x, other.stream_x)


def test_test_frames_show_only_digits_that_nothing_else_shows(monkeypatch):
    # With its own number for a label, each source digit can be traced through the frames.
    digits = load_digits()
    digits.target = np.arange(1797)
    monkeypatch.setattr(cameras, "load_digits", lambda: digits)
    traced = demo_frames(frames_per_site=2000)
    trained_on = np.union1d(traced.initial_y, traced.stream_y)
    assert not np.isin(traced.test_y, trained_on).any()

    # The pixels agree with the labels: erasing those digits leaves the test frames as they were.
    digits.images[trained_on] = 0
    erased = demo_frames(frames_per_site=2000)
    assert np.array_equal(erased.test_x, traced.test_x)
    assert not np.array_equal(erased.stream_x, traced.stream_x)


def test_a_studio_model_does_badly_at_the_sites_until_it_learns_from_them(frames):
    def accuracy(x, y, test_x, test_y):
        model = SVC(C=10).fit(x.reshape(len(x), -1), y)
        return model.score(test_x.reshape(len(test_x), -1), test_y)

    x, y, test = frames.initial_x, frames.initial_y, (frames.test_x[:500], frames.test_y[:500])
    assert accuracy(x[:240], y[:240], x[240:], y[240:]) > 0.85
    assert 0.2 < accuracy(x, y, *test) < 0.6
    assert accuracy(frames.stream_x[:900], frames.stream_y[:900], *test) > 0.75
