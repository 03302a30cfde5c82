"""Seeded property tests: whatever a peer with a valid key sends, it is taken or refused cleanly.

Real messages are changed at random, field by field, so that most get past the first checks.
`SIFTLINE_FUZZ=20` tries twenty times as many.
"""

import os
import random
from contextlib import suppress

import msgspec
import numpy as np
import pytest

from siftline_central.status import read_status
from siftline_common.bulk_integers import Bulk, pack_bulk, unpack_bulk
from siftline_common.entropy import pack_integers, unpack_integers
from siftline_common.errors import ProtocolError
from siftline_common.protocol.framing import Topics
from siftline_common.protocol.messages import Piece, State, tag_of
from siftline_common.protocol.parcels import Update, decode_parcel, encode_parcel
from siftline_common.protocol.sealing import coordinator_channel, sign, site_channel
from siftline_common.release.patch import apply_package
from siftline_common.samples import codec
from siftline_common.transport import Received
from tests.common.test_codecs import LAYOUTS, batch
from tests.rigs import mails, points

TIMES = int(os.environ.get("SIFTLINE_FUZZ", "1"))
NUMBERS = [-1, 0, 1, 2, 3, 64, 999, 1000, 1001, 4096, 2**31 - 1, 2**31, 2**40, 2**63 - 1, 2**64 - 1]
STRANGE = [None, True, 0.0, 1e300, float("nan"), "", "\0<b>\n", "é" * 200, b"", [], {}, [[[]]]]


def damaged(data, rng):
    data, place = bytearray(data), rng.randrange(len(data) + 1)
    match rng.randrange(4):
        case 0:
            del data[place:]
        case 1:
            data[place:place] = rng.randbytes(rng.choice([1, 4, 50]))
        case 2:
            data[place : place + 4] = rng.choice([b"\xff", b"\0", b"\x7f"]) * 4
        case _:
            data[place // 8 : place // 8 + 1] = rng.randbytes(1)  # headers come first
    return bytes(data)


def changed(value, rng):
    """With one part of a MessagePack value changed, mostly to another of its type."""
    if rng.random() < 0.04:
        return rng.choice(STRANGE)
    match value:
        case bytes():
            return damaged(value, rng)
        case int():
            return rng.choice([*NUMBERS, max(0, value - 1), min(value + 1, 2**63)])
        case dict():
            return value | {rng.choice(NUMBERS): rng.choice(NUMBERS)}
        case list() if value and rng.random() < 0.85:
            place = rng.randrange(len(value))
            return [*value[:place], changed(value[place], rng), *value[place + 1 :]]
        case list():
            return rng.choice([value[:-1], value * 2, [*value, 1], [*value, *[2**40] * 20]])
    return rng.choice(STRANGE)


def plain(value):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(value))


def variant(value, rng):
    value = plain(value)
    for _ in range(rng.choice([1, 1, 2, 4])):
        value = changed(value, rng)
    return value


@pytest.mark.parametrize("number", range(len(codec.CODECS)))
def test_a_codec_gives_a_whole_batch_or_refuses(number):
    rng, each, sparse = random.Random(number), codec.CODECS[number][1], mails(3)
    batches = [(layout, batch(layout, 3)) for layout in LAYOUTS] + [(sparse.layout, sparse.inputs)]
    coded = [(at, each.encode(inputs, at)) for at, inputs in batches if each.most(at)]
    refused = 0
    for _ in range(40 * TIMES):
        (layout, data), count = rng.choice(coded), rng.choice([3, 3, 3, 1, 4])
        try:
            inputs, _ = codec.decode(number, damaged(data, rng), layout, count)
        except ProtocolError:
            refused += 1
        else:
            assert (inputs.shape, inputs.dtype) == ((count, *layout.shape), layout.dtype)
    assert refused


def test_integers_come_back_as_they_went_and_damage_never_changes_their_count():
    rng, numbers = random.Random(0), np.random.default_rng(0)
    for _ in range(60 * TIMES):
        runs = numbers.integers(1, 40, rng.randint(1, 4))
        values = (numbers.standard_cauchy(runs.sum()) * 10 ** rng.randint(-1, 5)).clip(-2e8, 2e8)
        values = values.astype(np.int64)
        packed, bulk = pack_integers(values, runs), pack_bulk(values)
        assert unpack_integers(packed, runs).tolist() == values.tolist()
        assert unpack_bulk(bulk, len(values)).tolist() == values.tolist()
        with suppress(ProtocolError):
            assert len(unpack_integers(damaged(packed, rng), runs)) == len(values)
        with suppress(ProtocolError, msgspec.ValidationError):
            other = msgspec.convert(variant(bulk, rng), Bulk)
            assert len(unpack_bulk(other, len(values))) == len(values)


