import math
from types import SimpleNamespace

import pytest

from siftline_central.decisions import gate
from siftline_central.decisions.gauge import Gauge
from siftline_central.store.records import Evidence
from siftline_common.metric import Metric
from siftline_common.protocol.reports import Duel, Tally

NONE = Duel(1, 2)


def duel(*classes):
    """For each class: how many both got right, only the serving one, only the rival, neither."""
    cells = {4 * k + 3 - i: n for k, row in enumerate(classes) for i, n in enumerate(row) if n}
    return Duel(1, 2, outcomes=cells)


def release(metric="accuracy", **evidence):
    parts = {"older": NONE, "fresh": NONE, "by_site": {}, "taught": NONE, "canary": NONE}
    return SimpleNamespace(
        number=1,
        base=None,
        metric=Metric(metric),
        classes=("a", "b"),
        evidence=Evidence(**parts | evidence),
        score=0.9,
        scored_on=10**6,
        tuned=None,
        allowance=0,
    )


def objection(field_error=0, **evidence):
    return gate.objection(release(**evidence), field_error, {1: "north", 2: "south"})


def test_only_disagreements_and_one_more_set_the_standard_error():
    found = gate.compare(release(), duel([40, 0, 3, 7], [50]))
    assert (found.serving, found.rival, found.error) == pytest.approx((0.9, 0.93, 0.02))
    assert gate.hoped_gain(release(fresh=duel([40, 0, 3, 7], [50]))) == pytest.approx(0.05)


def test_balanced_accuracy_weighs_a_rare_class_as_much_as_a_common_one():
    found = gate.compare(release("balanced"), duel([980, 0, 10], [2, 8]))
    assert found.gain == pytest.approx((10 / 990 - 8 / 10) / 2)
    assert found.error == pytest.approx(math.sqrt(10 / 1980**2 + 9 / 20**2))


def test_little_evidence_rejects_what_is_clearly_worse_and_nothing_else():
    assert not objection()
    assert not objection(fresh=duel([10, 2, 1], [10, 1]))
    assert "clearly worse: 62.5% against 100.0% on 16" in objection(fresh=duel([5, 3], [5, 3]))


def test_a_lost_class_is_rejected_though_the_whole_is_better():
    assert "0 of 8 samples of “b” right" in objection(older=duel([900, 0, 50], [0, 8]))


def test_harm_at_one_site_is_rejected_though_the_whole_is_even():
    north, south = duel([200, 0, 15], [200]), duel([40, 8], [40, 7])
    assert "at south" in objection(fresh=north + south, by_site={1: north, 2: south})
    assert not objection(fresh=north + south, by_site={1: north, 3: south})  # it is revoked


def test_a_small_loss_that_the_whole_hides_shows_in_the_disputed_class():
    canary = duel([400, 5, 8], [60, 9, 1])
    assert not objection(canary=canary)
    assert "loses 9 samples and wins 1" in gate.harmed_where_disputed(release(canary=canary), [1])
    assert not gate.harmed_where_disputed(release(canary=canary), [0])


def test_old_samples_do_not_veto_once_the_serving_release_has_lost_as_much_in_the_field():
    older = duel([40, 10], [40, 10])
    assert objection(0.02, older=older)
    assert not objection(0.3, older=older)
    assert objection(0.3, fresh=older)


def test_classes_that_only_private_sites_hold_excuse_a_loss_up_to_the_allowance():
    rival = release(fresh=duel([450, 20], [510, 20]))
    assert "clearly worse" in gate.objection(rival, 0, {})
    rival.allowance = 0.02  # of the 4 points lost, and two standard errors are 1.3
    assert "clearly worse" in gate.objection(rival, 0, {})
    rival.allowance = 0.03
    assert not gate.objection(rival, 0, {})


def test_unlearning_a_class_is_rejected_with_no_held_out_sample():
    assert "unlearnt most" in objection(0.5, taught=duel([100], [2, 8]))


def tally(predicted, correct, mistakes=()):
    confidence = [0] * 9 + [sum(predicted)]
    return Tally(1, predicted, confidence, [], correct, dict(mistakes))


def read(gauge, *tallies, metric="accuracy", growth=1, duels=()):
    return gauge.read(release(metric), tallies, duels, growth)


STILL = tally([500, 500], [450, 450], {1: 50, 1001: 50})


def test_a_still_stream_costs_nothing_and_drift_costs_the_extra_mistakes():
    gauge = Gauge()
    assert [read(gauge, STILL).staleness for _ in range(4)] == pytest.approx([0] * 4, abs=0.01)
    drifted = read(gauge, tally([500, 500], [350, 350], {1: 150, 1001: 150}))
    assert (drifted.staleness, drifted.failing) == (pytest.approx(200), True)


def test_new_labels_make_a_release_stale_by_what_they_would_teach():
    assert read(Gauge(), STILL, growth=32).staleness == pytest.approx(100 / 2, abs=0.01)


def test_labelling_mostly_what_the_model_flags_does_not_skew_the_loss():
    # All 100 answers of b were checked, and half were wrong. A tenth of a's were, and all right.
    reading = read(Gauge(), tally([90_000, 100], [9000, 50], {1: 50}))
    assert reading.loss == pytest.approx(50 / 90_100, rel=0.1)  # unweighted, ten times that


def test_errors_count_by_the_queries_of_their_site():
    busy, quiet = tally([90_000], [1000]), tally([1000], [500], {1001: 500})
    assert read(Gauge(), busy, quiet).loss == pytest.approx(500 / 91_000, rel=0.02)


def test_without_labels_the_loss_follows_the_models_doubt():
    gauge = Gauge()
    read(gauge, tally([1000], []))
    doubtful = read(gauge, Tally(1, [1000], [0] * 8 + [1000]))
    assert doubtful.staleness == pytest.approx(1000 * (0.3 - 0.1), abs=0.01)


def test_missing_a_rare_class_is_stale_by_balanced_accuracy_and_hardly_by_accuracy():
    def staleness(metric):
        gauge = Gauge()
        for _ in range(3):
            read(gauge, tally([990, 10], [990, 10]), metric=metric)
        return read(gauge, tally([1000], [990], {1001: 10}), metric=metric).staleness

    assert [staleness("accuracy"), staleness("balanced")] == pytest.approx([10, 500])


def test_wear_is_what_retrains_gained_over_the_age_of_what_they_replaced():
    gauge, wear = Gauge(), []
    for number in (1, 2, 3):
        serving = release()
        serving.number, serving.base = number, number - 1
        gained = Duel(number, number - 1, outcomes=duel([46, 4], [46, 4]).outcomes)
        wear += [gauge.read(serving, [STILL], [gained], 1).wear for _ in range(4)]
    assert wear == pytest.approx([0] * 8 + [1000 * 0.08 / 4] * 4)


def test_flawless_periods_of_any_size_cost_nothing():
    for count in range(8000, 8010):
        gauge = Gauge()
        losses = [read(gauge, tally([count], [count])).loss for _ in range(4)]
        assert min(losses) >= 0
        assert losses == pytest.approx([0] * 4, abs=1e-6)


def test_a_rival_is_credited_only_with_what_it_surely_gains():
    def saved(wins):
        reading = read(Gauge(), STILL, duels=[duel([100 - wins, 0, wins])])
        return reading.staleness - reading.rivals[2]

    assert [saved(24), saved(3)] == pytest.approx([240, 1000 * (0.03 - 3 * 0.02)])
