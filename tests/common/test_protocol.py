import sqlite3

import msgspec
import numpy as np
import pytest
import zstandard

from siftline_common.database import FolderInUseError, open_database, own_folder
from siftline_common.errors import InputError, ProtocolError
from siftline_common.protocol.framing import Broker, Topics
from siftline_common.protocol.messages import Ack, Fetch, Hello
from siftline_common.protocol.parcels import (
    Coded,
    Sample,
    Samples,
    decode_parcel,
    encode_parcel,
)
from siftline_common.protocol.reports import Tally
from siftline_common.protocol.sealing import coordinator_channel, site_channel
from siftline_common.schema import Images, Sequences

TOPICS = Topics("sl", "abc123")
KEY = bytes(range(32))


def test_a_sealed_message_hides_its_content_and_opens_at_the_other_end():
    payload = coordinator_channel(TOPICS, "a", KEY).seal(Ack(b"parcel", 7, "visible?"))
    assert b"visible" not in payload
    assert site_channel(TOPICS, "a", KEY).open(payload) == Ack(b"parcel", 7, "visible?")


def test_a_message_opens_only_with_its_key_site_and_direction():
    payload = coordinator_channel(TOPICS, "a", KEY).seal(Hello())
    strangers = (
        site_channel(TOPICS, "a", bytes(32)),
        site_channel(TOPICS, "b", KEY),
        coordinator_channel(TOPICS, "a", KEY),
    )
    for channel in strangers:
        with pytest.raises(ProtocolError):
            channel.open(payload)


def test_any_changed_or_missing_byte_is_noticed():
    payload = coordinator_channel(TOPICS, "a", KEY).seal(Ack(b"parcel", 7))
    for i in range(len(payload)):
        for damaged in (payload[:i], payload[:i] + bytes([payload[i] ^ 1]) + payload[i + 1 :]):
            with pytest.raises(ProtocolError):
                site_channel(TOPICS, "a", KEY).open(damaged)


def test_a_well_sealed_message_is_still_checked_for_size():
    payload = site_channel(TOPICS, "a", KEY).seal(Fetch(b"r", list(range(9))))
    with pytest.raises(ProtocolError, match="length <= 8"):
        coordinator_channel(TOPICS, "a", KEY).open(payload)


@pytest.mark.parametrize("layout", [Images((5, 4)), Images((5, 4, 3)), Sequences((6, 2))])
def test_a_batch_crosses_the_link_bit_for_bit(layout):
    inputs = (np.random.default_rng(0).random((3, *layout.shape)) * 255).astype(layout.dtype)
    if isinstance(layout, Sequences):
        inputs[1, 0, 0] = np.nan
    samples = [
        Sample(2**62 + 5, inputs[0].tobytes(), "cat"),
        Sample(2**62 + 9, inputs[1].tobytes(), None, 4),
        Sample(2**62 + 2**40, inputs[2].tobytes(), "cat", 0),
    ]
    content = encode_parcel(Samples(3, [Coded.pack(samples[::-1], layout)]))
    assert decode_parcel(content).batches[0].unpack(layout) == samples


def test_spare_bytes_buy_plain_details_only_where_they_cost_little():
    for side, plain in ((20, True), (4, False)):
        pixels = np.random.default_rng(0).integers(256, size=(30, side, side), dtype=np.uint8)
        samples = [
            Sample(7 * i, x.tobytes(), "ab"[i % 2], i % 3 or None) for i, x in enumerate(pixels)
        ]
        layout = Images((side, side))
        thrifty, quick = (Coded.pack(samples, layout, spare=spare) for spare in (False, True))
        assert isinstance(thrifty.details, bytes)
        assert isinstance(quick.details, list) == plain
        assert (
            decode_parcel(encode_parcel(Samples(1, [quick]))).batches[0].unpack(layout) == samples
        )


@pytest.mark.parametrize("details", [[], [1, 0, 0, 0], [1, 0, 0, 0, 0, 0], [1, 0, 1, 0, 0]])
def test_plain_details_of_the_wrong_length_or_range_are_refused(details):
    layout = Images((2, 2))
    batch = Coded.pack([Sample(1, bytes(4), None), Sample(2, bytes(4), None)], layout)
    with pytest.raises(ProtocolError, match="out of range"):
        msgspec.structs.replace(batch, details=details).unpack(layout)


def test_a_batch_that_inflates_beyond_its_count_is_refused():
    layout = Images((2, 2))
    batch = Coded.pack([Sample(1, bytes(4), None)], layout)
    with pytest.raises(ProtocolError, match="larger than it may be"):
        msgspec.structs.replace(batch, codec=0, data=zstandard.compress(bytes(10**7))).unpack(
            layout
        )


def test_tallies_add_up_also_when_classes_were_appended():
    total = Tally(1, [1, 2], [3], [1], [1], {1: 2}) + Tally(
        1, [1, 1, 5], [7], mistakes={1: 1, 2: 1}
    )
    assert total == Tally(1, [2, 3, 5], [10], [1], [1], {1: 3, 2: 1})


def test_the_sum_of_the_largest_tallies_can_be_read_back():
    largest = Tally(1, [2**40], mistakes={1: 2**40})
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(largest + largest), type=Tally) == largest


def test_a_tally_of_very_many_kinds_of_mistake_stays_small_and_keeps_their_true_classes():
    truth, answers = np.divmod(np.arange(100_000), 500)
    total = Tally(1) + Tally.of_labels(1, answers + 500, truth)
    assert len(total.mistakes) <= 2000 + 200
    assert (np.bincount(total.confusion()[0], total.confusion()[2]) == 500).all()


def test_a_brokers_password_is_parsed_and_never_shown():
    broker = Broker.from_url("mqtts://site:p%40ss@hub.example")
    assert (broker.port, broker.username, broker.password) == (8883, "site", "p@ss")
    assert str(broker) == "mqtts://hub.example:8883"


def test_a_folder_has_one_owner(tmp_path):
    with own_folder(tmp_path), pytest.raises(FolderInUseError):
        own_folder(tmp_path, wait_s=0)


def test_a_database_of_a_later_format_is_refused_and_left_whole(tmp_path):
    open_database(tmp_path / "db", "CREATE TABLE later (x)", 2).close()
    with pytest.raises(InputError, match="format 2"):
        open_database(tmp_path / "db", "CREATE TABLE earlier (x)", 1)
    tables = sqlite3.connect(tmp_path / "db").execute("SELECT name FROM sqlite_schema")
    assert tables.fetchall() == [("later",)]
