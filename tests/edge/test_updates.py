import pytest
from msgspec.structs import replace

from siftline_central.store.commands import Retrain
from siftline_common.compression import compress
from siftline_common.protocol.messages import Chunk, Fetch, Offer, Package, State, tag_of
from siftline_common.protocol.sealing import sign
from siftline_common.release.manifest import digest_of
from siftline_common.release.patch import Patch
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
    patch = Patch(2, [], b"", compress(b"no model")).encode()
    desire(rig, release=Offer(2, digest_of(signed), [Package(b"", b"tag", len(patch))]))
    for _ in range(2):
        tell(rig, Chunk(b"tag", 0, patch))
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
        database.execute(
            "UPDATE models SET file = x'00' WHERE digest = ?", [rig.site.core.model.digest]
        )
    rig.site.restart()
    assert rig.site.core.model.number == 1
    rig.fleet.settle()
    assert rig.site.core.model.number == 2


def test_a_download_resumes_after_a_restart(rig):
    rig = rig(data=points(200, columns=4000), link__rate="1kB/s", training__steps=1)
    size = rig.store.history.current().size_bytes
    assert size > 200_000
    with rig.site.database as database:
        database.execute("DELETE FROM models")
    rig.site.restart()
    rig.wait(size / 2000)
    assert rig.state.release is None
    rig.site.restart()
    rig.fleet.settle()
    assert rig.counters.downlink_by_kind["releases"] == pytest.approx(2 * size, rel=0.02)


def downloaded(rig, act):
    before = rig.counters.downlink_by_kind["releases"]
    act()
    return rig.counters.downlink_by_kind["releases"] - before


def test_a_site_that_missed_releases_gets_their_patches_and_not_the_whole_model(rig):
    rig = rig(data=points(200, columns=400), training__steps=5)
    rig.site.link.cut(until=rig.fleet.clock.now + HOUR)
    for _ in range(2):
        rig.fleet.command(Retrain())
        rig.wait(100)
    offer = rig.store.history.current().offer
    patch, whole = offer.package_for([tag_of(rig.site.core.model.digest)]), offer.packages[0]
    assert downloaded(rig, rig.fleet.settle) < patch.size_bytes * 1.05 < whole.size_bytes
    assert rig.site.core.model.digest == offer.digest


def test_a_site_whose_base_is_damaged_falls_back_on_the_whole_model(rig):
    rig = rig(data=points(200, columns=400), training__steps=5)
    with rig.site.database as database:
        database.execute("UPDATE file_blocks SET content = zeroblob(length(content))")
    rig.retrain()
    assert rig.site.core.model.digest == rig.store.history.current().offer.digest
    assert "release" not in rig.state.problems


def test_releases_wait_for_the_downlink_budget_and_samples_do_not(rig):
    rig = rig(data=points(200, columns=4000), site__downlink="100kB/day", training__steps=1)
    assert (
        rig.fleet.clock.now > (rig.counters.downlink_by_kind["releases"] * 0.99 - 100_000) * 0.864
    )
    rig.fleet.command(Retrain())
    rig.wait(60)
    rig.predict(points(1, columns=4000).inputs)
    rig.wait(60)
    assert (rig.state.release, rig.counters.acknowledged) == (1, 1)
    rig.fleet.settle()


def test_releases_that_come_faster_than_a_site_downloads_still_reach_it(rig):
    rig = rig(data=points(200, columns=2000), link__rate="200B/s", training__steps=1)
    for _ in range(6):
        rig.fleet.command(Retrain())
        rig.wait(rig.store.history.current().size_bytes / 200 / 2)
    assert rig.state.release > 1
    rig.fleet.settle()
