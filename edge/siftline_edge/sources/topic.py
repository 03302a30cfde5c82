"""Samples from the site's own MQTT broker, and predictions to it. Nothing here is budgeted."""

import logging
import queue
import secrets
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

from paho.mqtt import client as paho
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.reasoncodes import ReasonCode

from siftline_common.errors import InputError, SiftlineError
from siftline_common.protocol.framing import Broker
from siftline_common.units import format_size
from siftline_edge.settings import AgentSettings
from siftline_edge.sources import messages
from siftline_edge.sources.counts import Reporter
from siftline_edge.sources.feed import Feed
from siftline_edge.sources.json_body import is_json

log = logging.getLogger(__name__)
DEFAULT_BROKER = "mqtt://127.0.0.1:1883"
_QUEUE_BYTES = 64_000_000
_ENTRY_BYTES = 200
_UNSENT_PREDICTIONS = 10_000
_KEEPALIVE_S = 30


def local_broker(url: str, link: Broker) -> Broker:
    """The link's broker serves only if it is named."""
    try:
        broker = Broker.from_url(url or DEFAULT_BROKER)
    except InputError as error:
        raise InputError(f"local_broker: {error}") from None
    same_host = broker.host == link.host or (broker.on_this_machine and link.on_this_machine)
    if same_host and broker.port == link.port:
        cause = (
            f"{broker} is the link's broker, where local topics would be unsealed and unbudgeted"
        )
        if not url:
            raise InputError(f"{cause}; name the broker that you mean with --local-broker")
        log.warning(cause)
    return broker


class _Client:
    """Reconnects for ever, on paho's own thread."""

    def __init__(self, broker: Broker, reporter: Reporter, on_ready: Callable[[], object]) -> None:
        self._broker = broker
        self._reporter = reporter
        self._on_ready = on_ready
        self._refused = False
        self.paho = client = paho.Client(CallbackAPIVersion.VERSION2, f"sl-{secrets.token_hex(8)}")
        if broker.tls:
            client.tls_set()
        client.username_pw_set(broker.username, broker.password)
        client.reconnect_delay_set(1, 15)
        client.on_connect = self._on_connect
        client.on_connect_fail = lambda *_: self._lost(  # paho calls it while it handles the error
            f"cannot be reached ({sys.exception()}); see --local-broker"
        )
        client.on_disconnect = lambda *_: self._lost("closed the connection")
        client.on_socket_open = lambda _c, _u, opened: opened.setsockopt(  # type: ignore[attr-defined]
            socket.IPPROTO_TCP, socket.TCP_NODELAY, 1
        )

    def start(self) -> None:
        self._reporter.counts.problem = f"connecting to {self._broker}"
        self.paho.connect_async(self._broker.host, self._broker.port, _KEEPALIVE_S)
        self.paho.loop_start()

    def close(self) -> None:
        """It does not wait for paho's thread, which may be in the middle of connecting."""
        self.paho.on_disconnect = self.paho.on_connect_fail = None
        self.paho.disconnect()

    def _on_connect(self, _client: Any, _user: Any, _flags: Any, code: ReasonCode, _: Any) -> None:
        self._refused = code.is_failure
        if code.is_failure:
            self._reporter.problem(f"{self._broker} refused the connection: {code}")
        else:
            self._on_ready()

    def _lost(self, how: str) -> None:
        if not self._refused:
            self._reporter.problem(f"{self._broker} {how}")
        self._refused = False


