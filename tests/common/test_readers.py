import numpy as np
import pytest

from siftline_common.errors import InputError
from siftline_common.samples.readers import Dataset, class_names, read_data
from siftline_common.schema import Images, Sequences


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("book.xlsx", {}, "saved as .csv"),
        ("cut.npz", {}, "damaged"),
        ("data.npz", {"label": "y"}, "for .csv and .tsv files only"),
        ("data.csv", {"layout": Images((4, 4))}, "a table, and the model takes images"),
        ("", {"layout": Sequences((4, 4))}, "images, and the model takes sequences"),
        ("", {}, "no images in it"),
        ("", {"image_size": 0}, "image size"),
    ],
)
def test_data_of_the_wrong_kind_is_refused_by_name(tmp_path, name, options, message):
    (tmp_path / name).touch()
    with pytest.raises(InputError, match=message) as refusal:
        read_data(tmp_path / name, **options)
    assert str(refusal.value).startswith(f"{tmp_path / name}: ")


def test_an_absent_path_is_named(tmp_path):
    with pytest.raises(InputError, match="absent: there is no such file or folder"):
        read_data(tmp_path / "absent")


def test_classes_are_in_natural_order():
    assert class_names(["b10", None, "B2", "10", "9", "a", "9"]) == ("9", "10", "a", "B2", "b10")


@pytest.mark.parametrize(
    ("rows", "kept"),
    [([2, 0], [2, 0]), ([True, False, True], [0, 2]), (slice(0, 3, 2), [0, 2]), ([], [])],
)
def test_taking_rows_keeps_inputs_labels_and_sites_together(rows, kept):
    names = np.array(["0", "1", "2"], object)
    taken = Dataset(Images((1, 1)), np.uint8([[[0]], [[1]], [[2]]]), names, names).take(rows)
    assert taken.inputs.ravel().tolist() == kept
    assert taken.labels.tolist() == taken.sites.tolist() == [str(row) for row in kept]
    assert taken.inputs.flags.c_contiguous
