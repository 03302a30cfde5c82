import numpy as np
import pytest

from siftline_central.store.database import Identity, Store
from siftline_central.store.samples import INITIAL, MEASURING_AUDITS, LabelledBy
from siftline_common.protocol.parcels import LateLabel, Sample
from siftline_common.schema import Column, Table

RAW = np.float32(0).tobytes()


@pytest.fixture
def samples(tmp_path):
    store = Store(tmp_path / "db", Identity("p", b"", Table((Column("x"),))), durable=False)
    yield store.samples
    store.close()


def labels(samples):
    return [(each.sample.label, each.labelled_by) for each in samples.after()]


def test_each_label_records_who_gave_it(samples):
    samples.add(INITIAL, 0, [Sample(0, RAW, "a")], 0)
    samples.add(1, 1, [Sample(0, RAW, "b"), *(Sample(i, RAW, None) for i in range(1, 5))], 0)
    samples.take_late_labels(1, [LateLabel(1, "c", 1)])
    samples.label([(4, "d")])
    samples.label([(5, "e")], LabelledBy.TEACHER)
    by = ["initial", "site", "site", "operator", "teacher"]
    assert labels(samples) == [*zip("abcde", by, strict=True), (None, None)]


def test_a_teacher_yields_to_everyone_and_leaves_audit_samples_alone(samples):
    sent = [Sample(0, RAW, "a"), Sample(1, RAW, None, 0), Sample(2, RAW, None)]
    samples.add(1, 1, [*sent, Sample(3, RAW, None)], 0)
    everything = [(position, "t") for position in range(1, 5)]
    assert samples.label(everything, LabelledBy.TEACHER) == 2
    samples.take_late_labels(1, [LateLabel(2, "b", 1)])
    samples.label([(4, "c")])
    assert samples.label(everything, LabelledBy.TEACHER) == 0
    assert labels(samples) == [("a", "site"), (None, None), ("b", "site"), ("c", "operator")]


def test_a_deleted_sample_stays_deleted_and_its_position_stays_empty(samples):
    sent = [Sample(0, RAW, "a"), Sample(1, RAW, None, 0), Sample(2, RAW, "b", 0)]
    samples.add(1, 1, sent, 0)
    assert samples.counts() == (3, 2, 2)
    assert samples.remove(np.array([3, 3, 9])) == 1
    assert (samples.counts(), samples.labels()) == ((2, 1, 1), ["a"])
    assert samples.add(1, 1, sent, 0) == 0
    assert samples.add(2, 1, sent[2:], 0) == 1
    assert [each.position > 3 for each in samples.after(2)] == [True]


def test_unlabelled_audit_samples_do_not_push_labelled_ones_out_of_measuring(samples):
    sent = (Sample(i, RAW, "a" if i < 5 else None, 0) for i in range(2 * MEASURING_AUDITS))
    samples.add(1, 1, sent, 0)
    assert samples.measuring().positions.tolist() == [1, 2, 3, 4, 5]


def test_an_audit_sample_that_may_have_taught_never_measures_again(samples):
    samples.add(1, 1, (Sample(i, RAW, "a", 0) for i in range(MEASURING_AUDITS + 10)), 0)
    samples.remove(range(100, 200))
    assert samples.measuring().positions[0] == 11
