"""From reports to decisions, with real cores at both ends."""

from contextlib import ExitStack
from unittest import mock

import numpy as np
import pytest
import torch

from siftline_central.store.commands import LabelSamples, Pin, Retrain, Rollback, Unpin
from siftline_central.training import retrain
from siftline_common.errors import ReleaseError
from siftline_common.protocol.reports import ONLY_RIVAL, Duel
from siftline_common.release.scoring import score
from siftline_common.samples.readers import Dataset
from siftline_common.units import parse_rate
from siftline_edge import reports
from tests.rigs import points

LIVE = {"rounds": None, "sites": 2, "share": 0.3, "model__width": 8}
BLIND = {"gate__held_out": 0, "site__audit_share": 0}


def swapped(_, data):
    return np.where(data.labels == "left", "right", "left")


@pytest.fixture
def damage():
    """Once a rig is made: `change` has its way with the last layer of every trained network."""

    def begin(change):
        def fit_and_damage(network, *arguments, **options):
            fit(network, *arguments, **options)
            with torch.no_grad():
                change(network.head)

        fit = retrain.fit
        patches.enter_context(mock.patch.object(retrain, "fit", fit_and_damage))

    with ExitStack() as patches:
        yield begin


def lean(head):
    """Wrong on about a seventh of the points: too few to show on the training samples."""
    head.bias[0] += 2


def test_a_still_stream_is_kept_and_says_why(rig):
    rig = rig(**LIVE | {"share": 0})
    rig.stream(8)
    keeps = [entry.reason for entry in rig.store.journal.entries().values()]
    assert (rig.decided(), rig.serving()) == ([], {1})
    assert len(keeps) >= 6
    assert "mistakes" in keeps[-1]


@pytest.mark.parametrize("policy", ["cara-t", "cara-ct", "cara-p", "on-drift"])
def test_every_other_policy_retrains_for_a_change_of_concept_on_its_first_day(rig, policy):
    rig = rig(**LIVE, retraining__policy=policy)
    rig.stream(3)
    assert "retrain" not in rig.decided()
    assert any(rig.stream(1, swapped) or "retrain" in rig.decided() for _ in range(10))


def test_the_default_policy_learns_a_change_of_concept_on_its_first_day(rig):
    rig = rig(**LIVE)
    rig.stream(3)
    test = points(500, seed=1)

    def has_learnt_it():
        rig.stream(1, swapped)
        return score(rig.site.core.model, test.inputs, swapped("", test).astype(object)) > 0.85

    assert any(has_learnt_it() for _ in range(10))
    assert {"drift", "retrain", "canary", "issue"} <= set(rig.decided())


def test_an_earlier_release_is_recalled_without_training_or_a_download(rig):
    rig = rig(**LIVE | {"retraining__min_new_labels": 60, "model__width": 16})
    rig.stream(3)
    (day,) = rig.serving()
    rig.stream(12, swapped)
    downloaded, before = rig.counters.downlink_by_kind["releases"], len(rig.decided())
    rig.fleet.coordinator.restart()
    rig.site.restart()
    rig.stream(2)
    assert next(k for k in rig.decided()[before:] if k != "drift") == "recall"
    assert (rig.serving(), rig.counters.downlink_by_kind["releases"]) == ({day}, downloaded)


def test_drift_is_found_from_audit_samples_labelled_at_the_centre(rig):
    rig = rig(rounds=0, site__audit_share=1)
    position = 100
    for sign in [1] * 6 + [-1] * 2:
        rig.stream(1, lambda *_: None)
        arrived = list(rig.store.samples.after(position))
        position = arrived[-1].position
        firsts = {s.position: sign * np.frombuffer(s.sample.raw, "f4")[0] for s in arrived}
        rig.fleet.command(
            LabelSamples([(p, "right" if x > 0 else "left") for p, x in firsts.items()])
        )
    rig.stream(1, lambda *_: None)
    assert "errors rose" in rig.store.sites.all()[0].alarm
    assert rig.store.journal.periods()[-1].staleness > 30


