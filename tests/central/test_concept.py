import numpy as np
import pytest

from siftline_central.training.concept import find_change


class World:
    """Well-parted classes: 300 initial samples, sorted by class, then what the sites send."""

    def __init__(self, count, classes=2, sites=4, features=12):
        self.rng = np.random.default_rng(0)
        self.classes = classes
        self.rows = np.arange(count)
        self.ids = self.rows.copy()
        self.labels = self.rng.integers(0, classes, count)
        self.labels[:300].sort()
        self.points = self.rng.normal(size=(count, features))
        self.points[self.rows, self.labels] += 6
        self.sites = np.where(self.rows < 300, 0, 1 + self.rows % sites)

    def swap(self, where, pair=(0, 1)):
        swapped = where & np.isin(self.labels, pair)
        self.labels[swapped] = sum(pair) - self.labels[swapped]
        return swapped

    def add_noise(self, chance):
        wrong = self.rng.random(len(self.rows)) < chance
        self.labels[wrong] += self.rng.integers(1, self.classes, wrong.sum())
        self.labels %= self.classes

    def change(self, **options):
        rng = np.random.default_rng(1)
        return find_change(self.points, self.labels, self.sites, self.ids, rng=rng, **options)


def assert_distrusts(change, contradicted, spared=0.05):
    assert change.trusted[contradicted].mean() < spared
    assert change.trusted[~contradicted].mean() > 0.99


@pytest.mark.parametrize(
    ("classes", "sites", "since", "features"),
    [(2, 4, 30, 12), (2, 1, 30, 12), (2, 200, 40, 12), (10, 4, 120, 12), (10, 2, 3000, 60)],
)
def test_a_swap_ends_the_trust_in_the_older_samples_of_its_classes(classes, sites, since, features):
    world = World(500 + since, classes, sites, features)
    world.swap(world.rows >= 500)
    change = world.change()
    assert change.row == pytest.approx(500, abs=25)
    assert_distrusts(change, (world.rows < 500) & (world.labels < 2))


def test_a_moved_boundary_costs_only_the_samples_that_it_passed():
    world = World(800)
    world.points = world.rng.uniform(size=(800, 1))
    x = world.points[:, 0]
    world.labels = (x > np.where(world.rows < 500, 0.3, 0.6)).astype(int)
    # Samples in the widest gaps between present ones are out of reach.
    assert_distrusts(world.change(), (world.rows < 500) & (x > 0.3) & (x < 0.6), spared=0.15)


def test_a_concept_that_returns_is_trusted_again():
    world = World(760)
    between = world.swap((world.rows >= 500) & (world.rows < 700))
    change = world.change()
    assert change.row == 700
    assert_distrusts(change, between)


def test_a_later_change_does_not_hide_an_earlier_one_of_other_classes():
    world = World(800, classes=4)
    world.swap(world.rows >= 400)
    world.swap(world.rows >= 600, (2, 3))
    change = world.change()
    assert change.row == pytest.approx(600, abs=10)
    assert_distrusts(change, world.rows < np.where(world.labels < 2, 400, 600))


def test_leftovers_from_a_spool_do_not_change_the_concept_back():
    world = World(700)
    world.swap((world.rows >= 500) & (world.rows < 640))
    world.ids = 2 * world.rows
    world.ids[640:] = 2 * np.arange(400, 460) + 1
    assert_distrusts(world.change(), world.ids < 1000)


def test_an_agent_that_restarts_with_lower_ids_keeps_its_order():
    world = World(600)
    world.swap(world.rows >= 500)
    world.ids[:550] += 2**60
    assert_distrusts(world.change(), world.rows < 500)


def test_a_swap_shows_through_wrong_labels_and_wild_embeddings():
    world = World(700)
    world.swap(world.rows >= 500)
    world.add_noise(0.1)
    world.points[[3, 650]] = [[np.nan], [np.inf]]
    assert world.change().trusted[:500].mean() == pytest.approx(0.1, abs=0.05)


@pytest.mark.parametrize("classes", [2, 10])
@pytest.mark.parametrize("noise", [0, 0.2])
def test_a_still_stream_is_no_change(classes, noise):
    world = World(800, classes)
    world.add_noise(noise)
    assert world.change() is None


def test_inputs_that_move_nearer_to_the_other_class_are_no_change():
    world = World(700)
    world.points[500:, :2] = world.points[500:, 1::-1].copy()
    world.points[500:, 2] += 10
    assert world.change() is None


def test_a_new_class_beside_an_old_one_is_no_change():
    world = World(700)
    new = (world.rows >= 500) & (world.labels == 0) & (world.rng.random(700) < 0.5)
    world.labels[new] = 2
    world.points[new, 2] += 4
    assert world.change() is None


@pytest.mark.parametrize("sites", [2, 4])
@pytest.mark.parametrize("wrong", [range(500, 800), range(300, 700)], ids=["begins", "ends"])
def test_one_wrong_site_is_no_change_though_it_sends_most_samples(sites, wrong):
    world = World(800, sites=sites)
    world.sites[300:][world.rng.random(500) < 0.7] = 1
    world.swap(np.isin(world.rows, wrong) & (world.sites == 1))
    assert world.change() is None


def test_half_of_the_sites_are_too_few():
    world = World(800)
    world.sites[300:][world.rng.random(500) < 0.8] %= 2
    world.sites[300:][world.sites[300:] == 0] = 2
    world.swap((world.rows >= 500) & (world.sites <= 2))
    assert world.change() is None


def test_the_only_site_that_has_sent_does_not_speak_for_a_larger_fleet():
    world = World(600, sites=1)
    world.swap(world.rows >= 500)
    assert world.change(fleet=2) is None


@pytest.mark.parametrize("count", [0, 300, 310, 400])
def test_few_or_identical_samples_are_no_change(count):
    world = World(count)
    world.points[:] = 0
    assert world.change() is None
