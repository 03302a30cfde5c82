"""The spool, late labels, audits and reports, with a real coordinator at the other end."""

import numpy as np
import pytest

from siftline_edge import outbox
from siftline_edge.predictor import observe
from tests.rigs import points

HOUR = 3600
NO_AUDIT = {"site__audit_share": 0}
SURE_RIGHT, NEAR_BOUNDARY = [3.0, 0.0], [0.0, 0.0]


def test_a_full_spool_keeps_the_most_valuable(rig):
    rig = rig(agent__spool_samples=3, **NO_AUDIT)
    rig.site.link.cut(until=rig.fleet.clock.now + HOUR)
    rig.wait(100)
    rig.predict([SURE_RIGHT] * 3)
    valuable = rig.predict([NEAR_BOUNDARY] * 3)
    rig.predict([SURE_RIGHT] * 3)
    rig.site.restart()
    rig.wait(2 * HOUR)
    assert set(rig.stored()) == set(valuable)
    assert (rig.counters.seen, rig.counters.spooled, rig.counters.evicted) == (9, 6, 3)


def test_what_waits_is_scored_again_by_a_new_release(rig):
    rig = rig(selector="margin", share=0, **NO_AUDIT)
    data = points(20, seed=1)
    rig.predict(data.inputs)
    rig.retrain()
    scores = [row[0] for row in rig.site.database.execute("SELECT score FROM spool ORDER BY id")]
    probabilities, _ = rig.site.core.model.run(data.inputs)
    assert rig.site.core.model.number == 2
    assert scores == pytest.approx(1 - abs(probabilities[:, 0] - probabilities[:, 1]), abs=1e-5)


def test_a_confident_mistake_labelled_hours_later_is_still_selected(rig):
    rig = rig(selector="loss", share=0.001, agent__spool_samples=5, **NO_AUDIT)
    (mistake,) = rig.predict([SURE_RIGHT])
    data = points(999, seed=1)
    others = rig.predict(data.inputs)
    rig.wait(6 * HOUR)
    rig.site.restart()
    assert all(rig.label(*zip(others, data.labels, strict=True), (mistake, "left")))
    rig.wait(HOUR)
    assert {id_: sample.label for id_, sample in rig.stored().items()} == {mistake: "left"}


def test_a_label_for_a_sent_sample_travels_alone_and_the_last_one_stands(rig):
    rig = rig(link__duplication=0.5, link__jitter="20s", agent__label_window="0", **NO_AUDIT)
    (id_,) = rig.predict([NEAR_BOUNDARY])
    for label in ("left", "right", "LEFT"):
        assert rig.label((id_, label)) == [True]
        rig.wait(30)
    rig.wait(HOUR)
    assert rig.stored()[id_].label == "left"
    assert rig.counters.sent == 1


def test_a_label_for_an_expired_id_is_counted_and_the_caller_told(rig):
    rig = rig(selector="loss", agent__label_window="5kB", **NO_AUDIT)
    ids = rig.predict(points(1000).inputs)
    assert rig.label((ids[0], "left"), (ids[-1], "left"), ("made-up", "left")) == [
        False,
        True,
        False,
    ]
    assert rig.counters.labels_expired == 2
    assert rig.counters.never_labelled > 700


def test_weighted_audit_samples_estimate_all_traffic_without_bias(rig):
    rig = rig(budget="40kB/day", site__audit_share=0.5)
    data = points(40_000, seed=1)
    for batch in np.split(data.inputs, 200):
        rig.predict(batch)
        rig.wait(900)
    rig.wait(24 * HOUR)
    audits = [sample for sample in rig.stored().values() if sample.audit_level is not None]
    weights = np.array([2.0**sample.audit_level for sample in audits])
    firsts = np.array([np.frombuffer(sample.raw, np.float32)[0] for sample in audits])
    assert len(audits) < len(rig.stored()) * 0.55
    assert weights.sum() == pytest.approx(40_000, rel=0.15)
    # Selected samples crowd around zero. A uniform draw of a normal has a mean size of 0.8.
    assert np.average(abs(firsts), weights=weights) == pytest.approx(0.8, abs=0.08)


