import itertools

import numpy as np
import pytest
import torch

from siftline_common.errors import InputError
from siftline_common.learning.augment import augment
from siftline_common.learning.course import Course, Synopsis
from siftline_common.learning.fit import fit, repeatable
from siftline_common.learning.networks import Network
from siftline_common.learning.optimiser import Optimiser
from siftline_common.learning.settings import TrainingSettings
from siftline_common.learning.sifting import sifted
from siftline_common.learning.trainable import Manner
from siftline_common.schema import Column, Images, Schema, Sequences, Table
from tests.recipes import recipe

NUMBER = Table((Column("x"),))


@pytest.fixture(autouse=True)
def _one_seeded_thread():
    with repeatable(seed=0, threads=1):
        yield


def network_for(layout):
    return Network(Schema(layout, ("a", "b")), recipe(width=8))


def answers(layout, inputs, targets, queries, **settings):
    network = network_for(layout)
    fit(network, Course.whole(inputs, targets), TrainingSettings(**settings), seed=0)
    return network(torch.from_numpy(queries))[0].argmax(dim=1).numpy()


def batch_sizes(layout, count, **settings):
    network, sizes = network_for(layout), []
    network.register_forward_pre_hook(lambda _, batch: sizes.append(len(batch[0])))
    inputs = np.zeros((count, *layout.shape), layout.dtype)
    fit(network, Course.whole(inputs, np.arange(count) % 2), TrainingSettings(**settings), seed=0)
    return sizes


def bars(count, seed):
    """A bright row or a bright column, anywhere in noise."""
    random = np.random.default_rng(seed)
    images, targets = random.integers(0, 60, (count, 12, 12), np.uint8), np.arange(count) % 2
    for image, target in zip(images, targets, strict=True):
        (image.T if target else image)[random.integers(2, 10)] = 255
    return images, targets


def waves(count, seed):
    """A slow or a fast wave in any phase."""
    phases, targets = np.random.default_rng(seed).uniform(0, 7, (count, 1)), np.arange(count) % 2
    values = 500 + np.sin(phases + np.arange(32) * (0.3 + targets[:, None]))
    return values[..., None].astype(np.float32), targets


def rows(count, seed):
    """The class is whether a large number agrees with a category. The last column is constant."""
    high, kind = np.random.default_rng(seed).integers(0, 2, (2, count))
    return np.stack([1e6 + 1e3 * high, kind, np.ones(count)], 1).astype(np.float32), high ^ kind


@pytest.mark.parametrize(
    ("layout", "make"),
    [
        (Images((12, 12)), bars),
        (Sequences((32, 1)), waves),
        (Table((Column("x"), Column("kind", ("p", "q")), Column("one"))), rows),
    ],
    ids=["images", "sequences", "table"],
)
def test_what_is_learnt_holds_on_new_samples(layout, make):
    queries, truth = make(100, seed=1)
    got = answers(layout, *make(100, seed=0), queries, batch_size=16, steps=100, learning_rate=0.01)
    assert (got == truth).all()


@pytest.mark.parametrize("newer", [0, 1])
def test_newer_rows_outweigh_older_ones_that_disagree(newer):
    inputs, targets = np.zeros((400, 1), np.float32), np.repeat([1 - newer, newer], 200)
    assert answers(NUMBER, inputs, targets, inputs[:1]) == [newer]


@pytest.mark.parametrize(
    ("count", "settings", "steps"),
    [(1000, {"steps": 7}, 7), (1000, {"epochs": 6, "batch_size": 50}, 120), (2, {}, 100)],
    ids=["the limit", "epochs", "the floor"],
)
def test_steps_follow_the_number_of_samples_up_to_the_limit(count, settings, steps):
    assert len(batch_sizes(NUMBER, count, **settings)) == steps