class Topic:
    def __init__(self, broker: Broker, topic: str, settings: AgentSettings) -> None:
        levels = topic.split("/")
        misplaced = "#" in levels[:-1] or any(len(s) > 1 and {*s} & {*"#+"} for s in levels)
        if misplaced or "://" in topic or not topic.isprintable():
            raise InputError(
                f"topic {topic.rpartition('@')[2]!r}: write a topic such as line/+/camera or "
                "line/#, and give the broker with --local-broker"
            )
        if (out := settings.predictions_topic) and paho.topic_matches_sub(topic, out):
            raise InputError(f"topic {topic} would hear the predictions on {out}; keep them apart")
        self._broker = broker
        self._topic = topic
        self._id_column = settings.id_column

    def run(self, feed: Feed) -> None:
        waiting = _Waiting(feed)

        def on_subscribe(_c: Any, _user: Any, _id: int, codes: list[ReasonCode], _: Any) -> None:
            feed.problem(f"{self._broker} refused to subscribe" if codes[0].is_failure else "")

        client: _Client = _Client(self._broker, feed, lambda: client.paho.subscribe(self._topic, 1))
        client.paho.on_subscribe = on_subscribe
        client.paho.on_message = lambda _c, _u, message: waiting.put(message)
        with closing(client):
            client.start()
            _ = feed.layout
            while not feed.stop.is_set():
                with suppress(queue.Empty):
                    topic, payload = waiting.get()
                    try:
                        self._take(topic, payload, feed)
                    except SiftlineError as error:
                        feed.reject(f"{topic}: {error}")
            feed.count("dropped", waiting.messages)

    def _take(self, topic: str, payload: bytes, feed: Feed) -> None:
        layout, id_column = feed.layout, self._id_column
        if not is_json(payload):
            samples = messages.samples_in(payload, layout, id_column)
        elif messages.is_labels(value := messages.read_json(payload, layout), layout, id_column):
            feed.label_from(topic, messages.labels_in_json(value, layout, id_column)[0])
            return
        else:
            samples = messages.samples_in_json(value, layout, id_column)
        feed.predict_batch(samples.inputs, samples.labels, ids=samples.ids)


class _Waiting:
    """Between paho's thread, which must never wait, and the source's."""

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._queue: queue.Queue[tuple[str, bytes]] = queue.Queue()
        self._in_bytes = self._out_bytes = 0  # each thread writes one

    @property
    def messages(self) -> int:
        return self._queue.qsize()

    def put(self, message: paho.MQTTMessage) -> None:
        size = len(message.payload)
        if message.retain or not size:  # a broker repeats what it retains at every connection
            return
        if size > messages.MAX_BODY_BYTES:
            limit = format_size(messages.MAX_BODY_BYTES)
            self._feed.reject(f"{message.topic}: the message is over the limit of {limit}")
        elif self._in_bytes - self._out_bytes + size > _QUEUE_BYTES:
            self._feed.count("dropped")
        else:
            self._in_bytes += size + _ENTRY_BYTES
            self._queue.put((message.topic, bytes(message.payload)))

    def get(self) -> tuple[str, bytes]:
        topic, payload = self._queue.get(timeout=0.2)
        self._out_bytes += len(payload) + _ENTRY_BYTES
        return topic, payload


class PredictionsTopic:
    """At QoS 1, so that paho holds predictions while the broker is away."""

    def __init__(self, broker: Broker, topic: str) -> None:
        if {*topic} & {*"#+"} or "://" in topic or not topic.isprintable():
            raise InputError(
                "predictions_topic: write a topic without wildcards, such as line/answers, and "
                "give the broker with --local-broker"
            )
        self._broker = broker
        self._topic = topic
        self._unsent = 0
        self._sent = threading.Condition()

    def start(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._client = _Client(self._broker, reporter, reporter.problem)
        self._client.paho.on_publish = self._on_publish
        self._client.start()

    def write(self, lines: list[bytes]) -> None:
        with self._sent:
            taken = lines[: _UNSENT_PREDICTIONS - self._unsent]
            self._unsent += len(taken)
        self._reporter.count("dropped", len(lines) - len(taken))
        for line in taken:
            self._client.paho.publish(self._topic, line, qos=1)

    def close(self) -> None:
        with self._sent:
            self._sent.wait_for(lambda: not self._unsent, timeout=0.5)
        self._client.close()
        self._reporter.count("dropped", self._unsent)

    def _on_publish(self, *_: Any) -> None:
        self._reporter.count("answered")
        with self._sent:
            self._unsent -= 1
            self._sent.notify()
