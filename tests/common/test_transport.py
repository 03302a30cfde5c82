"""One suite for every transport: the simulated link, the embedded broker and Mosquitto."""

import random
from contextlib import closing
from unittest.mock import Mock

import pytest

from siftline_central.brokers.embedded import free_port
from siftline_central.brokers.kept import start_embedded
from siftline_common.errors import SiftlineError
from siftline_common.mqtt import MqttTransport
from siftline_common.protocol import framing
from siftline_common.protocol.framing import Broker, Topics
from siftline_common.transport import Connect, Connected, Disconnected, Overhead, Publish, Received
from siftline_sim.clock import Clock
from siftline_sim.links import SimulatedBroker, SimulatedLink
from siftline_sim.scenario import Link
from tests.relay import Relay
from tests.rigs import wait_until

TOPICS = Topics("tests/siftline", "abc123")


class Client:
    def __init__(self, network, endpoint):
        self.events = []
        self.network = network
        self.transport = network.transport(endpoint, self.events.append)

    def of(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    def connect(self):
        before = len(self.of(Connected))
        self.transport.send(Connect())
        self.network.until(lambda: len(self.of(Connected)) > before)
        return self

    def hears(self, count):
        self.network.until(lambda: len(self.of(Received)) >= count)
        return [(event.topic, event.payload) for event in self.of(Received)]


class Network:
    def site(self, address):
        return Client(self, TOPICS.site(self.broker, address))

    def coordinator(self):
        return Client(self, TOPICS.coordinator(self.broker))


class Simulated(Network):
    broker = Broker("simulated", 0)

    def __init__(self):
        self.clock, self.hub, self.links = Clock(), SimulatedBroker(), []

    def transport(self, endpoint, listener):
        link = SimulatedLink(endpoint, listener, self.hub, self.clock, Link(), random.Random(0))
        self.links.append(link)
        return link

    def until(self, condition):
        assert self.clock.run(self.clock.now + 200, condition)

    def go_down(self):
        for link in self.links:
            link.cut(self.clock.now + 1000)


class Real(Network):
    until = staticmethod(wait_until)

    def __init__(self, port):
        self.relay, self.transports = Relay(port), []
        self.broker = Broker("127.0.0.1", self.relay.port)

    def transport(self, endpoint, listener):
        self.transports.append(MqttTransport(endpoint, listener))
        return self.transports[-1]

    def go_down(self):
        self.relay.close()

    def close(self):
        for each in [*self.transports, self.relay]:
            each.close()


@pytest.fixture(scope="module")
def embedded():
    port = free_port()
    with closing(start_embedded(port)):
        yield port


@pytest.fixture(params=["simulated", "embedded", "mosquitto"])
def network(request):
    if request.param == "simulated":
        yield Simulated()
    else:
        with closing(Real(request.getfixturevalue(request.param))) as real:
            yield real


def test_the_coordinator_hears_every_site_and_a_site_only_its_own_topic(network):
    centre, a, b = (c.connect() for c in (network.coordinator(), *map(network.site, "ab")))
    a.transport.send(Publish(TOPICS.up("a"), b"from a"))
    b.transport.send(Publish(TOPICS.up("b"), b"from b"))
    assert sorted(centre.hears(2)) == [(TOPICS.up("a"), b"from a"), (TOPICS.up("b"), b"from b")]
    centre.transport.send(Publish(TOPICS.down("b"), b"for b"))
    centre.transport.send(Publish(TOPICS.down("a"), b"for a"))
    assert a.hears(1) == [(TOPICS.down("a"), b"for a")]


def test_packets_up_to_the_largest_arrive_whole_and_in_order(network):
    centre, site = network.coordinator().connect(), network.site("a").connect()
    sizes = [1, framing.MAX_PACKET_BYTES - 40, 2, 20_000, *range(100, 140)]
    payloads = [random.Random(size).randbytes(size) for size in sizes]
    for payload in payloads:
        site.transport.send(Publish(TOPICS.up("a"), payload))
    assert [payload for _, payload in centre.hears(len(sizes))] == payloads


def test_nothing_sent_without_a_connection_is_kept_for_later(network):
    centre, site = network.coordinator().connect(), network.site("a").connect()
    site.transport.close()
    site.transport.send(Publish(TOPICS.up("a"), b"lost"))
    site.connect().transport.send(Publish(TOPICS.up("a"), b"fresh"))
    assert centre.hears(1) == [(TOPICS.up("a"), b"fresh")]


def test_a_new_connection_is_subscribed_again(network):
    centre, site = network.coordinator().connect(), network.site("a").connect().connect()
    centre.transport.send(Publish(TOPICS.down("a"), b"again"))
    assert site.hears(1) == [(TOPICS.down("a"), b"again")]


def test_a_lost_connection_and_a_failed_attempt_are_each_told_once(network):
    site = network.site("a").connect()
    network.go_down()
    network.until(lambda: site.of(Disconnected))
    site.transport.send(Connect())
    network.until(lambda: len(site.of(Disconnected)) == 2)
    assert len(site.of(Connected)) == 1


def test_the_handshake_is_counted(network):
    # The client id has 11 characters and the topic 25: CONNECT is 25 bytes, and SUBSCRIBE 32.
    overhead = network.site("a").connect().of(Overhead)
    assert sum(event.uplink_bytes for event in overhead) == 25 + 32
    assert sum(event.downlink_bytes for event in overhead) == 4 + 5


def test_counted_bytes_are_the_bytes_on_the_wire_pings_included(mosquitto, monkeypatch):
    monkeypatch.setattr(framing, "KEEPALIVE_S", 2)
    with closing(Real(mosquitto)) as network:
        site = network.site("a").connect()
        published = 0
        for size in (0, 99, 100, 101, 16_355, 16_356, 16_357):  # where the length field grows
            site.transport.send(Publish(TOPICS.up("a"), bytes(size)))
            published += framing.publish_bytes(TOPICS.up("a"), size)
        wait_until(lambda: Overhead(downlink_bytes=2) in site.events)
        site.transport.close()
        up = published + sum(event.uplink_bytes for event in site.of(Overhead))
        down = sum(event.downlink_bytes for event in site.of(Overhead))
        wait_until(lambda: network.relay.site_bytes() == (up, down), timeout_s=10)


def test_a_goodbye_is_counted_when_pahos_thread_sends_it_and_ends_at_once(mosquitto, monkeypatch):
    with closing(Real(mosquitto)) as network:
        site = network.site("a").connect()
        client = site.transport._connection._client
        wake, thread = client._sockpairW, client._thread

        def wake_and_lose_the_race(data):
            wake.send(data)
            thread.join()

        monkeypatch.setattr(client, "_sockpairW", Mock(send=wake_and_lose_the_race))
        site.transport.close()
        assert site.events[-1] == Overhead(uplink_bytes=framing.DISCONNECT_BYTES)


def test_the_embedded_broker_names_a_port_that_is_taken(embedded):
    with pytest.raises(SiftlineError, match=f"port {embedded}.*in use"):
        start_embedded(embedded)
