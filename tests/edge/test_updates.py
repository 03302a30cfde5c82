import pytest
from msgspec.structs import replace

from siftline_central.store.commands import Retrain
from siftline_common.protocol.messages import Chunk, Fetch, Offer, State, tag_of
from siftline_common.protocol.sealing import sign
from siftline_common.release.manifest import digest_of
from siftline_common.samples.codec import compress
from siftline_common.transport import Received
from tests.rigs import points

HOUR = 3600


def tell(rig, message):
    channel = rig.channel()
    rig.site.step(Received(channel.topic, channel.seal(message)))


def desire(rig, key=None, **changes):
    desired = replace(rig.state.desired, **{"number": rig.state.desired.number + 1} | changes)
    tell(rig, State(0, sign(desired, key or rig.store.identity.signing_key)))


@pytest.mark.parametrize(
    "flaw",
    [{"key": bytes(32)}, {"project": "other"}, {"address": "other"}, {"number": 1}],
    ids=["forged", "foreign project", "foreign site", "replayed"],
)
def test_a_desired_state_that_is_not_ours_and_new_is_ignored(rig, flaw):
    rig = rig()
    first = rig.state.desired.release
    rig.retrain()
    desire(rig, release=first, **flaw)
    assert rig.site.core.model.number == 2


def test_the_previous_model_is_kept_and_returns_without_a_download(rig):
    rig = rig()
    first = rig.state.desired.release
    rig.retrain()
    desire(rig, release=first)
    assert rig.site.core.model.number == 1


@pytest.mark.parametrize(
    ("signed", "cause"), [(b"what was signed", "its hash"), (b"no model", "does not run")]
)
def test_a_bad_release_never_serves_and_is_not_fetched_for_ever(rig, signed, cause):
    rig = rig()
    packed = compress(b"no model")
    desire(rig, release=Offer(2, digest_of(signed), len(packed)))
    for _ in range(2):
        tell(rig, Chunk(tag_of(digest_of(signed)), 0, packed))
    sent = rig.tap()
    assert rig.site.core.model.number == 1
    assert cause in rig.state.problems["release"]
    rig.fleet.coordinator.link.cut(until=rig.fleet.clock.now + 2 * HOUR)
    rig.wait(HOUR)
    assert not any(isinstance(message, Fetch) for message in sent)


def test_a_site_starts_offline_from_its_last_good_model(rig):
    rig = rig()
    rig.retrain()
    rig.site.link.cut(until=rig.fleet.clock.now + HOUR)
    rig.site.restart()
    assert rig.site.core.model.number == 2
    with rig.site.database as database:
        database.execute("UPDATE models SET onnx = x'00' WHERE position = 2")
    rig.site.restart()
    assert rig.site.core.model.number == 1
    rig.fleet.settle()
    assert rig.site.core.model.number == 2


def test_a_download_resumes_after_a_restart(rig):
    rig = rig(data=points(200, columns=2000), link__rate="1kB/s", training__steps=1)
    size = rig.state.desired.release.size_bytes
    assert size > 200_000
    rig.fleet.command(Retrain())
    rig.wait(30 + size / 2000)
    assert rig.state.release == 1
    rig.site.restart()
    rig.fleet.settle()
    assert rig.counters.downlink_by_kind["releases"] == pytest.approx(2 * size, rel=0.02)
