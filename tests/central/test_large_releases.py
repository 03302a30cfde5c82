"""Releases of a large model, most of which never changes."""

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

from siftline_central import invites, project
from siftline_central.jobs import plan_job
from siftline_central.store import history
from siftline_central.store.commands import Retrain
from siftline_central.store.records import Rollout, Trained
from siftline_central.training.job import run_job
from siftline_central.training.packages import make_packages
from siftline_common import site_settings
from siftline_common.protocol.invite import Invite
from siftline_common.protocol.messages import Offer, tag_of
from siftline_common.release.manifest import digest_of
from siftline_common.release.patch import apply_package, patches_in
from siftline_common.release.runtime import Model
from siftline_edge.shelf import Shelf
from siftline_edge.state import open_site
from tests.central.test_patches import model

HOUR = 3600
FROZEN_BYTES = 4 * 600 * 600


@pytest.fixture
def large(rig):
    defaults = {"model__name": "tests.own_models:MostlyFrozen", "training__steps": 20}
    return lambda **options: rig(**defaults | options)


def stored_bytes(database):
    return database.execute("SELECT total(length(content)) FROM file_blocks").fetchone()[0]


def fetched(rig):
    return rig.counters.downlink_by_kind["releases"]


def test_a_later_release_costs_the_link_and_both_disks_only_its_head(large):
    rig = large()

    def costs():
        disks = stored_bytes(rig.store.transaction), stored_bytes(rig.site.database)
        return np.array([fetched(rig), *disks])

    first = costs()
    for _ in range(2):
        rig.retrain()
    assert rig.site.core.model.number == 3
    assert (first > 0.8 * FROZEN_BYTES).all()
    assert (costs() - first < [3000, 60_000, 30_000]).all()
    assert digest_of(rig.store.history.model(3)) == rig.site.core.model.digest


def test_the_worker_sends_its_parent_no_backbone_and_the_weights_stay_whole(large):
    store = large().store
    trained = run_job(store, plan_job(project.read_settings(store.folder), 2, 1))
    reply = msgspec.json.encode(store.history.lightened(trained))
    assert len(reply) < 60_000
    store.history.add_release(msgspec.json.decode(reply, type=Trained))
    assert store.history.weights(2) == trained.weights


def test_a_site_invited_with_the_model_never_fetches_the_backbone(large, tmp_path):
    rig = large()
    rig.retrain()
    invites.invite_site(rig.store.folder, "late", with_model=True).write(tmp_path / "late.invite")
    database = open_site(tmp_path, Invite.read(tmp_path / "late.invite"))
    shelf, offer = Shelf(database), rig.store.history.current().offer
    assert Model(shelf.get(shelf.served()[0])).number == 2
    assert offer.root in shelf.by_tag()
    assert stored_bytes(database) < 1.1 * FROZEN_BYTES
    database.close()


def test_a_site_that_missed_many_releases_still_needs_only_a_head(large):
    rig = large()
    for _ in range(2):  # so that the first release is not among the last two that served
        rig.retrain()
    rig.site.link.cut(until=rig.fleet.clock.now + HOUR)
    for _ in range(6):
        rig.fleet.command(Retrain())
        rig.wait(100)
    before, held = fetched(rig), tag_of(rig.site.core.model.digest)
    assert held not in [package.base for package in rig.store.history.current().offer.packages]
    rig.fleet.settle()
    assert rig.site.core.model.number == 9
    assert fetched(rig) - before < 5000


def test_only_one_first_release_is_spared_the_default_budget(large, monkeypatch):
    monkeypatch.setattr(site_settings, "_USUAL_DOWNLINK", "1MB/day")
    rig = large()
    assert fetched(rig) > 1_100_000
    assert rig.fleet.clock.now < 600
    with rig.site.database as database:
        database.execute("DELETE FROM models")
    rig.site.restart()
    rig.wait(HOUR)
    assert rig.state.release is None
    assert "raise site.downlink" in rig.state.problems["release"]
    rig.fleet.settle()
    assert "release" not in rig.state.problems


def test_a_large_first_release_does_not_price_retraining_out(large):
    rig = large(retraining__cost=1, retraining__policy="never")
    rig.stream(2)
    assert rig.store.journal.periods(1)[0].retrain_cost == pytest.approx(1 + 0.1 * 20)


def test_the_coordinator_loads_a_release_once_for_reports_and_keeps_none(large):
    rig, loaded = large(retraining__policy="never"), []
    rig.fleet.load_model = lambda onnx: loaded.append(len(onnx)) or Model(onnx)
    rig.fleet.coordinator.restart()
    assert not loaded
    rig.stream(2)
    assert len(loaded) == 1


class Series:
    """Releases of made-up files, put straight into a store."""

    def __init__(self, rig):
        self.history, self.database = rig.store.history, rig.store.transaction
        self._rng = np.random.default_rng(0)
        self._last, self._onnx = self.history.release(1), self.history.model(1)
        self._head = np.zeros((10, 100))
        self.replace_backbone()

    def replace_backbone(self):
        self._backbone = self._rng.normal(size=FROZEN_BYTES // 4)

    def add(self):
        self._head += self._rng.integers(-1, 2, self._head.shape) / 64
        onnx = model(backbone=self._backbone, head=self._head)
        packages, files = make_packages(self.history, self._last, self._onnx, onnx)
        offer = Offer(self._last.number + 1, digest_of(onnx), packages)
        self._last, self._onnx = replace(self._last, offer=offer, base=self._last.number), onnx
        self.history.add_release(Trained(self._last, b"", files))
        self.history.save_rollout(Rollout(current=offer.number))
        return offer


def test_chains_and_the_store_stay_bounded_however_many_releases_come(rig, monkeypatch):
    monkeypatch.setattr(history, "KEPT_RELEASES", 5)
    series = Series(rig())
    root = series.add()
    root_file = series.history.model(root.number)
    for _ in range(20):
        offer = series.add()
        whole = series.history.package(offer.packages[0].tag)
        assert len(offer.packages) <= 7
        assert len(list(patches_in(whole))) <= 9
        assert digest_of(apply_package(b"", whole)) == offer.digest
        tail = series.history.package(offer.package_for([tag_of(root.digest)]).tag)
        assert len(tail) < 4000
        assert digest_of(apply_package(root_file, tail)) == offer.digest
    assert root.number not in series.history.numbers()
    assert stored_bytes(series.database) < FROZEN_BYTES


def test_old_backbones_make_room_but_a_download_that_has_begun_can_end(rig, monkeypatch):
    monkeypatch.setattr(history, "KEPT_BYTES", 2 * FROZEN_BYTES)
    series = Series(rig())
    begun = series.add().packages[0]
    whole = series.history.package(begun.tag)
    series.history.chunks(begun.tag, [0])

    def change_backbone():
        series.replace_backbone()
        return series.add()

    offers = [change_backbone() for _ in range(4)]
    assert not offers[-1].root
    assert series.history.numbers() == [6, 5]
    assert series.history.chunks(offers[0].packages[0].tag, [0]) == {0: b""}
    assert b"".join(series.history.chunks(begun.tag, list(range(50))).values()) == whole
    change_backbone()
    assert series.history.chunks(begun.tag, [0]) == {0: b""}
