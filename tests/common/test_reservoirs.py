import numpy as np
import pytest

from siftline_common.errors import InputError
from siftline_common.learning.course import Course, Synopsis
from siftline_common.learning.settings import SYNOPSES, SynopsisSettings
from siftline_common.learning.synopses import load_drawer
from siftline_common.summaries.reservoirs import Arrivals, Recent, Stratified, Weighted


def stream(count, targets=0, weights=1.0):
    return Arrivals(np.arange(count), np.zeros(count, int) + targets, np.zeros(count) + weights)


def chances(make, arrivals, runs=300):
    """How often each sample is kept, when they are offered in pages."""
    kept = np.zeros(len(arrivals))
    for seed in range(runs):
        reservoir = make(np.random.default_rng(seed))
        for page in np.array_split(np.arange(len(arrivals)), 4):
            reservoir.offer(arrivals.take(page))
        kept[reservoir.kept()] += 1
    return kept / runs


@pytest.mark.parametrize("kind", [Weighted, Stratified])
def test_early_and_late_samples_have_the_same_chance(kind):
    kept = chances(lambda rng: kind(100, rng), stream(1000))
    assert kept.reshape(4, -1).mean(axis=1) == pytest.approx([0.1] * 4, abs=0.005)


def test_a_chance_is_proportional_to_its_weight():
    kept = chances(lambda rng: Weighted(100, rng), stream(1000, weights=np.tile([1, 4], 500)))
    assert kept.reshape(-1, 2).mean(axis=0) == pytest.approx([0.04, 0.16], abs=0.005)


def test_a_chance_halves_with_each_half_life():
    kept = chances(lambda rng: Recent(100, rng, 250), stream(1000)).reshape(4, -1).sum(axis=1)
    assert kept == pytest.approx(100 * np.array([1, 2, 4, 8]) / 15, rel=0.08)


def test_a_long_stream_does_not_overflow_a_short_half_life():
    reservoir = Recent(3, np.random.default_rng(0), 0.01)
    reservoir.offer(stream(10_000))
    assert reservoir.kept().tolist() == [9997, 9998, 9999]


def test_a_rare_class_survives_and_common_ones_keep_their_ratio():
    targets = np.tile([0, 0, 0, 1], 2500)
    targets[:3] = 2
    kept = chances(lambda rng: Stratified(100, rng), stream(10_000, targets), runs=100)
    assert kept[:3].tolist() == [1, 1, 1]
    assert np.bincount(targets, kept) == pytest.approx([97 * 0.75, 97 * 0.25, 3], abs=1.5)


def test_more_classes_than_places_still_give_a_full_reservoir():
    reservoir = Stratified(5, np.random.default_rng(0))
    reservoir.offer(stream(100, np.arange(100) % 20))
    assert len(set(reservoir.kept() % 20)) == 5


@pytest.mark.parametrize("kind", SYNOPSES)
def test_every_kind_gives_distinct_rows_in_order(kind):
    settings = SynopsisSettings(kind=kind, weights="a=2" if kind == "weighted" else "")
    arrivals = Arrivals(np.arange(500) * 3, np.arange(500) % 3, np.ones(500))
    rows = load_drawer(settings)(arrivals, 50, np.random.default_rng(0))
    assert len(rows) == 50
    assert (np.diff(rows) > 0).all()


OWN = """
class Last:
    def __init__(self, size, rng):
        self.size, self.keys = size, []
    def offer(self, arrivals):
        self.keys = [*self.keys, *arrivals.keys][-self.size:]
    def kept(self):
        return self.keys
class Stray(Last):
    def kept(self):
        return [10**9]
"""


def test_a_users_reservoir_is_used_and_checked(tmp_path):
    (tmp_path / "own.py").write_text(OWN)

    def draw(name):
        return load_drawer(SynopsisSettings(kind=f"{tmp_path}/own.py:{name}"))(stream(9), 2, None)

    assert draw("Last").tolist() == [7, 8]
    with pytest.raises(InputError, match="keys offered"):
        draw("Stray")


@pytest.mark.parametrize("weights", ["a", "a=0", "=2", "a=nan", "a=1; b=x"])
def test_bad_weights_are_refused(weights):
    with pytest.raises(InputError, match="names and numbers"):
        SynopsisSettings(kind="weighted", weights=weights)


def test_fresh_epochs_see_what_the_formula_says():
    pool = Synopsis(np.zeros((5000, 1)), np.arange(5000) % 2, np.arange(5000))
    course = Course.drawn(pool, SynopsisSettings(size=500), seed=0)
    seen = np.concatenate([course.first.keys, *(course.draw().keys for _ in range(9))])
    assert len(set(seen)) / 5000 == pytest.approx(1 - (1 - 500 / 5000) ** 10, abs=0.02)
    assert Course.drawn(pool, SynopsisSettings(size=500, fresh=False), seed=0).draw is None
