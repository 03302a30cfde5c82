import random
import sqlite3

import pytest
from msgspec.structs import replace

from siftline_central.core import CoordinatorCore
from siftline_central.jobs import JobFailed, TrainJob
from siftline_central.project import read_settings
from siftline_central.store.commands import LabelSamples, Retrain
from siftline_central.training import job
from siftline_common.errors import InputError
from siftline_common.protocol.messages import CheckIn
from siftline_common.protocol.sealing import site_channel
from siftline_common.transport import Received
from tests.rigs import points

HOUR = 3600
PERIODIC = {"rounds": None, "retraining__policy": "periodic", "gate__canary": "never"}


def test_the_periodic_policy_waits_for_its_time_and_for_new_labels(rig):
    rig = rig(
        **PERIODIC, retraining__every="2h", retraining__min_new_labels=10, retraining__min_gain=0
    )
    data = points(30, seed=1)
    rig.predict(data.inputs[:10], data.labels[:10])
    rig.wait(1.9 * HOUR)
    assert rig.state.release == 1
    rig.wait(0.2 * HOUR)
    assert rig.state.release == 2
    rig.predict(data.inputs[10:19], data.labels[10:19])
    (unlabelled,) = rig.predict(data.inputs[19:20])
    rig.wait(10 * HOUR)
    assert rig.state.release == 2
    rig.label((unlabelled, data.labels[19]))
    rig.wait(60)
    assert rig.state.release == 3


def test_a_retrain_that_a_crash_cut_short_is_done_after_it(rig):
    rig = rig()
    rig.fleet.command(Retrain())
    rig.wait(10)
    rig.fleet.coordinator.restart()
    rig.wait(60)
    assert (rig.store.commands.outcome(1).release, rig.state.release) == (2, 2)


def test_a_failed_job_is_told_to_who_asked_and_changes_no_release(rig):
    rig = rig()
    core = CoordinatorCore(rig.store, rig.fleet.deployment.settings, 0, random.Random(0))
    number = rig.store.commands.submit(Retrain())
    assert any(isinstance(action, TrainJob) for action in core.step([], 0, 0))
    core.step([JobFailed("out of memory")], 1, 1)
    assert rig.store.commands.outcome(number).failure == "out of memory"
    assert rig.store.history.current().number == 1


def test_a_label_seen_three_times_becomes_a_class_and_a_typo_does_not(rig):
    rig = rig(site__audit_share=0)
    rig.predict(points(4).inputs, ["up", "up", "up", "rihgt"])
    rig.wait(60)
    rig.retrain()
    assert rig.site.core.model.schema.classes == ("left", "right", "up")


def test_other_spellings_of_a_label_make_no_class_of_their_own(rig):
    rig = rig(site__audit_share=0)
    rig.predict(points(9).inputs, ["up", "up", "up", "Up", "Up", "UP", None, None, None])
    rig.wait(60)
    rig.fleet.command(LabelSamples([(position, "LEFT") for position in range(101, 110)][-3:]))
    rig.retrain()
    assert rig.site.core.model.schema.classes == ("left", "right", "up")


def test_a_label_given_at_the_centre_outranks_the_sites(rig):
    rig = rig()
    (id_,) = rig.predict(points(1).inputs)
    rig.wait(60)
    rig.fleet.command(LabelSamples([(101, "left")]))
    rig.label((id_, "right"))
    rig.wait(60)
    assert rig.stored()[id_].label == "left"


def test_a_lower_share_reaches_the_site_and_binds_at_once(rig):
    rig = rig(selector="loss", site__audit_share=0)
    rig.predict(points(100).inputs)  # these earn credit, and await labels
    settings = rig.fleet.deployment.settings
    changed = replace(settings, site=replace(settings.site, share=0.5))
    object.__setattr__(rig.fleet.deployment, "settings", changed)
    rig.fleet.coordinator.restart()
    rig.wait(5)
    rig.predict(points(100).inputs, points(100).labels)
    rig.wait(HOUR)
    assert len(rig.stored()) == 50


