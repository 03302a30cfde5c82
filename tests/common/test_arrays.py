import numpy as np
import pytest
from numpy.testing import assert_array_equal

from siftline_common.errors import InputError
from siftline_common.samples.readers import read_data
from siftline_common.schema import Column, Images, Sequences, Table

PIXELS = np.arange(2 * 70 * 5, dtype=np.uint8).reshape(2, 70, 5, 1)


@pytest.fixture
def read(tmp_path):
    def read(layout=None, **arrays):
        np.savez(tmp_path / "data.npz", **arrays)
        return read_data(tmp_path / "data.npz", layout=layout)

    return read


def test_images_keep_their_shape_and_type(read):
    data = read(
        x_train=np.asfortranarray(PIXELS),
        y_train=[[7.0], [np.nan]],
        site_train=[3, 4],
        x_test=PIXELS[:1],
        y_test=[b"7"],
    )
    assert data.train.layout == data.test.layout == Images((70, 5, 1))
    assert_array_equal(data.train.inputs, PIXELS, strict=True)
    assert data.train.inputs.flags.c_contiguous
    assert data.train.labels.tolist() == ["7", None]
    assert data.train.sites.tolist() == ["3", "4"]
    assert data.test.labels.tolist() == ["7"]


def test_floats_over_time_are_sequences_without_infinities(read):
    data = read(x_train=[[[1.5, np.inf]]], y_train=["a"])
    assert data.train.layout == Sequences((1, 2))
    assert_array_equal(data.train.inputs, np.float32([[[1.5, np.nan]]]), strict=True)
    assert "infinite" in data.notes[0]


def test_rows_are_a_table_with_generated_names(read):
    train = read(x_train=np.uint8([[1, 2]]), y_train=[0]).train
    assert train.layout == Table((Column("x0"), Column("x1")))
    assert_array_equal(train.inputs, np.float32([[1, 2]]), strict=True)


def test_a_given_layout_resizes_images_and_needs_no_labels(read):
    train = read(Images((2, 2, 3)), x_train=np.full((1, 6, 6), 9, np.uint8)).train
    assert_array_equal(train.inputs, np.full((1, 2, 2, 3), 9))
    assert train.labels.tolist() == [None]


def test_test_samples_without_labels_are_left_out_with_a_note(read):
    data = read(x_train=PIXELS, y_train=[0, 1], x_test=PIXELS)
    assert data.test is None
    assert "no labels" in data.notes[0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y_train": None, "y": [0, 1]}, "no array named y_train; it has x_train, y"),
        ({"y_train": np.array(["a", None])}, "y_train holds Python objects"),
        ({"y_train": [0]}, "one value for each of 2"),
        ({"y_train": np.eye(2)}, "one-hot"),
        ({"site_train": ["a", ""]}, "sample 1 has no site"),
        ({"y_test": [0]}, "no x_test"),
        ({"x_train": PIXELS[:0], "y_train": []}, "no samples"),
        ({"x_train": PIXELS / 255}, "save images as uint8"),
        ({"x_train": np.zeros((2, 3, 8, 8), np.uint8)}, "channels last"),
        ({"x_train": np.zeros((2, 2, 3, 8, 8), np.uint8)}, "clips as uint8 N×T×H×W×C"),
        ({"x_train": np.zeros((2, 2049, 2048), np.uint8)}, "one sample takes 4.2 MB"),
        ({"x_train": np.ones((2, 3)), "x_test": np.ones((1, 4))}, "x_test: .* has 3 values"),
    ],
)
def test_a_bad_archive_names_the_array_and_the_cause(read, changes, message):
    arrays = {"x_train": PIXELS, "y_train": [0, 1]} | changes
    with pytest.raises(InputError, match=rf"data\.npz: .*{message}"):
        read(**{name: array for name, array in arrays.items() if array is not None})
