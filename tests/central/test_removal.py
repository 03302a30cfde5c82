import random
import shutil
from collections import Counter
from contextlib import closing

import numpy as np
import pytest

from siftline_central import project, removal, retention
from siftline_central.config import ProjectSettings
from siftline_central.core import CoordinatorCore
from siftline_central.jobs import plan_job
from siftline_central.status import read_status
from siftline_central.store import database
from siftline_central.store.categories import category_names, note_categories
from siftline_central.store.commands import Delete
from siftline_central.store.database import Store
from siftline_central.store.samples import LabelledBy
from siftline_central.store.sites import Site
from siftline_central.training import features
from siftline_central.training.material import gather
from siftline_common.config import load_settings
from siftline_common.protocol.messages import Piece
from siftline_common.protocol.parcels import Sample
from siftline_common.samples.readers import Dataset
from siftline_common.schema import Column, Images, Table
from tests.rigs import points

LAYOUT, DAY = Images((8, 8)), 86_400


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original") / "project"
    nothing = Dataset(LAYOUT, np.empty((0, 8, 8), np.uint8), np.empty(0, object))
    project.create_project(folder, nothing, ProjectSettings(), 0, ("a", "b"))
    with project.open_store(folder) as store, store.transaction:
        for number in (1, 2):
            store.sites.save(Site(number, f"site-{number}", str(number), bytes(32)))
    return folder


@pytest.fixture
def store(original, tmp_path):
    shutil.copytree(original, tmp_path / "project")
    with closing(Store(tmp_path / "project" / database.FILE, durable=False)) as opened:
        yield opened


def fill(store, count, label=None, by=None, *, site=1, audit=None, wall=0):
    first = store.samples.last_position()
    raws = [random.Random(first + i).randbytes(64) for i in range(count)]
    with store.transaction:
        samples = [Sample(first + i, raw, label, audit) for i, raw in enumerate(raws)]
        store.samples.add(site, 1, samples, wall, by)
    return raws


def coordinator(store, **limits):
    pairs = [(f"retention.{key}", value) for key, value in limits.items()]
    settings = load_settings(ProjectSettings, None, [*pairs, ("retraining.policy", "never")])
    return CoordinatorCore(store, settings, 0, random.Random(0))


def run(core, wall=0, steps=60, start=0):
    for step in range(steps):
        core.step([], start + step, wall)


def kinds(store):
    return Counter((each.sample.label, each.labelled_by) for each in store.samples.after())


def test_the_least_valuable_samples_go_first_and_are_counted(store):
    fill(store, 5, "rare")
    fill(store, 10, "a", audit=3)
    fill(store, 20, "a", LabelledBy.OPERATOR)
    fill(store, 50, "a")
    fill(store, 30, "a", LabelledBy.TEACHER)
    fill(store, 60)
    kept = {("rare", "site"): 5, ("a", "operator"): 20}
    run(coordinator(store, samples=150))
    assert kinds(store) == kept | {("a", "site"): 60, ("a", "teacher"): 30, (None, None): 35}
    run(coordinator(store, samples=75))  # a fifth of it is for those that await a label
    assert kinds(store) == kept | {("a", "site"): 35, (None, None): 15}
    assert len(store.samples.measuring().positions) == 10
    assert [each.position for each in store.samples.after(115)] == list(range(161, 176))
    status = read_status(store.folder)["retention"]
    assert status["dropped"] == {"unlabelled": 45, "model_labelled": 30, "labelled": 25}
    assert "100% of the limit of 75 samples" in status["summary"]


@pytest.mark.parametrize(("spare", "left"), [(True, 30), (False, 10)])
def test_peoples_labels_go_only_if_nothing_is_spared(store, spare, left):
    fill(store, 30, "a", LabelledBy.OPERATOR)
    run(coordinator(store, size=f"{10 * (64 + 150)}B", spare=spare))
    assert store.samples.counts()[0] == left
    assert ("spared" in read_status(store.folder)["retention"]["summary"]) == spare


@pytest.mark.parametrize(("spare", "left"), [(True, [1, 4, 5]), (False, [1, 5])])
def test_old_samples_go(store, spare, left):
    fill(store, 1, wall=1000 * DAY)  # by a wrong clock
    fill(store, 2, wall=DAY)
    fill(store, 1, "a", LabelledBy.OPERATOR, wall=DAY)
    fill(store, 1, wall=9 * DAY)
    core = coordinator(store, age="7day", spare=spare)
    run(core, wall=7 * DAY)
    assert store.samples.counts()[0] == 5
    run(core, wall=10 * DAY, start=100)
    assert [each.position for each in store.samples.after()] == left


