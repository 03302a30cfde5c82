"""The API, over a virtual fleet."""

import csv
import io
import time

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from siftline_central.jobs import Progressed
from siftline_central.store.records import Point
from siftline_central.store.sites import Site
from siftline_central.training import job
from siftline_central.web import routing
from siftline_central.web.estimates import estimate
from siftline_central.web.fleet import state_of
from siftline_central.web.keeper import STALLED_S, Pulse
from siftline_central.web.training import curve_of
from siftline_common.learning.course import Progress
from siftline_common.release.runtime import Model
from tests.rigs import Rig, points
from tests.web.serving import client_for, served


class Project:
    def __init__(self, rig, address):
        self.rig, self.client = rig, client_for(address)

    def get(self, path, **params):
        return self.client.get(f"/api/v1{path}", params=params).raise_for_status().json()

    def give(self, path, method="POST", wait_s=600, **body):
        """The ticket, once the fleet has had time for the command."""
        answer = self.client.request(method, f"/api/v1{path}", json=body)
        assert (answer.status_code, answer.json().get("state")) == (202, "open")
        self.rig.fleet.coordinator.step()
        self.rig.wait(wait_s)
        return self.get(f"/commands/{answer.json()['command']}")


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Two sites have reported. The second has no labels."""
    rig = Rig(tmp_path_factory.mktemp("api"), points(400), sites=2, initial=300, train_time="100s")
    rig.stream(2, lambda site, data: data.labels if site == "site-1" else None)
    rig.wait(1800)
    with served(rig.store.folder) as address, pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "time", lambda: rig.fleet.clock.now)
        yield Project(rig, address)
    rig.fleet.close()


def test_the_interval_is_wilsons():
    found = estimate(0.9, 100)
    assert (found.low, found.high) == pytest.approx((0.8256, 0.9448), abs=1e-4)
    assert (estimate(1, 10).low, estimate(1, 10).high) == pytest.approx((0.7225, 1), abs=1e-4)


def test_a_sites_state_is_the_first_that_holds():
    def state(problems=(), **changes):
        fields = {"heard_at": 20_000, "release": 2, "confirmed": True} | changes
        return state_of(Site(1, "a", "a", b"", **fields), problems, 2, now=20_001)

    assert state() == "ok"
    assert (state(release=1), state(confirmed=False)) == ("updating", "updating")
    assert state(drifting=True, release=1) == "drifting"
    assert state(["cloned"], drifting=True) == "problem"
    assert (state(["cloned"], heard_at=0), state(heard_at=None)) == ("silent", "invited")
    assert state(revoked=True, heard_at=None) == "revoked"


def test_the_fleet_shows_what_sites_answered_and_how_sure_that_is(project):
    labelled, unlabelled = project.get("/fleet")["sites"]
    assert [(s["state"], s["seen"]) for s in (labelled, unlabelled)] == [("ok", 198)] * 2
    assert (labelled["score"]["labels"], unlabelled["accuracy"]) == (198, None)
    assert 0.7 < labelled["accuracy"]["low"] < labelled["accuracy"]["value"]
    totals = [
        sum(each["since_release"] for each in project.get("/predictions", **site)["classes"])
        for site in ({}, {"site": "site-2"})
    ]
    assert totals == [396, 198]


def test_a_new_budget_and_selector_reach_one_site_and_go_again(project):
    def held():
        return [(s.core.state.settings.budget, s.core.state.settings.selector) for s in sites]

    sites, usual = project.rig.fleet.sites, ("10MB/day", "auto")
    project.give("/site", wait_s=0, site="site-2", budget="1MB/day", selector="margin")
    assert not project.get("/fleet")["sites"][1]["settings_applied"]
    project.rig.wait(60)
    assert project.get("/fleet")["sites"][1]["settings_applied"]
    assert held() == [usual, ("1MB/day", "margin")]
    refused = project.give("/site", site="site-2", selector="mine.py:Selector")
    assert (refused["state"], "unknown selector" in refused["message"]) == ("refused", True)
    project.give("/site", site="site-2", budget="", selector="")
    assert held() == [usual, usual]


def test_a_retrain_is_followed_judged_downloaded_pinned_and_rolled_back(project):
    ticket = project.give("/retrain", wait_s=50)
    halfway = project.get("/training")
    project.rig.wait(600)
    training = project.get("/training")
    assert (ticket["state"], halfway["running"], training["running"]) == ("open", True, False)
    assert 0 < len(halfway["curve"]) < len(training["curve"]) == 10
    assert halfway["curve"] == training["curve"][: len(halfway["curve"])]
    first, second = training["releases"]
    assert 0 == first["uplink_bytes"] < training["field"][-1]["uplink_bytes"]
    assert training["field"][-1]["uplink_bytes"] <= second["uplink_bytes"]
    assert project.get(f"/commands/{ticket['command']}")["release"] == 2

    release, samples = project.get("/releases/2"), project.rig.store.samples
    held = samples.measuring()
    model = Model(project.client.get("/api/v1/releases/2/model").content)
    answers = model.run(samples.inputs(held.positions))[0].argmax(axis=1)
    truth = [release["classes"].index(label) for label in held.labels]
    pairs, counts = np.unique(np.c_[truth, answers], axis=0, return_counts=True)
    assert (model.number, release["confusion"]) == (2, np.c_[pairs, counts].tolist())
    assert release["evidence"]["overall"]["samples"] == len(truth)
    assert project.get("/releases")["rollout"]["serving"] == [{"release": 2, "sites": 2}]

    project.give("/pin")
    assert "is pinned" in project.give("/retrain")["message"]
    project.give("/pin", "DELETE")
    assert project.give("/rollback", wait_s=0)["release"] == 1
    assert len(project.get("/releases")["rollout"]["behind"]) == 2
    kinds = [each["kind"] for each in project.get("/decisions")["decisions"]]
    assert kinds == ["rollback", "unpin", "pin", "issue", "retrain"]


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/tune", {"changes": {"score": "mine.py:score"}}, 400, "changes.score"),
        ("/tune", {"changes": {"cluster": "a scheduler"}}, 400, "changes.cluster"),
        ("/tune", {"changes": {"epochs": "9..1"}}, 400, "runs backwards"),
        ("/tune", {"changes": {"accuracy_weight": 2}}, 400, "accuracy_weight"),
        ("/deploy", {"rank": 4}, 400, "rank"),
        ("/rollback", {"too": 1}, 400, "too"),
        ("/rollback", {"to": 10**30}, 400, "to"),
        ("/site", {"site": "site-9"}, 404, "no site 'site-9'"),
        ("/releases/99", None, 404, "release 99"),
        ("/commands/99", None, 404, "no command 99"),
        ("/export?last=10001", None, 400, "siftline-central export"),
    ],
)
def test_a_mistake_is_named_at_once(project, path, body, status, message):
    answer = project.client.request("POST" if body else "GET", f"/api/v1{path}", json=body)
    assert (answer.status_code, message in answer.json()["error"]) == (status, True)


def test_the_queue_has_a_bound(project, monkeypatch):
    monkeypatch.setattr(routing, "MOST_OPEN_COMMANDS", 2)
    assert [project.client.delete("/api/v1/pin").status_code for _ in range(3)] == [202, 202, 429]
    project.rig.fleet.coordinator.step()


def test_a_sites_latest_samples_come_as_a_file(project):
    answer = project.client.get("/api/v1/export", params={"site": "site-2", "last": 3})
    assert 'filename="latest-3-samples.csv"' in answer.headers["content-disposition"]
    rows = list(csv.reader(io.StringIO(answer.text)))[1:]
    assert ["site-2" in row for row in rows] == [True] * 3


def test_prometheus_reads_the_figures_of_the_status(project):
    families = text_string_to_metric_families(project.client.get("/metrics").text)
    found = {(s.name, s.labels.get("site")): s.value for f in families for s in f.samples}
    status = project.get("/status")
    assert found["siftline_samples", None] == status["samples"]
    assert found["siftline_gate_lacking_labels", None] == status["labelling"]["gate_lacks"]
    assert found["siftline_site_seen_total", "site-2"] == 198
    sent = found["siftline_site_uplink_bytes_total", "site-1"]
    assert sent == status["sites"]["site-1"]["uplink_bytes"] > 0


def test_a_coordinator_is_unhealthy_without_its_broker_or_when_it_stalls(project):
    now = time.monotonic()
    assert Pulse(now, connected=True).problem is None
    assert "broker" in Pulse(now, connected=False).problem
    assert "no work" in Pulse(now - STALLED_S - 1, connected=True).problem
    assert project.client.get("/health").status_code == 503  # no coordinator keeps this server


def test_a_long_or_diverging_training_gives_a_short_curve_that_can_be_sent():
    heard = []
    curve = job._Curve(2, heard.append)
    for epoch in range(1, 1001):
        curve.add(Progress(epoch / 1000, epoch, epoch, 3 * epoch, float("nan"), 0.5, None))
    assert heard[0] == Progressed(2, ())
    assert (len(heard[-1].curve) <= 100, heard[-1].curve[-1]) == (
        1,
        Point(1, 1000, 3000, None, 0.5),
    )
    assert {point.epoch_seconds for point in curve_of(curve.points)} == {3}
