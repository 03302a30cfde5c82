import zlib

import msgspec
import numpy as np
import pytest

from siftline_common.schema import Column, Images, Sequences, Table
from siftline_common.summaries.views import (
    BINS,
    Views,
    count_inputs,
    fit_views,
    has_direction,
    view_names,
)

pytestmark = pytest.mark.filterwarnings("error")


def table(columns):
    return Table(tuple(Column(f"x{i}") for i in range(columns)))


LAYOUTS = [
    Images((28, 28)),
    Images((1, 1)),
    Images((5, 300, 1)),
    Images((9, 7, 3)),
    Images((8, 8, 4)),
    Sequences((1, 1)),
    Sequences((100, 6)),
    Sequences((4, 300)),
    *map(table, (1, 11, 12, 500)),
]
every_layout = pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: str(layout.shape))


def samples(layout, count, seed=0):
    rng = np.random.default_rng(seed)
    return rng.uniform(20, 200, (count, *layout.shape)).astype(layout.dtype)


def shares(layout, fitted, inputs):
    views = fit_views(layout, fitted)
    counts = count_inputs(views, layout, inputs)
    return dict(zip(view_names(views, layout), counts / len(inputs), strict=True))


@every_layout
def test_counts_are_few_and_merge_by_addition(layout):
    views, inputs = fit_views(layout, samples(layout, 10)), samples(layout, 30, seed=1)
    whole = count_inputs(views, layout, inputs)
    assert whole.shape == (len(view_names(views, layout)), BINS)
    assert whole.size <= 48
    assert (whole.sum(axis=1) == 30).all()
    parts = np.split(inputs, [0, 1, 12])
    assert (sum(count_inputs(views, layout, part) for part in parts) == whole).all()


@every_layout
def test_degenerate_inputs_are_harmless(layout):
    fills = (0, 255) if isinstance(layout, Images) else (0, np.nan, np.inf, -3e38, 1e-44)
    batches = [np.full((10, *layout.shape), fill, layout.dtype) for fill in fills]
    everything = np.concatenate([*batches, samples(layout, 10)])
    for fitted in (*batches, everything):
        views = fit_views(layout, fitted)
        assert msgspec.json.decode(msgspec.json.encode(views), type=Views) == views
        counts = count_inputs(views, layout, everything)
        assert counts.min() >= 0
        assert (counts.sum(axis=1) == len(everything)).all()


def test_views_of_a_wide_table_stay_small():
    rng = np.random.default_rng(0)
    inputs = rng.normal(rng.normal(0, 5, 500), 1, (200, 500)) * 10 ** rng.uniform(-3, 4, 500)
    views = fit_views(table(500), inputs.astype(np.float32))
    assert len(zlib.compress(msgspec.json.encode(views))) < 600


def test_bins_hold_their_stated_shares_far_from_zero():
    inputs = 1e6 + np.arange(100, dtype=np.float32)[:, None]
    assert shares(table(1), inputs, inputs)["the column x0"].tolist() == [0.15, 0.35, 0.35, 0.15]


def test_a_constant_column_shows_a_move_either_way():
    fitted, later = np.full((10, 1), 5, np.float32), np.array([[4], [5], [6]], np.float32)
    assert shares(table(1), fitted, later)["the column x0"].max() == pytest.approx(1 / 3)


def test_images_show_dimming_blur_and_a_colour_cast():
    layout = Images((16, 16, 3))
    inputs = samples(layout, 100)
    assert shares(layout, inputs, inputs // 2)["brightness"][0] == 1
    blocky = inputs[:, ::4, ::4].repeat(4, axis=1).repeat(4, axis=2)
    assert shares(layout, inputs, blocky)["sharpness"][0] == 1
    assert shares(layout, inputs, inputs + np.uint8([50, 0, 0]))["red against blue"][-1] == 1


def test_a_stuck_channel_shows_in_its_movement():
    layout = Sequences((50, 2))
    inputs = samples(layout, 50)
    stuck = inputs.copy()
    stuck[:, :, 1] = 110
    assert shares(layout, inputs, stuck)["the movement of channel 2"][0] == 1


def test_a_small_column_is_not_drowned_by_large_ones_in_its_mix():
    layout = table(27)
    inputs = samples(layout, 400)
    inputs[:, 0] /= 1e6
    moved = inputs.copy()
    moved[:, 0] += 200 / 1e6
    assert shares(layout, inputs, moved)["a mix of x0, x1 and others"][-1] > 0.5


def test_an_empty_cell_is_counted_in_any_column():
    layout = table(500)
    inputs = samples(layout, 20)
    gaps = inputs.copy()
    gaps[:, -1] = np.nan
    before, after = (shares(layout, inputs, x)["missing values"] for x in (inputs, gaps))
    assert after.argmax() > before.argmax()


def test_categories_have_no_direction():
    layout = Table((Column("TEMP"), Column("wind", ("N", "S"))))
    names = view_names(fit_views(layout, np.zeros((10, 2), np.float32)), layout)
    assert names == ["the column TEMP", "the mix of categories in wind", "missing values"]
    assert [has_direction(name) for name in names] == [True, False, True]