def test_a_coordinator_restored_from_backup_continues_above_what_sites_hold(rig):
    rig = rig()
    backup = sqlite3.connect(":memory:")
    rig.store.transaction.backup(backup)
    rig.retrain()
    rig.retrain()
    backup.backup(rig.store.transaction)
    rig.fleet.coordinator.restart()
    rig.wait(60)
    assert (rig.state.release, rig.state.desired.number) == (1, 4)
    rig.retrain()
    assert rig.state.release == 4  # the numbers 2 and 3 are not given out twice


def test_two_agents_with_one_invite_are_noticed_and_a_restart_is_not(rig):
    rig = rig()
    for _ in range(8):
        rig.site.restart()
        rig.wait(5)
    assert not rig.store.sites.all()[0].cloned
    invite = rig.state.invite
    channel = site_channel(invite.topics, invite.address, invite.key)
    for serial in range(1, 8):
        message = CheckIn(serial % 2, serial, 1, rig.state.desired_tag, 1)
        rig.fleet.coordinator.step(Received(channel.topic, channel.seal(message)))
    assert rig.store.sites.all()[0].cloned


def test_noise_on_a_sites_topic_is_counted_and_stops_nothing(rig):
    rig = rig()
    invite = rig.state.invite
    for topic in (invite.topics.up(invite.address), invite.topics.up("stranger")):
        for payload in (b"", b"\x01", b"\x01" + bytes(40), bytes(100_000)):
            rig.fleet.coordinator.step(Received(topic, payload))
    (id_,) = rig.predict(points(1).inputs)
    rig.wait(60)
    assert (rig.store.sites.all()[0].bad_messages, list(rig.stored())) == (4, [id_])


def test_a_release_that_gains_too_little_for_its_bytes_waits_unless_it_is_asked_for(rig):
    rig = rig(**PERIODIC, retraining__every="1h", retraining__min_gain=50)
    data = points(30, seed=1)
    rig.predict(data.inputs, data.labels)
    rig.wait(1.5 * HOUR)
    assert rig.state.release == 1
    assert "would save each site about" in rig.store.history.release(2).reason
    rig.retrain()
    assert (rig.state.release, rig.store.history.release(2).standing) == (3, "dropped")


def test_the_policy_issues_no_more_than_the_downlink_budget_earns(rig):
    rig = rig(**PERIODIC, retraining__every="1h", retraining__min_gain=0, site__downlink="10kB/day")
    data = points(300, seed=1)
    rig.predict(data.inputs, data.labels)
    rig.wait(1.5 * HOUR)
    assert "downlink budget" in rig.store.history.release(2).reason
    rig.fleet.coordinator.restart()
    rig.wait(4 * 24 * HOUR)
    assert rig.state.release == 2
    assert rig.decided() == ["retrain", "wait", "issue"]


def test_flips_are_judged_at_the_start_and_again_when_the_store_has_doubled(rig, monkeypatch):
    judged = []
    monkeypatch.setattr(job, "flips_help", lambda inputs, *_: judged.append(len(inputs)) or True)
    rig = rig(site__audit_share=0)
    for seed in range(3):
        data = points(60, seed=seed)
        rig.predict(data.inputs, data.labels)
        rig.wait(60)
        rig.retrain()
    assert (judged, rig.store.history.current().flips.used) == ([90, 210], True)


@pytest.mark.parametrize(
    ("edits", "cause"),
    [
        ({'reduction = "none"': 'reduction = "shrink"'}, "does not fit"),
        ({'name = "auto"': 'name = "lstn"'}, "did you mean 'lstm'"),
        (
            {'name = "auto"': 'name = "net.py:Net"', 'reduction = "none"': 'reduction = "hashing"'},
            "for built-in networks only",
        ),
    ],
)
def test_an_edit_that_no_retrain_could_follow_is_refused_with_its_file(rig, edits, cause):
    path = rig().fleet.deployment.folder / "siftline.toml"
    for old, new in edits.items():
        path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match=f"siftline.toml: .*{cause}"):
        read_settings(path.parent)
