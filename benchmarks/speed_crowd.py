"""Any number of sites, played from prepared messages over one connection.

It measures the coordinator alone. The part `fleet` has real agents.
"""

import itertools
import queue
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace

import msgspec
import numpy as np
from speed_rig import SHARE, Centre, Run, watching

from siftline_central.brokers.access import Credentials
from siftline_central.invites import invite_sites
from siftline_central.project import open_store
from siftline_common.mqtt import MqttTransport
from siftline_common.protocol.messages import Ack, Downlink, Hello, Piece, Uplink, tag_of
from siftline_common.protocol.parcels import Coded, Parcel, Sample, Samples, encode_parcel
from siftline_common.protocol.sealing import site_channel
from siftline_common.schema import Images
from siftline_common.site_settings import LOSSLESS
from siftline_common.transport import Connect, Connected, Publish, Received

SMALL_PARCEL = 53  # samples of MNIST in the 8 kB at which a site without a backlog sends
_PATIENCE_S = 300


def coded(
    images: np.ndarray, labels: np.ndarray, size: int, fidelity: str = LOSSLESS
) -> list[Coded]:
    """A site sends lossless samples while it has bytes to spare."""
    ids = np.random.default_rng(0).geometric(SHARE, len(images)).cumsum().tolist()
    samples = [Sample(ids[i], x.tobytes(), str(labels[i])) for i, x in enumerate(images)]
    layout = Images(images.shape[1:])
    starts, spare = range(0, len(samples), size), fidelity == LOSSLESS
    return [Coded.pack(samples[i : i + size], layout, fidelity, spare=spare) for i in starts]


def piece_of(parcel: Parcel) -> Piece:
    content = encode_parcel(parcel)
    return Piece(tag_of(content), 0, len(content), content)


class Crowd:
    """Its sites are named site-0, site-1 and so on."""

    def __init__(self, live: Centre, sites: int, in_flight: int) -> None:
        self._live, self._in_flight, self._turns = live, in_flight, itertools.count(1)
        wanted = {f"site-{number}": Credentials() for number in range(sites)}
        invites = list(invite_sites(live.folder, wanted))
        self._channels = [site_channel(i.topics, i.address, i.key) for i in invites]
        self._numbers = {i.endpoint.subscription: number for number, i in enumerate(invites)}
        self._events = queue.SimpleQueue()
        endpoint = replace(invites[0].endpoint, subscription=invites[0].topics.down("+"))
        self._transport = live.enter_context(closing(MqttTransport(endpoint, self._events.put)))
        self._transport.send(Connect())
        while not isinstance(self._events.get(timeout=_PATIENCE_S), Connected):
            pass

    def hear(self) -> tuple[int, Downlink]:
        """The next message, and the number of the site that it is for."""
        while True:
            if isinstance(event := self._events.get(timeout=_PATIENCE_S), Received):
                number = self._numbers[event.topic]
                if not isinstance(message := self._channels[number].open(event.payload), Hello):
                    return number, message

    def ask(self, messages: Iterable[Uplink], answer: type) -> tuple[Run, dict[int, Downlink]]:
        """Sites take turns to send one. Returns what it cost, and each site's last answer."""
        pairs = zip(itertools.cycle(self._channels), messages)
        packets = [Publish(channel.topic, channel.seal(message)) for channel, message in pairs]
        runs, answers = {}, {}
        with watching(self._live.coordinator, runs, "all"):
            for packet in packets[: self._in_flight]:
                self._transport.send(packet)
            for following in range(self._in_flight, self._in_flight + len(packets)):
                while not isinstance((heard := self.hear())[1], answer):
                    pass
                assert not getattr(heard[1], "refusal", ""), heard
                answers[heard[0]] = heard[1]
                if following < len(packets):
                    self._transport.send(packets[following])
        return runs["all"], answers

    def deliver(self, batches: list[Coded]) -> Run:
        """As new samples, until the last is acknowledged."""
        before = self._stored()
        moved = (msgspec.structs.replace(b, first_id=next(self._turns) << 32) for b in batches)
        run, _ = self.ask((piece_of(Samples(1, [batch])) for batch in moved), Ack)
        assert self._stored() - before == sum(batch.count for batch in batches)
        return run

    def _stored(self) -> int:
        with open_store(self._live.folder) as store:
            return store.samples.last_position()
