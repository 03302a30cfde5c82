"""Private sites, from the site's setting to the release that all sites serve."""

import dataclasses
import importlib.util

import numpy as np
import pytest
from msgspec.structs import replace

from siftline_central.status import print_status, read_status
from siftline_central.store.commands import Retrain
from siftline_common.protocol.messages import CheckIn, Fetch, Piece
from siftline_common.protocol.parcels import Change, Update, decode_parcel, encode_parcel
from siftline_common.protocol.reports import Report
from siftline_common.release.scoring import answers
from siftline_common.samples.readers import Dataset
from siftline_common.schema import Images
from siftline_edge.outbox import Kind
from siftline_edge.private.duty import LocalResult
from siftline_edge.private.store import read_samples
from siftline_sim import virtual
from tests.rigs import needs_flower, points

QUICK = {"federation__steps": 30, "training__flips": False}


def bars(count, classes, seed=0):
    """Noisy 12×12 images whose class is the place of a bright bar."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(classes, count)
    images = rng.integers(0, 120, (count, 12, 12), dtype=np.uint8)
    for image, label in zip(images, labels, strict=True):
        image[3 * label : 3 * label + 2] += 120
    return Dataset(Images((12, 12)), images, labels.astype(str).astype(object))


def corners(count, seed):
    """Points as the first release knows them, but for a third class far above."""
    data = points(count, seed=seed)
    data.inputs[::3, 1] += 6
    data.labels[::3] = "top"
    return data


def feed(site, data):
    return site.predict(data.inputs, list(data.labels)).ids


def accuracy(site, data):
    return np.mean(answers(site.core.model, data.inputs) == data.labels)


def parcels_in(messages):
    """Every parcel among the messages, joined from its pieces."""
    pieces = {}
    for piece in (message for message in messages if isinstance(message, Piece)):
        pieces.setdefault(piece.parcel, {})[piece.offset] = piece.data
    return [decode_parcel(b"".join(p[at] for at in sorted(p))) for p in pieces.values()]


def restart_with(rig, **settings):
    deployment = rig.fleet.deployment
    rig.fleet.deployment = dataclasses.replace(
        deployment, agent_settings=replace(deployment.agent_settings, **settings)
    )
    rig.site.restart()


def central_status(rig):
    return read_status(rig.fleet.deployment.folder)


@needs_flower
@pytest.mark.parametrize("training", ["head", "auto"])
def test_a_mixed_fleet_learns_classes_that_never_leave_its_private_sites(rig, training):
    rig = rig(
        data=bars(200, [0, 1]),
        sites=4,
        private=["site-1", "site-2"],
        site__selector="all",
        agent__private_training=training,
        model__width=6,
        **QUICK,
    )
    tapped, private = [rig.tap(site) for site in rig.fleet.sites[:2]], []
    for turn in range(2):
        for i, classes in enumerate(([0, 2], [3], [0, 1], [0, 1])):
            data = bars(60, classes, seed=10 * turn + i + 1)
            private += list(data.inputs) if i < 2 else []
            feed(rig.fleet.sites[i], data)
        rig.wait(900)
        rig.retrain()

    assert rig.serving() == {3}
    trained = [site.core.state.private_trained for site in rig.fleet.sites[:2]]
    assert trained == ["head" if training == "head" else "network", "class means"]
    for digit in range(4):
        assert accuracy(rig.fleet.sites[3], bars(50, [digit], seed=99)) > 0.9
    assert {s.site for s in rig.store.samples.after(100)} == {3, 4}
    for messages in tapped:
        assert {type(message) for message in messages} == {CheckIn, Fetch, Piece}
        parcels = parcels_in(messages)
        assert {type(parcel) for parcel in parcels} == {Report, Update}
        sent = b"".join(map(encode_parcel, parcels))
        assert not any(image[0].tobytes() in sent for image in private)
    status = central_status(rig)
    assert sorted(status["private_classes"]) == ["2", "3"]
    assert [site["updates"] for site in status["sites"].values()] == [2, 2, 0, 0]
    assert [site["problems"] for site in status["sites"].values()] == [[]] * 4


def test_nothing_that_waited_leaves_once_a_site_is_private(rig):
    rig = rig(site__selector="all")
    feed(rig.site, points(20, seed=1))
    rig.wait(60)
    acknowledged = next(iter(rig.stored()))
    rig.site.link.cut(rig.fleet.clock.now + 600)
    feed(rig.site, points(50, seed=2))
    waiting = rig.predict(points(5, seed=3).inputs)
    rig.label((acknowledged, "elsewhere"))
    assert rig.state.waiting == 55

    restart_with(rig, private=True)
    restart_with(rig, private=None)  # a start that forgets to say so
    messages = rig.tap()
    assert rig.label(*((id_, "left") for id_ in waiting)) == [True] * 5
    feed(rig.site, points(30, seed=4))
    rig.wait(86_400)
    assert {type(parcel) for parcel in parcels_in(messages)} == {Report}
    assert len(rig.stored()) == 20
    assert rig.state.private_samples == 35
    assert central_status(rig)["sites"]["site-1"]["private"]


def test_what_was_gathered_in_private_does_not_leave_afterwards(rig):
    rig = rig(site__selector="all")
    restart_with(rig, private=True)
    feed(rig.site, points(30, seed=1))
    waiting = rig.predict(points(5, seed=2).inputs)
    restart_with(rig, private=False)
    assert rig.label(*((id_, "left") for id_ in waiting)) == [False] * 5
    later = feed(rig.site, points(10, seed=3))
    rig.wait(3600)
    assert set(rig.stored()) == set(later)
    assert read_samples(rig.site.database, points(1).layout)[1] == []


def test_a_report_never_describes_just_a_few_samples(rig):
    rig = rig(site__report_every="1s")
    restart_with(rig, private=True)
    messages = rig.tap()
    for seed in range(25):
        feed(rig.site, points(1, seed=seed))
        rig.wait(600)
    reports = parcels_in(messages)
    assert [[(t.seen, t.labelled) for t in r.tallies if t.seen] for r in reports] == [
        [(10, 10)]
    ] * 2


def test_the_store_keeps_the_latest_samples_and_some_of_every_class(rig):
    rig = rig()
    restart_with(rig, private=True, private_samples=100)
    rig.predict(np.zeros((30, 2)), ["rare"] * 30)
    for start in range(0, 500, 50):
        ids = rig.predict(np.arange(start, start + 50).repeat(2).reshape(-1, 2), ["left"] * 50)
    assert rig.label((ids[-1], "right")) == [True]
    inputs, labels = read_samples(rig.site.database, points(1).layout)
    # A full store shrinks to 98, and a class keeps a quarter of an even share of that.
    assert labels == ["rare"] * 12 + ["left"] * 85 + ["right"]
    assert inputs[12:, 0].tolist() == list(range(414, 500))
    assert rig.state.private_samples == 98


@needs_flower
def test_a_class_of_a_few_samples_is_neither_named_nor_trained(rig):
    rig = rig(private=["all"], **QUICK)
    messages = rig.tap()
    rig.predict(points(9).inputs.repeat(5, axis=0), ["secret"] * 45)  # copies do not count
    rig.retrain()
    assert "no class with 10 different" in central_status(rig)["sites"]["site-1"]["problems"][0]
    rig.predict(points(10, seed=1).inputs, ["left"] * 10)
    rig.retrain()
    _, update = (parcel for parcel in parcels_in(messages) if isinstance(parcel, Update))
    assert (update.new_classes, update.samples) == ([], [10, 0])


@needs_flower
def test_an_absent_site_is_waited_for_once_and_its_late_update_still_counts(rig):
    rig = rig(sites=2, private=["all"], **QUICK)
    absent, present = rig.fleet.sites
    feed(absent, corners(90, seed=1))
    feed(present, points(90, seed=2))
    absent.link.cut(rig.fleet.clock.now + 3600)
    for release, wait_s in ((2, 400), (3, 100)):  # two trainings take 60 s, and the wait 300 s
        rig.fleet.command(Retrain())
        rig.wait(wait_s)
        assert present.core.state.release == release
        assert rig.store.history.current().merged.sites == (2,)
    assert "did not come in time" in central_status(rig)["sites"]["site-1"]["problems"][0]
    rig.wait(7200)
    rig.retrain()
    assert rig.store.history.current().merged.sites == (1, 2)
    assert "top" in present.core.model.schema.classes


@needs_flower
def test_a_site_that_answers_a_call_from_before_its_time_is_not_late(rig, capsys):
    rig = rig(sites=2, private=["site-2"], **QUICK)
    rig.retrain()
    rig.wait(3600)
    restart_with(rig, private=True)
    rig.wait(600)
    print_status(central_status(rig))
    printed = capsys.readouterr().out
    assert "site-1: it gave no update" in printed
    assert "in time" not in printed


@needs_flower
def test_a_private_class_outlasts_retrains_without_its_site(rig):
    rig = rig(sites=2, private=["site-1"], **QUICK)
    holder, other = rig.fleet.sites
    feed(holder, corners(150, seed=1))
    rig.retrain()
    holder.link.cut(rig.fleet.clock.now + 86_400)
    for seed in range(3):
        feed(other, points(100, seed=seed))
        rig.fleet.command(Retrain())
        rig.wait(600)
    assert other.core.state.release == 5
    assert accuracy(other, corners(150, seed=2).take(slice(None, None, 3))) > 0.9


@needs_flower
def test_an_update_shrinks_to_the_budget_and_survives_a_lossy_link_and_a_restart(rig):
    options = {"budget": "20kB/day", "link__loss": 0.2, "training__steps": 10}
    rig = rig(
        data=bars(200, [0, 1]), private=["all"], **options, **QUICK | {"federation__steps": 5}
    )
    messages = rig.tap()
    feed(rig.site, bars(100, [0, 1, 2], seed=1))
    rig.fleet.command(Retrain())
    assert rig.fleet.clock.run(
        rig.fleet.clock.now + 86_400, lambda: rig.site.core._outbox.parcels(Kind.UPDATES)
    )
    rig.site.restart()
    rig.wait(86_400)  # the link's meter fails the test at any byte over the budget
    (update,) = (parcel for parcel in parcels_in(messages) if isinstance(parcel, Update))
    assert len(encode_parcel(update)) < 3000  # at one bit a weight it would be 5 kB
    assert central_status(rig)["sites"]["site-1"]["updates"] == 1


@needs_flower
def test_the_policy_retrains_a_fleet_that_sends_no_samples(rig):
    rig = rig(sites=2, private=["all"], rounds=None, federation__steps=100)
    for seed in range(24):
        for site in rig.fleet.sites:
            feed(site, corners(60, seed) if site is rig.site else points(60, seed=seed))
        rig.wait(300)
    assert "rollback" not in rig.decided()
    entries = rig.store.journal.entries(last=-1, keeps=False).values()
    assert next(e.reason for e in entries if e.kind == "canary") == "site-1 tries it in shadow"
    assert any("still being learnt" in entry.reason for entry in entries)
    assert accuracy(rig.site, corners(300, seed=99)) > 0.85  # two thirds without the class


@needs_flower
@pytest.mark.parametrize("strategy", ["fedprox", "fedadam", "median"])
def test_each_strategy_learns_a_new_class_without_means(rig, strategy):
    options = {"federation__strategy": strategy, "agent__private_means": False}
    rig = rig(sites=2, private=["all"], **options, **QUICK)
    for seed, site in enumerate(rig.fleet.sites):
        feed(site, corners(150, seed))
    for _ in range(4):
        rig.retrain()
    assert accuracy(rig.site, corners(300, seed=99)) > 0.9


@needs_flower
@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (Change("nothing", 1.0, b""), "which the model lacks"),
        (Change("weights", 1.0, b"\1\2\3\4\5"), "coded data"),
    ],
)
def test_a_damaged_update_is_left_out_and_shown(rig, monkeypatch, change, problem):
    def train(_, job, __):
        return LocalResult(
            encode_parcel(Update(job.call.number, 1, "", [], [9, 9], [0, 0], [change]))
        )

    monkeypatch.setattr(virtual, "train_locally", train)
    rig = rig(private=["all"], **QUICK)
    rig.retrain()
    assert rig.serving() == {2}
    assert problem in central_status(rig)["sites"]["site-1"]["problems"][0]


@needs_flower
def test_the_gate_stops_a_release_that_a_private_site_has_spoilt(rig):
    rig = rig(data=points(600), initial=500, private=["all"], **QUICK | {"federation__steps": 100})
    data = points(3000, seed=1)
    rig.predict(data.inputs, np.where(data.labels == "left", "right", "left"))
    rig.retrain()
    assert rig.decided()[-1] == "reject"
    assert rig.serving() == {1}


def test_without_flower_the_others_go_on_and_status_says_what_to_install(rig, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda n, *a: None if n == "flwr" else find(n, *a)
    )
    rig = rig()
    restart_with(rig, private=True)
    feed(rig.site, points(30, seed=1))
    rig.wait(60)
    rig.retrain()
    assert (rig.serving(), rig.counters.updates) == ({2}, 0)
    assert "siftline[federated]" in central_status(rig)["sites"]["site-1"]["problems"][0]
