import numpy as np
import pytest
import torch

from siftline_central.training.patches import make_patch
from siftline_common.errors import InputError
from siftline_common.learning.networks import Network
from siftline_common.learning.shapes import check_design
from siftline_common.release.runtime import Model
from siftline_common.schema import Clips, Column, Images, Schema, Sequences, Table
from tests.recipes import recipe, train_release

WIDE = Table(tuple(Column(f"x{i}") for i in range(301)))
SKETCHES = ["projection", "hashing"]


def reducer(layout, reduction, keep=0.5):
    return Network(Schema(layout, ("a", "b")), recipe(reduction=reduction, keep=keep)).body[0]


def test_shrinking_by_half_averages_four_pixels_in_each_frame():
    frames = torch.arange(16.0).view(1, 1, 2, 2, 4)
    assert reducer(Clips((2, 2, 4, 1)), "shrink")(frames).flatten().tolist() == [
        2.5,
        4.5,
        10.5,
        12.5,
    ]


def test_shrinking_by_any_part_keeps_that_part_of_each_side():
    shrunk = reducer(Images((30, 20)), "shrink", keep=0.3)(torch.full((1, 1, 30, 20), 7.0))
    torch.testing.assert_close(shrunk, torch.full((1, 1, 9, 6), 7.0))


def test_the_spectrum_keeps_slow_waves_and_drops_fast_ones():
    def wave(term, length):
        return torch.cos(torch.pi * term * (torch.arange(length) + 0.5) / length)

    slow, fast = reducer(Sequences((32, 1)), "spectrum")(torch.stack([wave(15, 32), wave(16, 32)]))[
        0
    ]
    torch.testing.assert_close(slow, wave(15, 16), rtol=0, atol=0.005)
    assert fast.abs().max() < 0.005


@pytest.mark.parametrize("reduction", SKETCHES)
def test_a_sketch_keeps_variance_and_hears_every_feature(reduction):
    sketch = reducer(WIDE, reduction, keep=0.25)
    reached = (sketch(torch.eye(602)) != 0).sum(dim=1)
    assert set(reached.tolist()) == ({1} if reduction == "hashing" else {15})
    rows = torch.from_numpy(np.random.default_rng(0).normal(size=(200, 602))).float()
    assert sketch(rows).var() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("reduction", SKETCHES)
def test_a_sketch_is_fixed_and_makes_the_first_download_smaller(reduction):
    rows = np.random.default_rng(0).normal(size=(60, 301)).astype(np.float32)
    data = rows, (rows[:, 0] > 0).astype(np.int64), Schema(WIDE, ("a", "b"))
    whole, _ = train_release(*data, recipe(steps=3))
    small, _ = train_release(*data, recipe(steps=3, reduction=reduction, keep=0.1))
    assert len(make_patch(None, small)) < 0.6 * len(make_patch(None, whole))
    assert len(small) < 0.5 * len(whole)
    fixed = reducer(WIDE, reduction, keep=0.1)
    assert list(fixed.parameters()) == []
    assert fixed.order.numpy().tobytes() in small


@pytest.mark.parametrize(
    ("layout", "reduction"),
    [
        (Images((17, 23, 3)), "shrink"),
        (Clips((3, 17, 11, 1)), "shrink"),
        (Sequences((67, 2)), "spectrum"),
        (WIDE, "projection"),
        (WIDE, "hashing"),
    ],
)
def test_a_release_takes_whole_samples_even_with_missing_values(layout, reduction):
    rng, targets = np.random.default_rng(0), np.arange(80) % 2
    levels = 100 * targets.reshape(-1, *[1] * len(layout.shape))
    inputs = (levels + rng.uniform(0, 100, (80, *layout.shape))).astype(layout.dtype)
    if layout.dtype is np.float32:
        inputs[rng.random(inputs.shape) < 0.2] = np.nan
    chosen = recipe(steps=30, width=4, reduction=reduction, keep=0.4)
    release, _ = train_release(inputs[:60], targets[:60], Schema(layout, ("a", "b")), chosen)
    assert Model(release).run(inputs[60:])[0].argmax(axis=1).tolist() == targets[60:].tolist()


def test_a_reduction_for_another_layout_is_refused_with_those_that_fit():
    with pytest.raises(InputError, match=r'"shrink" does not fit .* "projection" or "hashing"'):
        check_design(recipe(reduction="shrink"), WIDE)