def test_an_alarm_names_the_site_and_column_and_moves_the_fleets_budget_there(rig):
    def shifted(site, data):
        data.inputs[:, 1] += 3 * (site == "site-2")

    rig = rig(sites=3, budget="500kB/day", drift__fleet_budget="900kB/day", drift__attention="1h")

    def budgets():
        return [parse_rate(s.core.state.settings.budget) * 86.4 for s in rig.fleet.sites]

    rig.stream(8, lambda *_: None)
    assert budgets() == pytest.approx([300] * 3, abs=0.01)
    rig.stream(3, shifted)
    assert "at site-2, the column x1 rose" in [
        e.reason for e in rig.store.journal.entries().values()
    ]
    assert budgets() == pytest.approx([200, 500, 200], abs=0.01)
    rig.stream(5, shifted)
    assert budgets() == pytest.approx([300] * 3, abs=0.01)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda head: head.weight.neg_(), "clearly worse"),
        (lambda head: head.weight.fill_(np.nan), "diverged"),
    ],
)
def test_the_gate_rejects_a_damaged_release_before_any_site_hears_of_it(
    rig, damage, change, reason
):
    rig = rig()
    downloaded = rig.counters.downlink_by_kind["releases"]
    damage(change)
    rig.retrain()
    rig.wait(60)
    assert reason in rig.store.commands.outcome(1).rejection
    assert (rig.decided(), rig.counters.downlink_by_kind["releases"]) == (
        ["retrain", "reject"],
        downloaded,
    )


def test_the_canary_runs_in_shadow_at_one_site_and_stops_what_the_gate_cannot_see(rig, damage):
    rig = rig(sites=2, **BLIND)
    rig.stream(1)
    damage(lean)
    rig.fleet.command(Retrain(canary=True))
    rig.wait(60)
    (canary,) = [site for site in rig.fleet.sites if site.core.state.shadow == 2]
    canary.restart()
    rig.fleet.coordinator.restart()
    assert rig.serving() == {1}
    rig.stream(3, count=200)
    assert (rig.decided(), rig.serving()) == (["retrain", "canary", "reject"], {1})
    assert canary.database.execute("SELECT count(*) FROM models").fetchone() == (1,)


def test_a_candidate_that_fails_on_the_canarys_traffic_is_rejected(rig, monkeypatch):
    def fail(*_):
        raise ReleaseError("it does not run")

    rig = rig()
    rig.stream(1)
    monkeypatch.setattr(reports, "choices", fail)
    rig.fleet.command(Retrain(canary=True))
    rig.stream(1)
    assert "site-1 cannot run it" in rig.store.history.release(2).reason


@pytest.mark.parametrize("online", [True, False])
def test_a_canary_without_traffic_or_link_holds_nobody_up_for_long(rig, online):
    rig = rig()
    rig.stream(1)
    rig.wait(1000)
    if not online:
        rig.site.link.cut(rig.fleet.clock.now + 10**5)
    rig.fleet.command(Retrain(canary=True))
    rig.wait(800 if online else 3500)
    assert rig.store.history.rollout().current == 1
    rig.wait(200)
    assert rig.store.history.rollout().current == 2


@pytest.mark.parametrize(("rollback", "serving"), [(True, {1}), (False, {2})])
def test_a_release_that_sites_find_worse_is_rolled_back(rig, damage, rollback, serving):
    rig = rig(sites=2, gate__rollback=rollback, **BLIND)
    damage(lean)
    rig.retrain()
    assert rig.serving() == {2}
    rig.stream(2)
    assert rig.serving() == serving


def test_rollbacks_go_back_past_withdrawn_releases_and_training_goes_on_from_there(rig):
    rig = rig()
    for step, serving in [(Retrain(), 2), (Retrain(), 3), (Rollback(), 2), (Retrain(), 4)]:
        rig.fleet.command(step)
        rig.wait(60)
        assert rig.serving() == {serving}
    assert rig.store.history.release(4).base == 2
    for step, serving in [(Rollback(), 2), (Rollback(), 1), (Rollback(), 1), (Rollback(3), 3)]:
        rig.fleet.command(step)
        rig.wait(60)
        assert rig.serving() == {serving}


def test_a_release_in_training_when_its_base_is_rolled_back_is_trained_again(rig):
    rig = rig()
    rig.retrain()
    rig.fleet.command(Retrain())
    rig.fleet.command(Rollback())
    rig.fleet.settle()
    assert (rig.serving(), rig.store.history.current().base) == ({3}, 1)


