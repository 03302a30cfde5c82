"""Classes that only private sites hold, with each kind of model."""

import numpy as np
import pytest
import torch
from torch import nn

from siftline_central.store.commands import Delete
from siftline_common.federated.changes import unpack_changes
from siftline_common.federated.head import Outputs
from siftline_common.federated.means import MEANS, group_means
from siftline_common.protocol.parcels import Update
from tests import own_models
from tests.central.test_backbones import as_onnx
from tests.rigs import mails, needs_flower, points
from tests.test_private_sites import (
    QUICK,
    accuracy,
    central_status,
    feed,
    parcels_in,
    restart_with,
)

FAR = {"top": 6, "bottom": -6}


def far(name, count=60, seed=1):
    """Points of one class, which the first release does not know."""
    data = points(count, seed=seed)
    data.inputs[:, 1] += FAR[name]
    data.labels[:] = name
    return data


def updates_in(messages):
    return [parcel for parcel in parcels_in(messages) if isinstance(parcel, Update)]


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    path = tmp_path_factory.mktemp("backbone") / "backbone.onnx"
    torch.manual_seed(0)
    return as_onnx(nn.Sequential(nn.Linear(2, 24), nn.Tanh()), torch.zeros(2, 2), path)


@needs_flower
@pytest.mark.parametrize("model", ["auto", "pac", "own", "backbone"])
def test_one_retrain_learns_the_classes_of_sites_that_hold_nothing_else(rig, backbone, model):
    names = {"own": f"{own_models.__file__}:MostlyFrozen", "backbone": backbone}
    rig = rig(sites=2, private=["all"], model__name=names.get(model, model), federation__steps=100)
    for site, name in zip(rig.fleet.sites, FAR, strict=True):
        feed(site, far(name))
    rig.retrain()
    assert rig.store.history.current().merged.sites == (1, 2)
    for data in (points(200, seed=9), *(far(name, 200, seed=9) for name in FAR)):
        assert accuracy(rig.site, data) > 0.85


@pytest.mark.parametrize("count", [10, 19, 20, 39, 75, 80, 500])
def test_each_mean_is_an_even_one_of_enough_samples_and_none_is_in_two(count):
    logits = np.random.default_rng(0).normal(size=(count, 3))
    means = group_means(Outputs(logits, np.eye(count)), 0, most=8, fewest=10)
    assert len(means) == min(8, count // 10)
    assert ((means > 0).sum(axis=0) == 1).all()
    sizes = (means > 0).sum(axis=1)
    assert sizes.min() >= 10
    assert means.max(axis=1) == pytest.approx(1 / sizes)


@needs_flower
def test_means_leave_only_of_classes_that_the_coordinator_lacks(rig):
    rig = rig(private=["all"], **QUICK)
    messages = rig.tap()
    feed(rig.site, points(60, seed=2))
    feed(rig.site, far("top", 35))
    feed(rig.site, far("top", 35).take([0] * 40))  # or a group could be all of one sample
    embeddings = rig.site.core.model.run(far("top", 35).inputs)[1]
    for _ in range(2):
        rig.retrain()
    first, second = updates_in(messages)
    assert first.groups == second.groups == [0, 0, 3]
    coded = [change for change in first.changes if change.name == MEANS]
    means = unpack_changes(coded, {MEANS: (3, embeddings.shape[1])})[MEANS]
    assert np.array([10, 12, 13]) @ means / 35 == pytest.approx(embeddings.mean(axis=0), abs=0.1)
    assert rig.store.updates.get(1, until=0).update == second
    rig.fleet.command(Delete(site="site-1"))
    rig.wait(60)
    assert rig.store.updates.get(1, until=0) is None


@needs_flower
@pytest.mark.parametrize(
    "options",
    [{"agent__private_means": False}, {"federation__clip": 5}, {"federation__strategy": "median"}],
)
def test_no_means_leave_if_the_site_or_the_strategy_forbids_them(rig, options):
    rig = rig(private=["all"], **QUICK, **options)
    messages = rig.tap()
    feed(rig.site, far("top"))
    rig.retrain()
    (update,) = updates_in(messages)
    assert update.changes
    assert not update.groups
    assert MEANS not in {change.name for change in update.changes}


@pytest.mark.parametrize("cause", ["sparse rows", "hidden layers"])
def test_the_operator_hears_at_once_that_a_model_takes_no_updates(rig, backbone, caplog, cause):
    hidden = {"model__name": backbone, "model__depth": 1}
    rig = rig(**{"data": mails(200)} if cause == "sparse rows" else hidden)
    restart_with(rig, private=True)
    rig.wait(60)
    assert cause in central_status(rig)["sites"]["site-1"]["problems"][0]
    assert caplog.text.count("can teach nothing") == 1
