import numpy as np
import pytest

from siftline_edge.auto import Auto
from siftline_edge.selectors import UNKNOWN_CLASS, UNLABELLED, Batch, load_selector

SURE = np.eye(3)
TORN = [0.5, 0.5, 0]


def batch(probabilities, labels=UNLABELLED, start=0, embeddings=None, **changes):
    """Unless they are given, the embeddings are all about equally far apart."""
    count = len(probabilities)
    fields = {
        "ids": 2**62 + start + np.arange(count),
        "inputs": np.zeros((count, 1)),
        "probabilities": np.array(probabilities, np.float32),
        "embeddings": apart(count, start) if embeddings is None else np.array(embeddings),
        "labels": np.broadcast_to(labels, count),
        "classes": ("a", "b", "c"),
        "release": 1,
    }
    return Batch(**fields | changes)


def apart(count, seed=0):
    return np.random.default_rng(seed).normal(size=(count, 100)).astype(np.float32)


def settled(classes=(0, 1, 2)):
    """After so much sure traffic, the draw and freshness move a score by under 1%."""
    auto, labels = Auto(), np.resize(classes, 3000)
    auto.score(batch(SURE[labels], labels, start=-3000, embeddings=apart(3000, seed=9999)))
    return auto


def about(values):
    return pytest.approx(values, abs=0.02)


@pytest.mark.parametrize("label", [UNLABELLED, 0, 1, 2])
def test_doubt_is_the_value_whichever_plausible_label_a_sample_has(label):
    scores = settled().score(batch([[0.5, 0.4, 0.1], [0.7, 0.2, 0.1]], label))
    assert scores == about([1 - 0.1, 1 - 0.5])


def test_a_label_that_the_model_rules_out_is_taken_for_noise():
    assert settled().score(batch([TORN, TORN], [1, 2])) == about([1, 0])