def test_a_step_removes_one_page(store, monkeypatch):
    monkeypatch.setattr(removal, "_PAGE_SAMPLES", 7)
    monkeypatch.setattr(retention, "_EXAMINED", 10)
    fill(store, 25, "a", LabelledBy.OPERATOR)
    fill(store, 100)
    core, counts = coordinator(store, samples=50), [125]
    for now in range(20):
        core.step([], now, 0)
        counts.append(store.samples.counts()[0])
    assert (min(np.diff(counts)), counts[-1]) == (-7, 50)


@pytest.mark.parametrize("large", [False, True])
def test_no_file_keeps_the_bytes_of_a_deleted_site(store, monkeypatch, large):
    if large:
        monkeypatch.setattr(removal, "_QUICK_REWRITE_BYTES", 0)
    gone, kept = [], []
    for _ in range(100):
        gone += fill(store, 12)
        kept += fill(store, 3, site=2)
    with store.transaction:
        store.samples.label((position, "a" * 40) for position in range(1, 1500, 2))
        gone.append(random.Random(-1).randbytes(99)[1:])
        store.sites.add_piece(1, Piece(bytes(8), 0, 1000, gone[-1]))
    (store.folder / features.FILE).write_bytes(gone[0])
    core, number = coordinator(store), store.commands.submit(Delete(site="site-1"))
    with closing(Store(store.folder / database.FILE)) as reader, reader.samples.snapshot():
        reader.samples.counts()
        run(core, steps=4)
        assert store.commands.outcome(number).count == 1200
        assert removal.Ledger.of(store).unscrubbed
    run(coordinator(store), steps=1)  # and a restart does not forget
    assert removal.Ledger.of(store).fragments == large
    if large:
        store.commands.submit(Delete(thorough=True))
        run(coordinator(store), steps=2)
    content = b"".join(path.read_bytes() for path in store.folder.iterdir())
    assert sum(raw in content for raw in gone) == 0
    assert all(raw in content for raw in kept)


def test_a_categorys_name_goes_with_its_last_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(removal, "_PAGE_SAMPLES", 2)
    layout, rows = Table((Column("who", (), 8),), "label"), np.float32([[1]] + [[2]] * 5 + [[3]])
    nothing = Dataset(layout, rows[:0], np.empty(0, object))
    project.create_project(tmp_path, nothing, ProjectSettings(), 0, ("a", "b"))
    with project.open_store(tmp_path) as store:
        with store.transaction:
            store.samples.add(0, 1, [Sample(i, x.tobytes(), None) for i, x in enumerate(rows)], 0)
            note_categories(store, {1: "first driver", 2: "second", 3: "third"})
        project.run_command(tmp_path, Delete([1, 2]))
        assert category_names(store) == {2: "second", 3: "third"}
        assert not any(b"first driver" in path.read_bytes() for path in tmp_path.iterdir())


def test_a_repeated_parcel_does_not_revive_a_deleted_sample(rig):
    rig = rig()
    sent, send = [], rig.site.link.send
    rig.site.link.send = lambda action: (sent.append(action), send(action))
    rig.predict(points(20, seed=1).inputs)
    rig.wait(600)
    assert len(rig.stored()) == 20
    rig.fleet.command(Delete(site=rig.site.name))
    rig.wait(10)
    before = rig.store.sites.all()[0].uplink_bytes
    for action in [action for action in sent if hasattr(action, "payload")]:
        send(action)
    rig.wait(600)
    assert rig.store.sites.all()[0].uplink_bytes > before + 100
    assert (rig.stored(), rig.store.sites.all()[0].samples) == ({}, 0)


def test_a_training_goes_on_without_what_is_deleted_meanwhile(store):
    fill(store, 300, "a")
    fill(store, 300, "b")
    job = plan_job(load_settings(ProjectSettings, None, [("synopsis.size", 100)]), 2)
    rng = np.random.default_rng(0)
    course = gather(store.samples, LAYOUT, job, ("a", "b"), None, rng).course
    with store.transaction:
        store.samples.remove(range(1, 601, 2))
    assert (course.draw().keys % 2).tolist() == [0] * 100
    with store.transaction:
        store.samples.remove(range(601))
    assert course.draw() is course.first
