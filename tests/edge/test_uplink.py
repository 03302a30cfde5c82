import itertools

import numpy as np
import pytest
from msgspec.structs import replace

from siftline_common import wire
from siftline_common.protocol.framing import MAX_PACKET_BYTES
from siftline_common.protocol.messages import CheckIn, Piece
from siftline_common.samples import codec
from siftline_common.samples.readers import Dataset
from siftline_common.schema import Images
from tests.rigs import points

HOUR, DAY = 3600, 86_400


def metered(rig):
    """A list that gathers the time and size of every packet that the site sends."""
    packets, add = [], rig.site.meter.add

    def record(size, since, until):
        packets.append((until, size))
        add(size, since, until)

    rig.site.meter.add = record
    return packets


def test_no_interval_exceeds_the_budget_through_losses_and_restarts(rig):
    rig = rig(budget="24kB/day", site__burst="3kB", link__loss=0.2)
    packets = metered(rig)
    for hour in range(48):
        rig.predict(points(300, seed=hour).inputs)
        rig.wait(HOUR)
        if hour % 5 == 0:
            rig.site.restart()
    times, sizes = np.array(packets).T
    totals = np.concatenate([[0], sizes.cumsum()])
    for first, last in itertools.combinations_with_replacement(range(len(times)), 2):
        allowed = 3000 + (times[last] - times[first]) * 1000 / HOUR
        assert totals[last + 1] - totals[first] <= allowed
    assert totals[-1] > 0.9 * 48_000


def test_restarting_grants_no_new_burst(rig):
    rig = rig(budget="2kB/day", site__burst="5kB")
    for _ in range(30):
        rig.predict(points(500).inputs)
        rig.wait(10)
        rig.site.restart()
    assert 4000 < rig.counters.uplink_bytes <= 5010


def test_samples_leave_the_reserve_so_a_release_still_comes_at_once(rig):
    rig = rig(budget="5kB/day")
    rig.predict(points(2000).inputs)
    rig.wait(60)
    began = rig.fleet.clock.now
    rig.retrain()
    assert rig.state.waiting > 1000
    assert rig.fleet.clock.now - began < 35  # training takes 30 s


def test_a_silent_coordinator_is_sent_few_samples_and_nothing_is_lost(rig):
    rig = rig(selector="all")
    rig.fleet.coordinator.link.cut(until=rig.fleet.clock.now + DAY)
    sent = rig.tap()
    ids = []
    for seed in range(20):
        ids += rig.predict(points(10, seed=seed).inputs)
        rig.wait(HOUR)
    assert rig.counters.acknowledged == 0
    assert sum(isinstance(message, Piece) for message in sent) <= 2
    assert sum(isinstance(message, CheckIn) for message in sent) < 35
    rig.wait(4 * HOUR + 60)  # the coordinator's hello ends the backoff
    assert set(rig.stored()) == set(ids)
    assert (rig.counters.acknowledged, rig.state.waiting) == (200, 0)


def test_a_slow_link_causes_no_repeats(rig):
    rig = rig(selector="all", link__rate="100B/s")
    sent = rig.tap()
    rig.predict(points(20_000).inputs)
    rig.wait(2 * HOUR)
    pieces = [(m.parcel, m.offset) for m in sent if isinstance(m, Piece)]
    assert rig.counters.acknowledged == 20_000
    assert len(pieces) == len(set(pieces))


@pytest.mark.parametrize("burst", ["2kB", "1MB"])
def test_a_large_sample_travels_in_pieces_and_resumes_after_restarts(rig, burst):
    data = points(110, columns=30_000)
    rig = rig(
        data=data,
        budget="1kB/s",
        site__fidelity="lossless",
        site__downlink="unlimited",
        site__burst=burst,
        link__rate="2kB/s",
        training__steps=1,
        model__width=1,
    )
    packets = metered(rig)
    (id_,) = rig.predict(data.inputs[:1])
    rig.wait(40)
    assert not rig.stored()
    rig.site.restart()
    rig.fleet.coordinator.restart()
    sent = rig.tap()
    rig.wait(HOUR)
    assert rig.stored()[id_].raw == data.inputs[0].tobytes()
    assert next(m for m in sent if isinstance(m, Piece) and m.total > 10**5).offset > 0
    assert max(size for _, size in packets) <= (2000 if burst == "2kB" else MAX_PACKET_BYTES)


def test_a_parcel_that_the_coordinator_refuses_is_dropped_and_counted(rig, monkeypatch):
    rig = rig()
    with monkeypatch.context() as patch:
        patch.setattr(codec, "encode", lambda *_: (99, b"from a later version"))
        rig.predict(points(1).inputs)
        rig.wait(HOUR)
    assert (rig.counters.refused, rig.state.waiting) == (1, 0)
    assert "codec 99" in rig.state.problems["refusal"]
    (id_,) = rig.predict(points(1).inputs)
    rig.wait(HOUR)
    assert list(rig.stored()) == [id_]


