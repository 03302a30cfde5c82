"""Sparse rows: files, live samples, and the link."""

import gzip

import numpy as np
import pytest
from scipy import sparse
from sklearn.datasets import dump_svmlight_file, load_svmlight_file

from siftline_common.compression import compress
from siftline_common.errors import InputError, ProtocolError
from siftline_common.samples import codec
from siftline_common.samples.prepare import prepare, prepare_batch
from siftline_common.samples.readers import read_data
from siftline_common.samples.sparse_codecs import Pairs, Postings
from siftline_common.samples.svmlight import line_of
from siftline_common.schema import MAX_INDEX, Images, Sparse, from_bytes, to_bytes
from siftline_common.summaries.views import count_inputs, fit_views, view_names
from tests.rigs import mails

LAYOUT = Sparse(3)


def pairs(inputs):
    return [dict(row[:-1].tolist()) for row in inputs]


def read(tmp_path, text, name="rows.svm", **options):
    content = text.encode()
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    return read_data(tmp_path / name, **options).train


@pytest.mark.parametrize("name", ["rows.svm", "ROWS.SVM.gz"])
def test_a_file_as_tools_and_people_write_it(tmp_path, name):
    text = "\ufeff# title\r\n+1 qid:4 7:.5\t2:1e1 # note\r\n\r\n-1.0 3:0\n1 1:-2 \n9:1\n? 1:1"
    data = read(tmp_path, text, name)
    assert data.labels.tolist() == ["1", "-1", "1", None, None]
    assert pairs(data.inputs) == [{2: 10, 7: 0.5}, {}, {1: -2}, {9: 1}, {1: 1}]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1 3:1 4", "line 2: '4' is not INDEX:VALUE"),
        ("1 3:1,5", "line 2: '3:1,5' is not INDEX:VALUE"),
        ("1 3:1 3:2", "line 2: the index 3 occurs twice"),
        ("1 3:nan", "line 2: the value at index 3 is not"),
        ("1 3:1e99", "line 2: the value at index 3 is not"),
        ("1 -1:1", "line 2: the index -1 is not"),
        ("1 1.5:1", "line 2: the index 1.5 is not"),
        ("1 4194304:1", "from 0 to 4,194,303"),
        ("1,2 3:1", "line 2: '1,2' is several labels"),
        ("label,words", "line 2: 'label,words' is no row"),
        pytest.param(
            "1 " + " ".join(f"{i}:1" for i in range(2**16)), "the limit is 65,535", id="long"
        ),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, f"0 1:1\n{line}\n")


def test_an_empty_file_and_another_kind_of_model_are_refused(tmp_path):
    with pytest.raises(InputError, match="has no rows"):
        read(tmp_path, "# nothing\n")
    with pytest.raises(InputError, match="sparse rows, and the model takes images"):
        read(tmp_path, "0 1:1", layout=Images((8, 8)))


def test_written_lines_read_back_exactly(tmp_path):
    labels = ["not spam", "a:b#c%20", "+1", "?", "1,2", "größe", ""]
    row = prepare(LAYOUT, {MAX_INDEX: 1 / 3, 0: -1e-30, 5: 100})[0]
    data = read(tmp_path, "\n".join(line_of(label, row) for label in labels))
    assert data.labels.tolist() == [label or None for label in labels]
    assert to_bytes(data.inputs) == row.tobytes() * len(labels)
    empty = read(tmp_path, f"spam 1:1\nspam\n7\n{line_of('ham', row[-1:])}")
    assert (empty.labels.tolist(), pairs(empty.inputs)[1:]) == (
        ["spam", "spam", "7", "ham"],
        [{}] * 3,
    )


@pytest.mark.parametrize("zero_based", [False, True])
def test_a_matrix_that_scikit_learn_loads_means_the_same_as_its_file(tmp_path, zero_based):
    path = tmp_path / "rows.svm"
    dump_svmlight_file(
        [[1, 0, 2], [0, 0, 0], [0, 3, 0]], [0, 1, 1], str(path), zero_based=zero_based
    )
    data, matrix = read_data(path).train, load_svmlight_file(path)[0]
    for form in matrix, sparse.csc_array(matrix), matrix.toarray(), list(matrix), data.inputs:
        assert to_bytes(prepare_batch(data.layout, form)) == to_bytes(data.inputs)


def test_the_forms_of_a_live_sample():
    for sample in {3: 2, 1: 1}, {"1": "1", "3": 2}, "3:2 1:1", [(1, 1), (3, 2)], [1, 0, 2]:
        assert pairs(prepare(LAYOUT, sample)) == [{1: 1, 3: 2}]
    assert pairs(prepare_batch(LAYOUT, [{}, ""])) == [{}, {}]
    for sample in {"word": 1}, "1 3:2", None, np.ones((3, 3)), sparse.eye(2), {1: None}:
        with pytest.raises(InputError):
            prepare(LAYOUT, sample)


@pytest.mark.parametrize("kind", [Pairs(), Postings()])
def test_codecs_lose_nothing(kind):
    rng = np.random.default_rng(0)
    reals = [dict(zip(rng.choice(50, 20), rng.normal(size=20), strict=True)) for _ in range(30)]
    for rows in [{}], [{}, {0: -3e38, MAX_INDEX: 1e-45}, {}], reals, mails(100).inputs:
        inputs = prepare_batch(LAYOUT, rows)
        decoded = kind.decode(kind.encode(inputs, LAYOUT), LAYOUT, len(inputs))
        assert to_bytes(decoded) == to_bytes(inputs)
        assert pairs(from_bytes(LAYOUT, to_bytes(decoded))) == pairs(inputs)


def test_a_word_among_a_million_costs_about_a_byte():
    data = mails(100)
    entries = sum(len(row) - 1 for row in data.inputs)
    assert len(codec.encode(data.inputs, data.layout)[1]) < 1.1 * entries
    assert codec.fidelities(data.layout) == ["lossless"]


def test_damaged_rows_are_refused():
    for rows in [[2, 1], [1, 1], [-1, 0]], [[1, np.nan], [-1, 0]], [[1, 1]], [[-1, 0]] * 2:
        with pytest.raises(ProtocolError):
            Pairs().decode(compress(np.float32(rows).tobytes()), LAYOUT, 1)
    data = Postings().encode(mails(5).inputs, LAYOUT)
    for place in range(0, len(data), 7):
        with pytest.raises(ProtocolError):
            Postings().decode(data[:place], LAYOUT, 5)
    with pytest.raises(ProtocolError):
        Postings().decode(data, LAYOUT, 4)


def test_views_show_that_other_features_occur():
    data, same, other = mails(600), mails(600, seed=1), mails(600, vocabulary=1)
    views = fit_views(data.layout, data.inputs)
    usual, still, moved = (count_inputs(views, d.layout, d.inputs) for d in (data, same, other))
    assert len(view_names(views, data.layout)) == len(views)
    assert abs(moved - usual).max() > 2 * abs(still - usual).max()
