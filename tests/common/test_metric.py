import numpy as np
import pytest

from siftline_common.console import metric_overrides
from siftline_common.errors import InputError
from siftline_common.metric import Metric
from siftline_common.release.scoring import score_answers

CLASSES = ("ok", "dent", "scratch")
DENTS = Metric("recall", "dent", 0.01)


def scored(metric, **pairs):
    """`ok_dent=3` is three samples of ok that were answered dent."""
    rows = [pair.split("_") for pair, count in pairs.items() for _ in range(count)]
    return score_answers(metric, CLASSES, *np.array(rows, object).reshape(-1, 2).T)


def test_always_answering_ok_looks_good_only_by_accuracy():
    metrics = Metric("accuracy"), Metric("balanced"), DENTS
    assert [scored(m, ok_ok=990, dent_ok=10) for m in metrics] == pytest.approx([0.99, 0.5, 0])


def test_recall_is_cut_by_as_much_as_false_alarms_exceed_their_rate():
    assert scored(DENTS, ok_ok=990, ok_dent=10, dent_dent=8, dent_ok=2) == pytest.approx(0.8)
    assert scored(DENTS, ok_ok=960, ok_dent=40, dent_dent=8, dent_ok=2) == pytest.approx(0.2)
    assert scored(DENTS, ok_dent=1000, dent_dent=10) == pytest.approx(0.01)


def test_confusing_two_other_classes_is_no_false_alarm():
    assert scored(DENTS, ok_scratch=500, dent_dent=10) == 1


def test_a_class_that_the_model_lacks_counts_as_a_class():
    assert scored(Metric("balanced"), ok_ok=90, dent_dent=9, crack_ok=1) == pytest.approx(2 / 3)


@pytest.mark.parametrize("metric", [Metric("accuracy"), Metric("balanced"), DENTS])
def test_no_samples_give_no_score(metric):
    assert scored(metric) is None


def test_recall_needs_a_sample_of_its_class():
    assert scored(DENTS, ok_ok=5) is None


@pytest.mark.parametrize(
    ("counts", "name"),
    [([198, 2], "balanced"), ([500, 480, 20], "balanced"), ([500, 499, 1], "accuracy")],
)
def test_skewed_data_is_balanced_by_default_but_a_typo_is_no_skew(counts, name):
    assert Metric().resolved(np.array(counts)).name == name


def test_mistakes_in_naming_a_metric_are_told():
    with pytest.raises(InputError, match="go together"):
        Metric("recall")
    with pytest.raises(InputError, match="did you mean 'dent'"):
        Metric("recall", "dnet").check(CLASSES)
    with pytest.raises(InputError, match="recall:dent@1%"):
        metric_overrides("f1")