def test_a_sample_is_acknowledged_only_once_it_is_committed(rig, monkeypatch):
    rig = rig()

    def disk_full(*_):
        raise OSError("disk full")

    monkeypatch.setattr(rig.store.sites, "save", disk_full)  # the last write before the commit
    (id_,) = rig.predict(points(1).inputs)
    with pytest.raises(OSError, match="disk full"):
        rig.wait(60)
    rig.wait(1)
    assert (rig.counters.acknowledged, rig.stored()) == (0, {})
    monkeypatch.undo()
    rig.fleet.coordinator.restart()
    rig.wait(60)
    assert (rig.counters.acknowledged, list(rig.stored())) == (1, [id_])


def test_an_idle_site_costs_little(rig):
    rig = rig()
    before = rig.counters.uplink_bytes + rig.counters.downlink_bytes
    rig.wait(DAY)
    assert 1000 < rig.counters.uplink_bytes + rig.counters.downlink_bytes - before < 5000


def test_an_outage_leaves_the_burst_for_when_the_link_is_back(rig):
    rig = rig(budget="10kB/day", site__burst="30kB")
    rig.site.link.cut(until=rig.fleet.clock.now + 3 * DAY)
    rig.wait(2 * DAY)
    assert rig.state.tokens > 29_000


def test_a_site_that_restarts_often_still_reports_within_its_part_of_the_budget(rig):
    rig = rig(budget="5kB/day", site__share=0)
    for _ in range(40):
        rig.predict(points(10).inputs)
        rig.wait(3 * HOUR)
        rig.site.step()
        rig.site.restart()
    assert rig.store.sites.all()[0].seen > 300
    assert rig.counters.uplink_by_kind["reports"] <= 0.05 * 5 * 5000


def test_an_uplink_limit_holds_against_pings_too(rig):
    rig = rig(agent__uplink_limit="3kB")
    rig.predict(points(2000).inputs)
    rig.wait(10 * DAY)
    assert 2900 < rig.site.meter.total_bytes <= 3000
    assert not rig.state.connected


def test_samples_are_lossless_while_the_budget_allows_and_audit_samples_always(rig):
    rig = rig(budget="100kB/day", site__audit_share=0.5)
    few = rig.predict(points(50, seed=1).inputs)
    rig.wait(HOUR)
    assert {rig.stored()[id_].fidelity for id_ in few} == {"lossless"}
    rig.predict(points(20_000, seed=2).inputs)
    rig.wait(1200)
    later = [sample for id_, sample in rig.stored().items() if id_ not in few]
    assert {(s.audit_level is None, s.fidelity == "lossless") for s in later} == {
        (True, False),
        (False, True),
    }


def test_lossless_can_be_pinned_and_carries_fewer_samples(rig):
    counts = {}
    for fidelity in ("auto", "lossless"):
        made = rig(data=points(200, columns=20), budget="20kB/day", site__fidelity=fidelity)
        made.predict(points(2000, columns=20, seed=1).inputs)
        made.wait(DAY)
        counts[fidelity] = len(made.stored())
    assert {sample.fidelity for sample in made.stored().values()} == {"lossless"}
    assert counts["auto"] > 2 * counts["lossless"]


def test_a_data_cap_holds_over_every_window_in_both_directions(rig):
    rig = rig(data=points(200, columns=50), site__data_cap="500kB/day", site__fidelity="lossless")
    packets, deliver = metered(rig), rig.site.link.deliver

    def counted(message):
        packets.append((rig.fleet.clock.now, len(message.topic) + len(message.payload) + 5))
        deliver(message)

    rig.site.link.deliver = counted
    for hour in range(60):
        rig.predict(points(300, columns=50, seed=hour).inputs)
        rig.wait(HOUR)
        if hour % 12 == 0:
            rig.site.restart()
            rig.retrain()
    times = np.array([time for time, _ in packets])
    # A ping's answer is not among the packets, so the ping counts twice.
    sizes = np.array([wire.packet_bytes(size, False) * (1 + (size == 2)) for _, size in packets])
    busiest = max(sizes[(start <= times) & (times <= start + DAY)].sum() for start in times)
    assert 350_000 < busiest <= 500_000  # once its burst is spent, a site earns 380 kB a day


def test_an_image_that_the_chosen_fidelity_would_ruin_travels_lossless(rig):
    bright = np.random.default_rng(0).integers(0, 2, (200, 8, 8), dtype=np.uint8) * 255
    labels = np.where(bright[:, 0, 0], "on", "off").astype(object)
    rig = rig(data=Dataset(Images((8, 8)), bright, labels), budget="10kB/day", site__audit_share=0)
    rig.state.desired = replace(rig.state.desired, fidelity="2 levels")
    rig.site.predict(np.concatenate([bright, bright // 6]), None)
    rig.wait(DAY)
    arrived = {(max(sample.raw), sample.fidelity) for sample in rig.stored().values()}
    assert (42, "lossless") in arrived
    assert {brightest for brightest, _ in arrived} == {42, 255}