def test_a_warm_start_takes_more_steps_the_more_samples_are_answered_wrongly(monkeypatch):
    monkeypatch.setattr("siftline_common.learning.fit._AUTO_STEPS", (10, 40))

    def steps(wrong):
        network, taken = Network(Schema(Sequences((2, 1)), ("a", "b")), recipe(width=1)), []
        network.head.bias.data = torch.tensor([100.0, 0.0])
        network.head.bias.register_hook(lambda _: taken.append(1))
        inputs, targets = np.zeros((128, 2, 1), np.float32), (np.arange(128) < wrong).astype(int)
        fit(network, Course.whole(inputs, targets), TrainingSettings(), seed=0, warm=True)
        return len(taken)

    assert [steps(wrong) for wrong in (0, 64, 128)] == [10, 32, 40]


def test_each_epoch_trains_on_its_own_synopsis():
    def draw():
        drawn.append(len(drawn))
        return Synopsis(np.full((8, 1), drawn[-1], np.float32), np.arange(8) % 2, np.arange(8))

    network, drawn, seen = network_for(NUMBER), [], []
    network.register_forward_pre_hook(lambda _, batch: seen.append(batch[0].nanmedian().item()))
    fit(network, Course(draw(), 99, draw), TrainingSettings(steps=6, batch_size=4), seed=0)
    assert seen == [0, 0, 1, 1, 2, 2]


def test_the_whole_schedule_fits_the_time_limit(monkeypatch):
    monkeypatch.setattr("time.perf_counter", lambda: len(rates))  # a second a step
    monkeypatch.setattr(Optimiser, "step", lambda _, rate: rates.append(rate))
    rates, settings = [], TrainingSettings(steps=100, time_limit="40s", learning_rate=1)
    fit(network_for(NUMBER), Course.whole(*rows_by_sign(100, 0)), settings, seed=0)
    assert len(rates) == 40
    assert rates[-1] == pytest.approx(1 / 40 / 0.9)


def rows_by_sign(count, seed):
    """A fifth of the labels are wrong."""
    random = np.random.default_rng(seed)
    inputs = random.normal(size=(count, 1)).astype(np.float32)
    return inputs, ((inputs[:, 0] > 0) ^ (random.random(count) < 0.2)).astype(np.int64)


def test_a_training_to_convergence_ends_by_itself_with_the_rule_learnt():
    network, heard = network_for(NUMBER), []
    first, check = (Course.whole(*rows_by_sign(640, seed)).first for seed in (0, 1))
    settings = TrainingSettings(steps="converge", epochs=1)
    fit(network, Course(first, 640, check=check), settings, seed=0, watcher=heard.append)
    assert heard[-1].done == 1
    assert 5 < heard[-1].epochs < 100
    assert network(torch.tensor([[-1.0], [1.0]]))[0].argmax(dim=1).tolist() == [0, 1]


def test_sifted_epochs_hold_the_rows_near_the_boundary_and_no_more_wrong_labels():
    def draw():
        inputs, targets = rows_by_sign(1000, next(seeds))
        return Synopsis(inputs, targets, np.random.default_rng(0).permutation(1000))

    network, seeds = network_for(NUMBER), itertools.count()
    inputs = draw().inputs
    fit(network, Course.whole(inputs, (inputs[:, 0] > 0).astype(int)), TrainingSettings(), seed=0)
    epoch = sifted(Course(draw(), 10**6, draw), network, 10, seed=0).draw()
    assert len(epoch) == 1000
    assert (np.diff(epoch.keys) >= 0).all()
    assert np.median(np.abs(epoch.inputs)) < 0.3  # of all rows, it is 0.67
    assert np.mean((epoch.inputs[:, 0] > 0) != epoch.targets) == pytest.approx(0.2, abs=0.04)