def test_scattered_confident_mistakes_are_noise():
    labels = np.where(np.arange(500) % 10, 0, 1 + np.arange(500) // 10 % 2)
    scores = settled().score(batch(SURE[[0] * 500], labels))
    assert scores[labels > 0].mean() < 0.03


def cluster(count, seed=1):
    return 3 * apart(1, seed=5) + apart(count, seed)


def test_confident_mistakes_that_cluster_and_agree_are_drift():
    scores = settled().score(batch(SURE[[0] * 6], 1, embeddings=cluster(6)))
    assert scores[0] == about(1)


def test_drift_is_found_one_sample_at_a_time_and_then_needs_no_label():
    auto = settled()
    for i, point in enumerate(cluster(5)):
        auto.score(batch([SURE[0]], 1, start=i, embeddings=[point]))
    assert auto.score(batch([SURE[0]], start=1000, embeddings=cluster(1, seed=2))) == about([1])


def test_a_cluster_of_mistakes_counts_only_as_far_as_its_labels_agree():
    scores = settled().score(batch(SURE[[0] * 6], [1, 1, 1, 2, 2, 2], embeddings=cluster(6)))
    assert scores[0] == about(3 / 5)


def test_two_like_mistakes_side_by_side_are_drift_unless_that_mistake_is_common():
    def twin_score(others):
        auto = settled()
        auto.score(batch(SURE[[0] * 300], np.arange(300) < others, start=3000))
        return auto.score(batch(SURE[[0] * 2], 1, start=4000, embeddings=cluster(2)))[0]

    assert twin_score(others=0) == about(1)
    assert twin_score(others=120) < 0.5


def test_after_a_restart_the_spool_does_not_outrank_the_same_traffic_fresh():
    auto, chances = Auto(), [[0.5, 0.25, 0.25], [0.25, 0.5, 0.25], [0.25, 0.25, 0.5]] * 100
    spooled = auto.score(batch(chances, revisit=True))
    assert spooled.mean() < auto.score(batch(chances, start=1000)).mean() / 2


def test_a_copy_of_a_sample_from_before_a_restart_is_a_copy_though_its_id_is_lower():
    auto, points = settled(), apart(1)
    auto.score(batch([TORN], start=2**40, embeddings=points))
    assert auto.score(batch([TORN], embeddings=points)) == about([0.1])


def test_a_mistake_that_is_labelled_again_and_again_is_not_its_own_cluster():
    auto = settled()
    for _ in range(8):
        assert auto.score(batch([SURE[0]], 1, revisit=True)) == about([0])


def test_a_class_that_the_model_lacks_goes_before_everything():
    scores = Auto().score(batch([TORN, SURE[0]], [0, UNKNOWN_CLASS]))
    assert scores[1] > 1 >= scores[0]


def test_without_labels_doubt_counts_more_near_a_class_that_is_seldom_predicted():
    scores = settled(classes=(0, 1)).score(batch([[0.9, 0.1, 0], [0.9, 0, 0.1]]))
    assert scores == about([0.2, 1 - 0.8**4])


def test_a_lone_confident_mistake_on_a_rare_class_is_kept():
    auto = settled(classes=(0, 1))
    assert auto.score(batch([[0.99, 0.01, 0], [0.99, 0, 0.01]], [1, 2])) == about([0, 1])


@pytest.mark.parametrize("size", [1, 4])
def test_copies_keep_a_tenth_of_their_value_in_one_batch_or_across_several(size):
    auto, points = settled(), apart(2)[[0, 0, 1, 0]]
    scores = [
        auto.score(batch([TORN] * size, start=i, embeddings=points[i : i + size]))
        for i in range(0, 4, size)
    ]
    assert np.concatenate(scores) == about([1, 0.1, 1, 0.1])


def test_a_copy_that_is_harder_than_its_original_keeps_the_difference():
    scores = settled().score(batch([[0.8, 0.2, 0], TORN], embeddings=apart(1)[[0, 0]]))
    assert scores == about([0.4, 1 - 0.9 * 0.4])


def test_a_likeness_that_marks_a_copy_within_a_burst_does_not_much_later():
    points = apart(40)
    points[1] = points[0] + 0.6 * points[1]  # 0.18 of the usual squared distance
    points[39] = points[2] + 0.6 * points[39]
    ids = 2**62 + np.append(np.arange(39), 500)
    scores = settled().score(batch([TORN] * 40, embeddings=points, ids=ids))
    assert scores[1] < 0.2 < 0.8 < scores[39]


def test_a_late_label_makes_a_sample_no_copy_of_itself_or_of_its_later_copies():
    auto, points = settled(), apart(1)[[0, 0]]
    auto.score(batch([TORN] * 2, embeddings=points))
    assert auto.score(batch([TORN], 0, embeddings=points[:1], revisit=True)) == about([1])
    assert auto.score(batch([TORN], 0, 1, points[:1], revisit=True)) == about([0.1])


def test_a_new_release_starts_a_new_memory_and_may_bring_other_shapes():
    auto = settled()
    auto.score(batch([TORN], embeddings=[[1.0] * 100]))
    later = batch([[*TORN, 0]], 0, 1, [[1.0] * 7], release=2, classes=("a", "b", "c", "d"))
    assert auto.score(later) == about([1])


def test_where_all_traffic_is_in_doubt_a_draw_decides_and_old_samples_give_way():
    auto, chances = Auto(), [[0.5, 0.25, 0.25], [0.25, 0.5, 0.25], [0.25, 0.25, 0.5]] * 100
    traffic = batch(chances)
    fresh = auto.score(traffic)
    usual = 0.75 * 300 / (300 + 20)
    assert np.median(fresh / (0.75 * traffic.draws ** (usual / (1 - usual)))) == about(1)
    old = auto.score(batch(chances, release=2, revisit=True))
    assert np.median(old / fresh) == about(1 - usual)


def test_value_is_per_byte():
    scores = settled().score(batch([TORN] * 3, costs=np.array([0.5, 1, 4])))
    assert scores == about([2, 1, 0.25])


def test_wild_outputs_get_finite_scores_and_spoil_no_others():
    points = apart(4)
    points[0], points[1] = np.nan, 1e38
    scores = settled().score(batch([[np.nan] * 3, TORN, TORN, SURE[0]], 0, embeddings=points))
    assert np.isfinite(scores).all()
    assert scores[2:] == about([1, 0])


def test_each_site_has_its_own_and_they_score_alike():
    random = np.random.default_rng(0)
    traffic = batch(random.dirichlet([1, 1, 1], 700), random.integers(-2, 3, 700))
    one, other = load_selector("auto"), load_selector("auto")
    assert one is not other
    assert (one.score(traffic) == other.score(traffic)).all()