def test_a_spare_field_that_is_nested_without_end_is_refused():
    deep, keys = msgspec.Raw(b"\x91" * 45_000 + b"\0"), (Topics("sl", "p"), "a", bytes(32))
    site, coordinator = site_channel(*keys), coordinator_channel(*keys)
    patch = msgspec.msgpack.encode([2, [], b"", b"", deep])
    for decode, content in [
        (coordinator.open, site.seal([2, b"", [0], deep])),
        (site.open, coordinator.seal([6, deep])),
        (decode_parcel, msgspec.msgpack.encode([1, [], deep])),
        (lambda data: apply_package(b"", data), len(patch).to_bytes(4, "little") + patch),
    ]:
        with pytest.raises(ProtocolError, match="recursion"):
            decode(content)


def test_a_patch_gives_bytes_or_is_refused(rig):
    rig, rng, refused = rig(), random.Random(0), 0
    rig.retrain()
    history = rig.store.history
    base, package = history.model(1), history.package(history.current().offer.packages[-1].tag)
    assert apply_package(base, package) == history.model(2)
    for _ in range(100 * TIMES):
        content = msgspec.msgpack.encode(variant(msgspec.Raw(package[4:]), rng))
        try:
            apply_package(base, len(content).to_bytes(4, "little") + content)
        except ProtocolError:
            refused += 1
    assert refused > 30


@pytest.mark.parametrize("seed", range(TIMES))
def test_nothing_that_one_site_sends_stops_the_coordinator_or_another_site(rig, seed):
    rig = rig(sites=2, rounds=None, site__budget="1MB/s", site__selector="random", seed=seed)
    messages, rng = rig.tap(), random.Random(seed)
    ids = rig.predict(points(20).inputs)
    rig.wait(60)
    rig.label(*((id_, "left") for id_ in ids))
    rig.retrain()
    rig.stream(2, count=30)
    invite, update = rig.state.invite, encode_parcel(Update(1, 2, "", ["up"], [9, 9, 9], [1, 1, 9]))
    channel = site_channel(invite.topics, invite.address, invite.key)
    parcels = [update, *(each.data for each in messages if isinstance(each, Piece))]
    messages, rig.site.link.send = list(messages), lambda action: None
    for _ in range(12):
        for _ in range(60):
            parcel = plain(msgspec.Raw(rng.choice(parcels)))
            parcel[1] = rng.getrandbits(62) if parcel[0] == 2 else parcel[1]  # or it is a repeat
            content = msgspec.msgpack.encode(variant(parcel, rng))
            piece = Piece(tag_of(content), 0, len(content), content)
            message = piece if rng.random() < 0.8 else variant(rng.choice(messages), rng)
            rig.fleet.coordinator.step(Received(channel.topic, channel.seal(message)))
        rig.stream(1, count=30)
        sites = read_status(rig.store.folder)["sites"]
    rig.wait(3600)
    honest = rig.fleet.sites[1]
    assert sites[rig.site.name]["problems"]
    assert honest.core.state.counters.acknowledged == 14 * 30
    assert honest.core.state.release == rig.store.history.current().number


def test_nothing_that_a_holder_of_its_key_sends_changes_what_a_site_serves(rig):
    rig, rng = rig(), random.Random(0)
    channel, heard, step = rig.channel(), [], rig.site.core.step
    invite = rig.state.invite
    ours = site_channel(invite.topics, invite.address, invite.key)

    def listen(events, now):
        heard.extend(ours.open(event.payload) for event in events if isinstance(event, Received))
        return step(events, now)

    rig.site.core.step = listen
    rig.stream(1)
    rig.retrain()
    rig.site.core.step = step
    later = msgspec.structs.replace(rig.state.desired, number=99)
    heard.append(State(0, sign(later, bytes(32))))
    for _ in range(400 * TIMES):
        message = variant(rng.choice(heard), rng)
        rig.site.step(Received(channel.topic, channel.seal(message)))
    assert (rig.state.release, rig.state.desired.number) == (2, 2)
    assert rig.counters.bad_messages > 50
    rig.retrain()
    assert rig.state.release == 3
