"""Samples a second into the live coordinator's store, against a paho client that only listens.

Both get MNIST through the same Mosquitto. Parcels are coded beforehand, and the listener's messages
already wait at the broker when its time begins, so no sender holds either back.
"""

import itertools
import queue
import time
from contextlib import ExitStack, closing

import msgspec
import numpy as np
from paho.mqtt import client as paho
from speed_rig import HOST, SHARE, Bench, Centre, centre, cpu_s

from siftline_central.project import open_store
from siftline_common.mqtt import MqttTransport
from siftline_common.protocol.invite import Invite
from siftline_common.protocol.messages import Ack, Piece, tag_of
from siftline_common.protocol.parcels import Coded, Sample, Samples, encode_parcel
from siftline_common.protocol.sealing import site_channel
from siftline_common.schema import Images
from siftline_common.transport import Connect, Connected, Publish, Received
from siftline_edge.uplink import PARCELS_IN_FLIGHT

_SITES = 8
# A site with a backlog fills the packet's 48 KiB. One without sends as soon as it has 8 kB.
_PARCEL_SAMPLES = {"ingest": 280, "ingest_8kB": 53}


class _Site:
    """It keeps as many parcels in flight as an agent does."""

    def __init__(self, invite: Invite, events: queue.SimpleQueue) -> None:
        self._channel = site_channel(invite.topics, invite.address, invite.key)
        self.transport = MqttTransport(invite.endpoint, lambda event: events.put((self, event)))
        self._unsent: list[bytes] = []

    def load(self, batches: list[Coded]) -> None:
        contents = (encode_parcel(Samples(1, [batch])) for batch in reversed(batches))
        self._unsent = [self._channel.seal(Piece(tag_of(c), 0, len(c), c)) for c in contents]

    def send(self, count: int) -> None:
        for _ in range(min(count, len(self._unsent))):
            self.transport.send(Publish(self._channel.topic, self._unsent.pop()))

    def is_ack(self, event: object) -> bool:
        message = self._channel.open(event.payload) if isinstance(event, Received) else None
        assert not (isinstance(message, Ack) and message.refusal), message
        return isinstance(message, Ack)


def coded(images: np.ndarray, labels: np.ndarray, size: int) -> list[Coded]:
    ids = np.random.default_rng(0).geometric(SHARE, len(images)).cumsum().tolist()
    samples = [Sample(ids[i], x.tobytes(), str(labels[i])) for i, x in enumerate(images)]
    layout = Images(images.shape[1:])
    return [Coded.pack(samples[i : i + size], layout) for i in range(0, len(samples), size)]


class Senders:
    def __init__(self, live: Centre, resources: ExitStack) -> None:
        self._live, self._events, self._turns = live, queue.SimpleQueue(), itertools.count(1)
        invites = (Invite.read(live.invite(f"site-{n}")) for n in range(_SITES))
        self._sites = [_Site(invite, self._events) for invite in invites]
        for site in self._sites:
            resources.enter_context(closing(site.transport)).send(Connect())
            while not isinstance(self._events.get(timeout=60)[1], Connected):
                pass

    def deliver(self, batches: list[Coded]) -> tuple[float, float]:
        """As new samples. Returns the time until the last acknowledgement, and the CPU time."""
        offset = next(self._turns) << 40
        batches = [msgspec.structs.replace(b, first_id=b.first_id + offset) for b in batches]
        for number, site in enumerate(self._sites):
            site.load(batches[number::_SITES])
        before, left = self._stored(), len(batches)
        began, cpu_before = time.perf_counter(), cpu_s(self._live.coordinator)
        for site in self._sites:
            site.send(PARCELS_IN_FLIGHT)
        while left:
            site, event = self._events.get(timeout=60)
            if site.is_ack(event):
                left -= 1
                site.send(1)
        taken = time.perf_counter() - began, cpu_s(self._live.coordinator) - cpu_before
        assert self._stored() - before == sum(batch.count for batch in batches)
        return taken

    def _stored(self) -> int:
        with open_store(self._live.folder) as store:
            return store.samples.last_position()


def ingest_figures(bench: Bench) -> dict:
    images, labels = (each[: 28_000 if bench.quick else None] for each in bench.mnist())
    parcels = {name: coded(images, labels, size) for name, size in _PARCEL_SAMPLES.items()}
    seconds = {name: [] for name in ("bare", *parcels)}
    with centre(bench.mnist_project(), {"site.budget": "unlimited"}) as live, ExitStack() as stack:
        senders = Senders(live, stack)
        for _ in range(3 if bench.quick else 5):
            seconds["bare"].append(_listen(live.port, images))
            for name, batches in parcels.items():
                seconds[name].append(senders.deliver(batches))
    figures = {}
    for name, taken in seconds.items():
        wall_s, spent_s = np.median(taken, axis=0)
        figures[f"{name}_samples_per_s"] = len(images) / wall_s
        figures[f"{name}_cpu_us"] = 1e6 * spent_s / len(images)
        if name in parcels:
            ratios = np.median(np.divide(seconds["bare"], taken), axis=0)
            figures[f"{name}_ratio"], figures[f"{name}_cpu_ratio"] = ratios
    return figures


def _listen(port: int, images: np.ndarray) -> tuple[float, float]:
    """At QoS 0, with each sample's raw bytes."""
    listener, sender = (paho.Client(paho.CallbackAPIVersion.VERSION2) for _ in range(2))
    heard = itertools.count(1)
    listener.on_subscribe = lambda *_: sender.connect(HOST, port)
    listener.on_message = lambda *_: next(heard) == len(images) and listener.disconnect()
    listener.connect(HOST, port)
    listener.subscribe("bare")
    while not sender.socket():
        listener.loop()
    for image in images[:-1]:
        sender.publish("bare", image.tobytes())
    last = sender.publish("bare", images[-1].tobytes(), qos=1)
    while not last.is_published():
        sender.loop()
    sender.disconnect()
    began, cpu_before = time.perf_counter(), time.process_time()
    listener.loop_forever()
    return time.perf_counter() - began, time.process_time() - cpu_before
