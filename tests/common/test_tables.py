import csv
import gzip
import io
from math import nan

import pytest
from numpy.testing import assert_array_equal

from siftline_common.errors import InputError
from siftline_common.samples.prepare import prepare_batch
from siftline_common.samples.readers import read_data
from siftline_common.schema import Column, Table

CLEAN = "heat,wind,state\n1.5,N,ok\n-2,S,fault\n,N,\n1200.25,,ok\n"
LAYOUT = Table((Column("heat"), Column("wind", ("N", "S"))), "state")
VALUES = [[1.5, 0], [-2, 1], [nan, 0], [1200.25, nan]]
LABELS = ["ok", "fault", None, "ok"]


@pytest.fixture
def read(tmp_path):
    def read(content, name="data.csv", **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_data(path, **{"label": "state", **options})

    return read


def one_column(cells, name="x", delimiter=";"):
    return f"{name}{delimiter}y{delimiter}state\n" + "".join(
        f"{cell}{delimiter}0{delimiter}ok\n" for cell in cells
    )


def with_labels(*labels):
    return "x,state\n" + "".join(f'1,"{label}"\n' for label in labels)


SAVED = {
    "clean": CLEAN,
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "Windows line ends": CLEAN.replace("\n", "\r\n"),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "thousands points": CLEAN.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
    "thousands commas": CLEAN.replace("1200.25", '"1,200.25"'),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,\n  \n"),
    "title": "Line 3, March\n\n" + CLEAN,
    "padded title": "Line 3,,\n,,\n" + CLEAN,
    "title that names the label": "state\n" + CLEAN,
    "separator hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "stray spaces": CLEAN.replace(",", " , ").replace("\n", "\u00a0\n"),
    "NA": "heat,wind,state\n1.5,N,ok\n-2,S,fault\nNA,N,NA\n1200.25,NA,ok\n",
    "short row": CLEAN.replace(",N,\n", ",N\n"),
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "repeated header": CLEAN.replace("-2,", "heat,wind,state\n-2,"),
    "index column": ",heat,wind,state\n0,1.5,N,ok\n1,-2,S,fault\n2,,N,\n3,1200.25,,ok\n",
    "label in another case": CLEAN.replace(",,ok", ",,OK"),
}


@pytest.mark.parametrize("layout", [None, LAYOUT], ids=["inferred", "given"])
@pytest.mark.parametrize("form", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(read, form, layout):
    train = read(SAVED[form], layout=layout).train
    assert train.layout == LAYOUT
    assert_array_equal(train.inputs, VALUES)
    assert train.labels.tolist() == LABELS


def test_a_clean_compressed_table_needs_no_notes(read):
    data = read(gzip.compress(CLEAN.encode()), name="run [1]*.CSV.GZ")
    assert_array_equal(data.train.inputs, VALUES)
    assert (data.notes, data.test, data.train.sites) == ([], None, None)


def test_a_row_is_prepared_alike_from_a_file_and_from_a_caller(read):
    text = one_column(["$3", "(4)", "50%", "inf", "#N/A"], delimiter=",").replace(",0,", ", Wet ,")
    train = read(text).train
    assert_array_equal(train.inputs[:, 0], [3, -4, 0.5, nan, nan])
    assert_array_equal(prepare_batch(train.layout, csv.DictReader(io.StringIO(text))), train.inputs)


def test_rows_keep_their_order_in_a_long_file(read):
    assert read(one_column(range(1000, 0, -1))).train.inputs[:, 0].tolist() == [*range(1000, 0, -1)]


def test_site_and_ignored_columns_are_not_inputs(read):
    train = read(
        "Gate,who,x,state\n1,a,5,ok\nNA,b,6,ok\n", site_column="gate", ignore=["who"]
    ).train
    assert train.layout.columns == (Column("x"),)
    assert train.sites.tolist() == ["1", "NA"]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (CLEAN, {"label": None}, "--label; the columns are heat, wind, state"),
        (CLEAN.replace(",", ";"), {"label": "stat"}, "no column 'stat'; the nearest is 'state'"),
        (CLEAN, {"ignore": ["zzz"]}, "--ignore: there is no column 'zzz'; it has heat, wind"),
        (CLEAN, {"site_column": "wind"}, "line 5, column 'wind': the row names no site"),
        (CLEAN, {"site_column": "state"}, "both the label and the site"),
        (CLEAN, {"ignore": ["heat", "wind"]}, "no column is left"),
        (CLEAN + "broken,N,ok\n", {}, "line 6, column 'heat': 'broken' is not a plain number"),
        (CLEAN + "broken,N,ok\n", {"layout": LAYOUT}, "line 6, column 'heat': 'broken'"),
        (CLEAN + "1,5,N,ok\n", {}, "line 6 has 4 cells, and the header names 3"),
        (CLEAN + "Exported on Monday\n", {}, "line 6 has one cell"),
        (CLEAN + ",Total,3\n", {}, "line 6, column 'wind': 'Total' starts a row of totals"),
        (CLEAN + '1,"N,ok\n2,S,ok\n', {}, "line 6: a quoted cell does not end"),
        (CLEAN + '1,"N,ok\n2,S",ok\n', {}, "line 6: .* looks like the next row"),
        (CLEAN.replace("wind", "heat"), {}, "columns 1 and 2 are both named 'heat'"),
        (CLEAN.replace("fault", "défaut").encode("cp1252"), {}, "line 3 is not UTF-8"),
        (CLEAN, {"name": "data.csv.gz"}, "not a gzip file"),
        ("wind,state\nN,ok\n", {"layout": LAYOUT}, "no column 'heat', which the model needs"),
        ("", {}, "the file is empty"),
        ("heat,state\n", {}, "no rows under the header"),
        ("heat,state\n1,\n", {}, "no sample has a label"),
        (one_column(["850", "1.234"]), {}, "line 3, column 'x': '1.234' could have decimals or"),
        (one_column(["1,5", "2,5", "3.5"]), {}, "line 4, column 'x': '3.5'"),
        (one_column(f"{n} kg" for n in range(30)), {}, "line 2, column 'x': '0 kg'"),
        (one_column([0, 1] * 20 + ["l"]), {}, "line 42, column 'x': 'l'"),
        (with_labels("EU", "AS", "NA"), {}, "line 4, column 'state': .* 'NA' could be a class"),
        (with_labels("a" * 201), {}, "line 2, column 'state': .* the limit is 200"),
        (with_labels(*range(1001)), {}, "1,001 different labels"),
    ],
    ids=lambda value: value[-30:] if isinstance(value, str) else "",
)
def test_a_mistake_names_the_file_the_place_and_the_cause(read, content, options, message):
    with pytest.raises(InputError, match=rf"data\.csv.*{message}"):
        read(content, **options)


