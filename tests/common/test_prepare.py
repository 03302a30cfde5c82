from decimal import Decimal
from math import inf, nan

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from siftline_common.errors import InputError
from siftline_common.samples.prepare import label_text, prepare, prepare_batch
from siftline_common.schema import Column, Images, Sequences, Table

TABLE = Table((Column("heat"), Column("wind", ("2", "North", "South"))))
LAYOUTS = [Images((5, 5, 3)), Sequences((3, 2)), TABLE]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_caller_may_reuse_its_buffer(layout):
    buffer = np.ones((2, *layout.shape), layout.dtype)
    one, both = prepare(layout, buffer[0]), prepare_batch(layout, buffer)
    buffer[:] = 0
    assert_array_equal(one, np.ones((1, *layout.shape), layout.dtype), strict=True)
    assert_array_equal(both, np.ones((2, *layout.shape), layout.dtype), strict=True)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("empty", [[], np.array([])])
def test_an_empty_batch_has_the_layouts_shape(layout, empty):
    expected = np.empty((0, *layout.shape), layout.dtype)
    assert_array_equal(prepare_batch(layout, empty), expected, strict=True)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_sample_is_not_mistaken_for_a_batch(layout):
    with pytest.raises(InputError, match="put a single sample in a list"):
        prepare_batch(layout, np.ones(layout.shape, layout.dtype))


@pytest.mark.parametrize(
    ("row", "values"),
    [
        ({"wind": "South", "heat": 1.5, "operator": object()}, [1.5, 2]),
        ({" Heat": " 1,5 ", "WIND": " north "}, [1.5, 1]),
        ({"heat": Decimal("2.5"), "wind": 2.0}, [2.5, 0]),
        ({"heat": True, "wind": "West"}, [1, nan]),
        *[({"heat": gap, "wind": gap}, [nan, nan]) for gap in (None, nan, "", "NA")],
        *[({"heat": huge, "wind": "North"}, [nan, 1]) for huge in (inf, "-inf", 1e39, 10**400)],
        ([3, "South"], [3, 2]),
        (np.array(["3", "South"]), [3, 2]),
        (np.float32([inf, 2]), [nan, 2]),
        (np.float64([1e39, 2]), [nan, 2]),
        *[(np.float32([3, position]), [3, nan]) for position in (3, -1, 0.5)],
    ],
)
def test_a_row_becomes_finite_numbers_and_positions(row, values):
    assert_array_equal(prepare(TABLE, row), np.float32([values]), strict=True)
    for batch in [[row, row], *([np.stack([row, row])] if isinstance(row, np.ndarray) else [])]:
        assert_array_equal(prepare_batch(TABLE, batch), np.float32([values] * 2), strict=True)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"haet": 1, "wind": "North"}, "no column 'heat' .* it has haet, wind"),
        ({"heat": "warm", "wind": "North"}, "column 'heat': 'warm' is not a number"),
        ({"heat": "1_2", "wind": "North"}, "'1_2' is not a number"),
        ({"heat": "1,234", "wind": "North"}, "decimals or thousands"),
        ([1, 2, 3], r"2 values \(heat, wind\)"),
        ("12", "not a str"),
    ],
)
def test_a_bad_row_is_named_with_its_cause(row, message):
    with pytest.raises(InputError, match=f"sample 1: .*{message}"):
        prepare_batch(TABLE, [[1, "North"], row])


def test_columns_that_differ_in_case_only_stay_apart():
    table = Table((Column("t"), Column("T")))
    assert prepare(table, {"T": 2, "t": 1}).tolist() == [[1, 2]]
    with pytest.raises(InputError, match="no column 'T'"):
        prepare(table, {"t": 1})


def test_a_sequence_must_have_the_layouts_steps_and_channels():
    layout = Sequences((2, 1))
    assert_array_equal(prepare(layout, [1, inf]), [[[1], [nan]]])
    with pytest.raises(InputError, match=r"2 steps × 1 channels.*\(1, 2\)"):
        prepare(layout, [[1, 2]])


@pytest.mark.parametrize("label", [7, np.int64(7), 7.0, np.float32(7), " 7 ", "7.0", np.array(7)])
def test_every_spelling_of_a_number_is_one_label(label):
    assert label_text(label) == "7"


@pytest.mark.parametrize("label", [None, nan, np.float32(nan), "", " "])
def test_nothing_is_no_label(label):
    assert label_text(label) is None


@pytest.mark.parametrize("label", [[7], np.array([0, 1]), {"a": 1}, "x" * 201])
def test_a_label_is_one_short_value(label):
    with pytest.raises(InputError):
        label_text(label)
