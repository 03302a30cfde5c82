"""One contract for every codec, and what each promises beyond it."""

import io

import numpy as np
import pytest
from PIL import Image

from siftline_common.samples import codec
from siftline_common.samples.array_codecs import Steps
from siftline_common.samples.image_codecs import Levels
from siftline_common.samples.prepare import prepare
from siftline_common.schema import Clips, Column, Images, Sequences, Table

TABLE = Table((Column("t"), Column("wind", tuple("abcdefghijklmnopqrstuvwxyz")), Column("p")))
LAYOUTS = [
    Images((9, 14)),
    Images((1, 7, 1)),
    Images((16, 1, 3)),
    Images((5, 5, 4)),
    Clips((3, 9, 14, 1)),
    Clips((1, 4, 3, 3)),
    Clips((2, 5, 5, 2)),
    Sequences((12, 2)),
    TABLE,
]
CASES = [
    pytest.param(number, layout, id=f"{number}-{layout.shape}")
    for number, (_, each) in enumerate(codec.CODECS)
    for layout in LAYOUTS
    if each.most(layout)
]


def batch(layout, count):
    rng = np.random.default_rng(count)
    if isinstance(layout, Images | Clips):
        ramp = np.linspace(0, 150, np.prod(layout.shape)).reshape(layout.shape)
        return (ramp + rng.integers(0, 100, (count, *[1] * len(layout.shape)))).astype(np.uint8)
    values = (1000 + 10 * rng.normal(size=(count, *layout.shape))).round(1).astype(np.float32)
    if layout is TABLE:
        values[:, 1] = rng.integers(0, 26, count)
    values.reshape(-1)[::7] = np.nan
    return values


@pytest.mark.parametrize(("number", "layout"), CASES)
@pytest.mark.parametrize("count", [1, 3, 20])
def test_every_codec_gives_back_the_batch_or_something_near_it(number, layout, count):
    fidelity, each = codec.CODECS[number]
    inputs = batch(layout, count)
    decoded, named = codec.decode(number, each.encode(inputs, layout), layout, count)
    assert (named, decoded.shape, decoded.dtype) == (fidelity, inputs.shape, inputs.dtype)
    if fidelity == "lossless":
        assert decoded.tobytes() == inputs.tobytes()
    assert (np.isnan(decoded) == np.isnan(inputs)).all()
    each = getattr(each, "codec", each)
    error = np.nanmean(np.abs(decoded.astype(float) - inputs))
    assert error <= (128 / (each.levels - 1) if isinstance(each, Levels) else 12)


def test_levels_round_to_the_nearest():
    layout, pixels = Images((1, 5)), np.array([[[0, 42, 43, 200, 255]]], np.uint8)
    assert Levels(4).decode(Levels(4).encode(pixels, layout), layout, 1).tolist() == [
        [[0, 0, 85, 170, 255]]
    ]


def test_steps_keep_categories_and_are_not_coarsened_by_an_outlier():
    rows = batch(TABLE, 50)
    rows[5, 0] = 1e9
    decoded = Steps(4).decode(Steps(4).encode(rows, TABLE), TABLE, 50)
    np.testing.assert_array_equal(decoded[:, 1], rows[:, 1])
    assert np.nanmax(np.abs(decoded - rows)) <= 10 / 16


def test_lossless_falls_back_on_plain_bytes_for_numbers_that_are_not_short_decimals():
    rows = np.array([[np.pi * 1e-9, 0, -0.0], [3e38, 1, 1e-45]], np.float32)
    number, data = codec.encode(rows, TABLE)
    assert codec.decode(number, data, TABLE, 2)[0].tobytes() == rows.tobytes()


def test_camera_metadata_is_in_nothing_that_is_sent():
    exif, photo, layout = Image.Exif(), io.BytesIO(), Images((32, 32, 3))
    exif[0x010F] = "SecretCameraMaker"
    Image.fromarray(batch(layout, 1)[0]).save(photo, "JPEG", exif=exif, comment="SecretComment")
    assert b"Secret" in photo.getvalue()
    inputs = prepare(layout, photo.getvalue())
    for _, each in codec.CODECS:
        assert not each.most(layout) or b"Secret" not in each.encode(inputs, layout)


@pytest.mark.parametrize(
    "column",
    [
        [*np.linspace(17, 23, 45), *[-9999] * 55],
        [*np.linspace(17, 23, 99), 9.97e36],
        [*[0] * 90, 1, 2, 3, *[999] * 7],
        [20.5, -9999.5],
        [51.5074] * 9,
    ],
)
def test_markers_for_missing_values_do_not_flatten_a_column(column):
    layout, rows = Table((Column("x"),)), np.array(column, np.float32)[:, None]
    decoded, _ = codec.decode(*codec.encode(rows, layout, "steps of 1/64"), layout, len(rows))
    ordinary = np.abs(rows) < 100
    assert np.abs(decoded - rows)[ordinary].max() <= 0.02