def test_audit_samples_measure_and_stay_out_of_training(rig):
    rig = rig(site__audit_share=1)
    data = points(80, seed=1)
    rig.predict(data.inputs, data.labels)
    rig.wait(HOUR)
    rig.retrain()
    audits = sum(sample.audit_level is not None for sample in rig.stored().values())
    release = rig.store.history.current()
    assert (release.scored_on, release.training_samples) == (10 + audits, 90 + 80 - audits)
    assert release.score > 0.8


def test_a_release_of_a_new_concept_evicts_the_waiting_samples_of_the_old(rig):
    rig = rig(share=0.3, selector="random", site__audit_share=0)
    rig.stream(3)
    waiting, evicted = rig.state.waiting, rig.counters.evicted
    rig.stream(3, lambda _, data: np.where(data.labels == "left", "right", "left"))
    rig.retrain()
    assert rig.store.history.current().outdated_samples > 100
    assert rig.counters.evicted - evicted == pytest.approx(waiting, rel=0.4)


def test_on_a_thin_link_a_report_tells_of_one_release_and_counts_all_traffic(rig):
    rig = rig(budget="10kB/day")
    for _ in range(3):
        rig.stream(1)
        rig.retrain()
    rig.stream(1)
    rig.wait(48 * HOUR)
    *_, (_, _, _, report) = rig.store.sites.reports_after(0)
    assert [tally.release for tally in report.tallies] == [0, 4]
    assert rig.store.sites.all()[0].seen == rig.counters.seen


def test_reports_cover_all_traffic_once_though_nothing_is_sent(rig):
    rig = rig(share=0, link__loss=0.3, link__duplication=0.5)
    for _ in range(10):
        rig.predict([SURE_RIGHT] * 4, ["right", "right", "left", "new"])
        (late,) = rig.predict([SURE_RIGHT])
        rig.label((late, "right"), (late, "right"))
        rig.wait(HOUR)
    rig.wait(24 * HOUR)
    (site,) = rig.store.sites.all()
    assert (site.seen, site.samples) == (50, 0)
    assert (site.latest.correct, site.latest.mistakes) == ([0, 30], {1: 10, 1000 * 1001 + 1: 10})


def test_a_selector_that_fails_is_reported_and_auto_stands_in(rig, tmp_path):
    (tmp_path / "broken.py").write_text("def score(batch):\n    return [1]\n")
    rig = rig(selector=f"{tmp_path}/broken.py:score")
    rig.predict([SURE_RIGHT, NEAR_BOUNDARY])
    rig.wait(2 * HOUR)
    assert len(rig.stored()) == 2
    assert "shape (1,)" in rig.store.sites.all()[0].problem


def test_a_sent_sample_takes_its_label_for_as_long_as_it_is_in_the_window(rig, monkeypatch):
    monkeypatch.setattr(outbox, "REMEMBERED_SAMPLES", 10)
    rig = rig()
    first, *_ = rig.predict(points(50).inputs)
    rig.wait(HOUR)
    rig.predict(points(50).inputs, ["left"] * 50)
    rig.wait(HOUR)
    assert rig.label((first, "left")) == [True]
    rig.wait(HOUR)
    assert (rig.stored()[first].label, rig.counters.sent) == ("left", 100)
    assert rig.site.database.execute("SELECT count(*) FROM sent").fetchone() == (60,)


def test_an_id_used_twice_never_labels_the_earlier_sample(rig):
    rig = rig(share=0.5, agent__label_window="0", agent__spool_samples=1, **NO_AUDIT)
    for id_, row in enumerate([NEAR_BOUNDARY, SURE_RIGHT]):
        inputs = np.array([row], np.float32)
        rig.site.step(observe(rig.site.core.model, id_, inputs, names=["tray-7"]))
    rig.wait(HOUR)
    assert rig.label(("tray-7", "right")) == [False]


def test_auto_sends_a_class_that_the_model_lacks_however_sure_it_is(rig):
    rig = rig(share=0.01, **NO_AUDIT)
    data = points(99, seed=1)
    (new,) = rig.predict([SURE_RIGHT], ["up"])
    rig.predict(data.inputs, data.labels)
    rig.wait(HOUR)
    assert list(rig.stored()) == [new]
