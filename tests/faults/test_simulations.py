"""Seeded faults on the virtual fleet, and bugs put in on purpose, which the checks must catch."""

import pytest
from chaos_simulations import first_project, simulate_seed

from siftline_central.store.samples import SampleStore
from siftline_common.protocol.messages import CheckIn
from siftline_common.protocol.sealing import site_channel
from siftline_common.transport import Received
from siftline_edge.allowance import Allowance
from siftline_sim.invariants import InvariantError
from tests.rigs import points

SHORT_OF_BYTES = 9  # a seed whose budget binds


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    return first_project(tmp_path_factory.mktemp("table"))


@pytest.mark.parametrize("seed", [6, SHORT_OF_BYTES])
def test_faults_break_no_invariant(first, seed):
    counts = simulate_seed(seed, first).counts
    assert counts["releases"] >= 3
    assert all(counts[key] for key in ("acknowledged", "outages", "restarts", "clock_jumps"))


def test_a_sample_that_is_acknowledged_and_not_stored_is_caught(first, monkeypatch):
    add = SampleStore.add
    monkeypatch.setattr(
        SampleStore, "add", lambda self, site, n, new, wall: add(self, site, n, new[1:], wall)
    )
    with pytest.raises(InvariantError, match="lacks a sample that was acknowledged"):
        simulate_seed(6, first)


def test_a_site_that_does_not_pay_for_its_packets_is_caught(first, monkeypatch):
    monkeypatch.setattr(Allowance, "pay", lambda *_: None)
    with pytest.raises(InvariantError, match="over its budget"):
        simulate_seed(SHORT_OF_BYTES, first)


def test_after_a_week_offline_a_site_sends_its_best_and_takes_the_latest_release(rig):
    rig = rig(agent__spool_samples=100)
    rig.site.link.cut(rig.fleet.clock.now + 7 * 86_400)
    for day in range(7):
        data = points(100, seed=day)
        rig.predict(data.inputs, data.labels)
        rig.wait(86_400 - 1)
    assert (rig.counters.acknowledged, bool(rig.state.problems["broker"])) == (0, True)
    rig.retrain()
    rig.wait(3600)
    assert (rig.state.release, rig.state.problems, rig.state.waiting) == (2, {}, 0)
    assert len(rig.stored()) == rig.counters.spooled - rig.counters.evicted >= 100


def test_a_clone_is_noticed_though_it_is_never_answered_and_forgotten_once_it_is_gone(rig):
    rig = rig()
    invite = rig.state.invite
    channel = site_channel(invite.topics, invite.address, invite.key)
    for serial in range(1, 5):
        message = CheckIn(1, serial, 1, rig.state.desired_tag, 1)
        rig.fleet.coordinator.step(Received(channel.topic, channel.seal(message)))
        rig.wait(20)
    assert rig.store.sites.all()[0].cloned
    rig.wait(4 * 3600)
    assert not rig.store.sites.all()[0].cloned
