"""What the coordinator does with a site whose agent does not keep to the rules."""

import numpy as np

from siftline_central.store.commands import Revoke, SetSite
from siftline_common.protocol.messages import CheckIn, Fetch, Piece, tag_of
from siftline_common.protocol.parcels import Coded, Sample, Samples, encode_parcel
from siftline_common.protocol.sealing import site_channel
from siftline_common.transport import Received
from tests.rigs import points

DAY = 86_400


def record(rig):
    return rig.store.sites.all()[0]


def send(rig, messages):
    invite = rig.state.invite
    channel = site_channel(invite.topics, invite.address, invite.key)
    rig.fleet.coordinator.step(*(Received(channel.topic, channel.seal(m)) for m in messages))


def test_a_site_that_ignores_its_budget_stores_no_more_than_it_and_the_leeway(rig):
    rig = rig(site__budget="864kB/day", site__burst="4kB")  # 10 bytes a second
    rng = np.random.default_rng(0)
    for _ in range(10):
        send(rig, (Piece(tag_of(rng.bytes(9)), 0, 9000, rng.bytes(950)) for _ in range(20)))
        rig.wait(100)
    admitted = 200 - record(rig).over_budget
    assert 17 <= admitted <= (4000 + 10 * 600 + 10 * 900 * 1.01) / 990


def test_a_site_at_its_full_budget_is_never_held_back(rig):
    rig = rig(
        site__budget="100kB/day",
        site__selector="random",
        site__fidelity="lossless",
        link__duplication=0.2,
    )
    for hour in range(12):
        data = points(1500, seed=hour)
        rig.predict(data.inputs, data.labels)
        rig.wait(3600)
    assert rig.counters.uplink_bytes > 45_000
    assert record(rig).over_budget == 0
    assert record(rig).backlog.waiting > 1000


def test_floods_of_requests_are_not_answered(rig):
    rig = rig(site__downlink="100kB/day")
    package = rig.state.desired.release.packages[0]
    before = record(rig).downlink_bytes
    send(rig, [Fetch(package.tag, [0])] * 1000)
    assert record(rig).downlink_bytes - before < 1.1 * (101_000 + 6 * package.size_bytes)
    ignored = record(rig).over_budget
    send(rig, (CheckIn(1, serial, 0, b"", 1) for serial in range(1000)))
    assert 340 <= record(rig).over_budget - ignored < 350


def test_a_revoked_site_stores_nothing_hears_nothing_and_goes_on_predicting(rig):
    rig = rig(site__selector="all")
    rig.fleet.command(Revoke(rig.site.name))
    heard = rig.counters.downlink_by_kind["control"]
    rig.fleet.coordinator.restart()
    assert rig.predict([[1, 0]], ["right"])
    rig.wait(DAY)
    assert (rig.stored(), rig.counters.downlink_by_kind["control"]) == ({}, heard)


def test_a_sites_own_budget_reaches_it_and_never_raises_its_part_of_the_fleets(rig):
    rig = rig(sites=2, drift__fleet_budget="2MB/day")
    for site, budget in zip(rig.fleet.sites, ["100kB/day", "5MB/day"], strict=True):
        rig.fleet.command(SetSite(site.name, budget, "margin"))
    rig.wait(60)
    settings = [site.core.state.settings for site in rig.fleet.sites]
    assert [round(each.rate_bytes_per_s * DAY, -1) for each in settings] == [100_000, 1_000_000]
    assert [(each.confirmed, each.own_selector) for each in rig.store.sites.all()] == [
        (True, "margin")
    ] * 2


def test_small_parcels_that_decode_to_megabytes_do_not_fill_the_store(rig):
    rig = rig(data=points(150, columns=400), site__budget="86kB/day", site__burst="4kB")
    layout, parcels = rig.store.identity.layout, []
    for first in range(0, 80_000, 4000):
        blank = [Sample(first + i, bytes(1600), None) for i in range(4000)]
        parcels.append(encode_parcel(Samples(1, [Coded.pack(blank, layout)])))
    send(rig, (Piece(tag_of(each), 0, len(each), each) for each in parcels))
    assert record(rig).samples == 4 * 4000  # 6.4 MB each, until 21.4 MB are used up
