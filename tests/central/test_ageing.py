"""A project that has run for long: sites come and go, and labels are changed or deleted."""

import numpy as np
import pytest
from msgspec.structs import replace

from siftline_central.store.commands import Delete, LabelSamples, Retrain, Revoke
from siftline_central.store.edits import Action, Change, EditSamples
from siftline_common.protocol.messages import CheckIn
from siftline_common.protocol.sealing import site_channel
from siftline_common.release.scoring import score
from siftline_common.transport import Received
from tests.central.test_rollout import defects, swapped

WEEK = 7 * 86_400


def only(name, change=lambda _, data: data.labels):
    return lambda site, data: change(site, data) if site == name else None


def revoke(rig, *names):
    for name in names:
        rig.fleet.command(Revoke(name))
    rig.fleet.sites[:] = [site for site in rig.fleet.sites if site.name not in names]


def test_a_held_out_sample_that_is_labelled_again_counts_for_no_site(rig):
    rig = rig()
    held = rig.store.samples.measuring()
    position, label = int(held.positions[0]), held.labels[0]
    rig.fleet.command(EditSamples([Change(position, Action.SKIP, was=label)]))
    rig.fleet.command(EditSamples([Change(position, label=label)]))
    rig.stream(2, lambda *_: None)
    assert {period.labelled for period in rig.store.journal.periods()} == {0}


def test_revoked_sites_neither_raise_the_price_of_a_retrain_nor_make_the_last_one_suspect(rig):
    rig = rig(sites=3, share=0, retraining__cost=0)
    rig.stream(2)
    before = rig.store.journal.periods()[-1].retrain_cost
    revoke(rig, "site-2", "site-3")
    rig.stream(5, swapped)
    assert rig.store.journal.periods()[-1].retrain_cost == pytest.approx(before / 3)
    assert not rig.store.sites.all()[0].suspect


def test_labels_that_ended_a_week_ago_make_no_site_suspect(rig):
    rig = rig(sites=2, share=0)
    rig.stream(1)
    rig.stream(5, only("site-1", swapped))
    assert rig.store.sites.all()[0].suspect
    rig.wait(WEEK)
    rig.stream(2, only("site-1", swapped))
    assert not rig.store.sites.all()[0].suspect


def test_the_site_that_remains_of_a_fleet_can_change_the_concept(rig):
    rig = rig(sites=2, site__audit_share=0)
    rig.stream(1)
    revoke(rig, "site-2")
    rig.stream(2, swapped)
    rig.retrain()
    assert rig.store.history.release(2).outdated_samples > 200


def test_another_site_takes_over_from_a_canary_that_is_revoked(rig):
    rig = rig(sites=2)
    rig.stream(1)
    rig.fleet.command(Retrain(canary=True))
    rig.wait(60)
    (canary,) = [site for site in rig.fleet.sites if site.core.state.shadow]
    revoke(rig, canary.name)
    rig.wait(60)
    assert [site.core.state.shadow for site in rig.fleet.sites] == [2]


def test_a_site_cannot_use_up_the_numbers_of_releases(rig):
    rig = rig(sites=2)
    invite = rig.state.invite
    channel = site_channel(invite.topics, invite.address, invite.key)
    claim = CheckIn(0, 1, 1, rig.state.desired_tag, release=2**31 - 1)
    rig.fleet.coordinator.step(Received(channel.topic, channel.seal(claim)))
    rig.fleet.command(Retrain())
    rig.wait(60)
    assert rig.serving() == {2}


def test_a_class_whose_samples_are_all_gone_does_not_cost_the_rare_class_its_threshold(rig):
    rig, test = rig(data=defects(2100, 0), initial=2000), defects(20_000, 1)
    mistaken = np.setdiff1d(np.arange(2, 12), rig.store.samples.measuring().positions).tolist()
    rig.fleet.command(LabelSamples([(position, "typo") for position in mistaken]))
    rig.retrain()
    rig.fleet.command(Delete(mistaken))
    rig.wait(1)
    rig.retrain()
    model = rig.site.core.model
    assert (model.number, model.schema.classes[2], model.conduct.offsets[2]) == (3, "typo", 0)
    assert score(model, test.inputs, test.labels) > 0.75


def test_fidelity_is_chosen_for_the_bytes_and_the_traffic_of_the_last_week(rig):
    rig = rig(budget="1MB/day")
    rig.stream(2)
    period, journal = rig.store.journal.periods()[-1], rig.store.journal
    for number in range(period.number + 1, 700):
        journal.add_period(replace(period, number=number, seen=100, uplink_bytes=300 * number))
    assert rig.fleet.coordinator._core._retraining.lend().bytes_per_seen == 3