def test_other_columns_settle_whether_a_mark_is_for_thousands(read):
    assert read("a;b;c;state\n1.250;1,250;0,5;ok\n").train.inputs.tolist() == [[1250, 1.25, 0.5]]


@pytest.mark.parametrize(
    ("written", "labels"),
    [
        (["None", "scratch", "N/A"], ["None", "scratch", None]),
        (["Na", "K", "nan"], ["Na", "K", None]),
        (["+", "-"], ["+", "-"]),
        (["a", "A"], ["a", "A"]),
        (["Good", "good", "good.", "good"], ["good"] * 4),
        (["1.0", "1", "2,0", "2.5"], ["1", "1", "2", "2.5"]),
        (["caf\u00e9", "cafe\u0301"], ["café"] * 2),
    ],
)
def test_labels_are_told_from_spellings_and_from_missing_values(read, written, labels):
    assert read(with_labels(*written)).train.labels.tolist() == labels


@pytest.mark.parametrize(
    "cells",
    [
        ["2024-03-01 10:00:00", "2024-03-01T11:00:00Z"],
        ["01.03.2024", "02.03.2024"],
        ["3/1/24", "3/2/24"],
        ["1 Mar 2024", "2 Mar 2024"],
        ["10:30", "11:30"],
        [f"order-{n}" for n in range(30)],
    ],
)
def test_dates_and_text_identifiers_are_left_out_with_a_note(read, cells):
    data = read(one_column(cells))
    assert data.train.layout.columns == (Column("y"),)
    [note] = data.notes
    assert "'x'" in note
    assert "left out" in note


@pytest.mark.parametrize(("name", "cells"), [("x", range(30)), ("part_id", [7, 3, 9])])
def test_a_numeric_identifier_is_kept_and_pointed_out(read, name, cells):
    data = read(one_column(cells, name))
    assert data.train.layout.columns[0] == Column(name)
    assert f"--ignore {name}" in data.notes[0]


def test_numbers_among_frequent_text_are_categories_with_a_note(read):
    data = read(one_column(["2", "10", "more"] * 3))
    assert data.train.layout.columns[0].categories == ("2", "10", "more")
    assert "read as categories" in data.notes[0]


def test_only_the_hundred_most_frequent_categories_are_kept(read):
    data = read(one_column(["rare"] + [f"c{n}" for n in range(100)] * 3))
    assert data.train.layout.columns[0].categories == tuple(f"c{n}" for n in range(100))
    assert_array_equal(data.train.inputs[:3, 0], [nan, 0, 1])
    assert "101 different values" in data.notes[0]


def test_a_given_layout_finds_its_columns_by_name_and_needs_no_label(read):
    train = read("extra, WIND ,Heat\nz,S,4\nz,W,5\n", label=None, layout=LAYOUT).train
    assert_array_equal(train.inputs, [[4, 1], [5, nan]])
    assert train.labels.tolist() == [None, None]
