import numpy as np
import pytest
import torch

from siftline_central.training import augmentation
from siftline_central.training.augmentation import flips_help
from siftline_common.schema import Column, Images, Schema, Table
from tests.recipes import recipe
from tests.rigs import moving_squares

SMALL = recipe(width=4, batch_size=32, learning_rate=0.01)
TOP, BOTTOM, LEFT, RIGHT = np.s_[:3], np.s_[5:], np.s_[:, :3], np.s_[:, 5:]
BAND, POLE, ALL, NOTHING = np.s_[3:5], np.s_[:, 3:5], np.s_[:], np.s_[:0]


@pytest.fixture(autouse=True)
def _fewer_steps(monkeypatch):
    monkeypatch.setattr(augmentation, "_STEPS", 60)


def helps(patches, count=300):
    """Each class is noise with one of `patches` lit."""
    images = np.random.default_rng(0).integers(0, 100, (count, 8, 8), np.uint8)
    targets = np.arange(count) % len(patches)
    for image, target in zip(images, targets, strict=True):
        image[patches[target]] += 150
    schema = Schema(Images((8, 8)), tuple(map(str, range(len(patches)))))
    return flips_help(images, targets, schema, SMALL, seed=0)


def test_flips_help_when_a_mirror_keeps_every_class():
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    assert helps([TOP, BOTTOM])
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize(
    "patches",
    [[LEFT, RIGHT], [LEFT, RIGHT, TOP, BOTTOM, BAND, POLE, ALL, NOTHING]],
    ids=["every class", "two of eight"],
)
def test_flips_harm_when_a_mirror_changes_a_class(patches):
    assert not helps(patches)


def test_the_answer_is_no_when_nothing_was_learnt_or_too_little_is_held_out():
    assert not helps([TOP, TOP])
    assert not helps([TOP, BOTTOM], count=30)


@pytest.mark.parametrize(("moves", "wanted"), [(("up", "down"), True), (("left", "right"), False)])
def test_clips_are_mirrored_unless_the_class_is_a_sideways_motion(moves, wanted):
    data = moving_squares(600, (3, 8, 8, 1))
    data = data.take(np.isin(data.labels, moves))
    targets = (data.labels == moves[1]).astype(np.int64)
    assert flips_help(data.inputs, targets, Schema(data.layout, moves), SMALL, seed=0) is wanted


def test_rows_are_not_mirrored():
    schema = Schema(Table((Column("x"),)), ("a", "b"))
    assert not flips_help(np.zeros((300, 1), np.float32), np.arange(300) % 2, schema, SMALL, 0)