def test_a_pinned_release_outlasts_drift(rig):
    rig = rig(**LIVE)
    rig.fleet.command(Pin())
    rig.stream(4, swapped)
    assert "retrain" not in rig.decided()
    rig.fleet.command(Unpin())
    assert any(rig.stream(1, swapped) or "retrain" in rig.decided() for _ in range(2))


def test_a_site_with_wrong_labels_is_left_out_once_it_has_spoilt_a_release(rig):
    def poisoned(site, data):
        return swapped(site, data) if site == "site-1" else data.labels

    rig = rig(sites=2, site__selector="loss", share=0.5, initial=200, data=points(300))
    rig.stream(5, poisoned)
    assert [site.suspect for site in rig.store.sites.all()] == [True, False]
    for _ in range(2):
        rig.fleet.command(Retrain(canary=True))
        rig.stream(3, poisoned)
    data = points(500, seed=1)
    assert [kind for kind in rig.decided() if kind in ("reject", "issue")] == ["reject", "issue"]
    assert score(rig.site.core.model, data.inputs, data.labels) > 0.95


def test_labels_on_flagged_samples_alone_neither_undo_a_sound_release_nor_excuse_a_bad_one(
    rig, damage
):
    def flagged(_, data):
        answers = rig.site.core.model.run(data.inputs)[0].argmax(axis=1)
        return np.where((answers == 1) & (data.inputs[:, 0] < 0.3), data.labels, None)

    rig = rig(share=0, initial=2000, data=points(2100))
    rig.stream(2, flagged, count=300)
    rig.retrain()
    rig.stream(3, flagged, count=300)
    damage(lean)
    rig.retrain()
    assert rig.store.sites.all()[0].lopsided
    assert [k for k in rig.decided() if k not in ("drift", "retrain")] == ["issue", "reject"]


def test_a_suspect_site_cannot_have_a_release_rolled_back(rig):
    rig = rig(sites=2)
    rig.retrain()
    core = rig.fleet.coordinator._core
    site, harm = core._fleet.site(1), Duel(2, 1, 100, {ONLY_RIVAL: 100})
    for site.apart_for, serving in [(3, {2}), (0, {1})]:
        core._releaser.note_duels(site, [harm])
        rig.fleet.coordinator.step()
        rig.wait(60)
        assert rig.serving() == serving


def test_a_policy_of_the_users_own_decides_and_its_failure_stops_nothing(rig, tmp_path):
    (tmp_path / "own.py").write_text(
        "from siftline_central.decisions.policies import Retrain\n"
        "class Own:\n"
        "    def decide(self, situation):\n"
        "        return Retrain('third') if len(situation.cycle) == 3 else 1 / 0\n"
    )
    rig = rig(**LIVE, retraining__policy=f"{tmp_path}/own.py:Own")
    rig.stream(4)
    reasons = [entry.reason for entry in rig.store.journal.entries().values()]
    assert reasons[1:3] == ["the policy failed: ZeroDivisionError: division by zero", "third"]


def defects(count, seed):
    """One in fifty is a dent, two deviations from the rest."""
    data, dents = points(count, seed=seed), np.arange(count) % 50 == 0
    data.inputs[dents, 0] += 2
    return Dataset(data.layout, data.inputs, np.where(dents, "dent", "ok").astype(object))


def test_skewed_data_gets_thresholds_that_find_the_rare_class(rig):
    model, test = rig(data=defects(2100, 0), initial=2000).site.core.model, defects(20_000, 1)
    assert model.conduct.metric.name == "balanced"
    assert score(model, test.inputs, test.labels) > 0.75  # "ok" gets 0.5, and the best 0.84


def test_the_threshold_for_recall_holds_its_rate_of_false_alarms_on_new_data(rig):
    metric = {"metric__name": "recall", "metric__of": "dent", "metric__false_alarms": 0.05}
    model, test = (
        rig(data=defects(3100, 0), initial=3000, **metric).site.core.model,
        defects(20_000, 1),
    )
    raised = model.run(test.inputs)[0].argmax(axis=1) == model.schema.classes.index("dent")
    assert raised[test.labels == "ok"].mean() == pytest.approx(0.05, abs=0.015)
    assert raised[test.labels == "dent"].mean() > 0.5  # the best possible is 0.64