@pytest.mark.parametrize(
    ("settings", "stored", "draws"),
    [({}, 999, 1), ({"sift": 4}, 999, 4), ({"sift": 4}, 24, 3), ({"steps": "converge"}, 999, 5)],
    ids=["not by default", "on request", "as the store allows", "to converge"],
)
def test_an_epoch_is_sifted_from_several_synopses(settings, stored, draws):
    def draw():
        drawn.append(first)
        return first

    def end_at_the_second_epoch(*_):
        if drawn and network.training:
            raise TimeoutError

    first, drawn = Course.whole(*rows_by_sign(8, 0)).first, []
    settings = TrainingSettings(**{"steps": 10, "batch_size": 4, **settings})
    network = network_for(NUMBER)
    network.register_forward_pre_hook(end_at_the_second_epoch)
    with pytest.raises(TimeoutError):
        fit(network, Course(first, stored, draw), settings, seed=0)
    assert len(drawn) == draws


def test_rotated_steps_learn_from_columns_that_are_nearly_alike():
    def loss(rotate):
        network = torch.nn.Linear(4, 1, bias=False)
        network.manner, network.weight.data = Manner(), torch.zeros(1, 4)
        optimiser = Optimiser(network, 0, rotate=rotate)
        for _ in range(300):
            inputs = 10 * torch.randn(64, 1) + torch.randn(64, 4) / 10
            error = (network(inputs) - (inputs[:, :1] - inputs[:, 1:2])).square().mean()
            error.backward()
            optimiser.step(0.005)
        return error.item()

    assert loss(rotate=True) < loss(rotate=False) / 5


def test_a_watcher_hears_of_each_tenth_and_changes_nothing():
    def trained(watcher):
        with repeatable(0, 1):
            network = network_for(Images((12, 12)))
            fit(
                network,
                Course.whole(*bars(64, 0)),
                TrainingSettings(steps=20),
                seed=0,
                watcher=watcher,
            )
        return network.head.weight

    def watch(progress):
        heard.append((progress.steps, progress.probabilities(bars(3, 0)[0]).shape))

    heard = []
    assert torch.equal(trained(watch), trained(None))
    assert heard == [(steps, (3, 2)) for steps in range(2, 21, 2)]


def test_a_missing_device_is_named():
    with pytest.raises(InputError, match=r"training\.device: 'cuda:99'"):
        batch_sizes(NUMBER, 4, device="cuda:99")


def test_large_samples_train_in_smaller_batches():
    assert batch_sizes(Images((400, 400, 3)), 2, steps=1)[0] == 8


def test_batch_norm_fits_the_plain_samples_even_after_one_step():
    network, (images, targets) = network_for(Images((12, 12))), bars(64, seed=0)
    fit(network, Course.whole(images, targets), TrainingSettings(steps=1), seed=0)
    maps = network.body[0](network.encoder(torch.from_numpy(images)))
    assert torch.allclose(network.body[1].running_var, maps.var(dim=(0, 2, 3)), rtol=1e-3)


def changed(layout, sample, flips=False):
    batch = torch.tensor(np.stack([sample] * 200))
    return augment(batch, layout, torch.Generator().manual_seed(0), flips=flips).numpy()


@pytest.mark.parametrize("flips", [False, True])
def test_images_are_mirrored_only_on_request_and_never_upside_down(flips):
    image = np.zeros((16, 40, 3), np.uint8)
    image[:8, :20, 0] = 255
    warped = changed(Images(image.shape), image, flips)
    assert not warped[..., 1:].any()
    assert not warped[:, -1].any()
    mirrored = (
        warped[:, :, 20:].sum(axis=(1, 2, 3)) > warped[:, :, :20].sum(axis=(1, 2, 3))
    ).mean()
    assert 0.3 < mirrored < 0.7 if flips else mirrored == 0


def test_each_image_of_a_batch_gets_its_own_warp():
    image = bars(1, seed=0)[0][0]
    assert len(np.unique(changed(Images(image.shape), image), axis=0)) == 200


def test_cells_of_a_table_are_blanked_but_never_altered():
    cells = changed(Table((Column("x"),) * 10), np.full(10, 3, np.float32))
    assert 0 < np.isnan(cells).mean() < 0.05
    assert (cells[~np.isnan(cells)] == 3).all()
