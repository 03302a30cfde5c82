"""The transport over a real broker, by paho."""

import socket
import ssl
import tempfile
import threading
from typing import Any

from paho.mqtt import client as paho
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.reasoncodes import ReasonCode

from siftline_common.protocol import framing
from siftline_common.transport import (
    Connect,
    Connected,
    Disconnected,
    LinkAction,
    LinkEvent,
    Listener,
    Overhead,
    Publish,
    Received,
)


class MqttTransport:
    """`listener` is called on the connection's own thread, and must only enqueue."""

    def __init__(self, endpoint: framing.Endpoint, listener: Listener) -> None:
        self._endpoint = endpoint
        self._listener = listener
        self._connection: _Connection | None = None

    def send(self, action: LinkAction) -> None:
        if not isinstance(action, Publish):
            self.close()
            if isinstance(action, Connect):
                self._connection = _Connection(self._endpoint, self._listener)
        elif self._connection is not None:
            self._connection.publish(action)

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None


class _Connection:
    """One attempt, with a client of its own, so that nothing of it leaks into the next."""

    def __init__(self, endpoint: framing.Endpoint, listener: Listener) -> None:
        self._endpoint = endpoint
        self._listener = listener
        self._lock = threading.Lock()
        self._ready = False
        self._over = False
        self._gone = threading.Event()
        self._client = client = paho.Client(
            CallbackAPIVersion.VERSION2,
            endpoint.client_id,
            clean_session=True,
            protocol=paho.MQTTv311,
            reconnect_on_failure=False,
        )
        client.connect_timeout = 30
        client.on_connect = self._on_connect
        client.on_subscribe = self._on_subscribe
        client.on_message = lambda _c, _u, m: self._tell(Received(m.topic, bytes(m.payload)))
        client.on_disconnect = self._on_disconnect
        client.on_log = self._on_log
        client.on_socket_open = lambda _c, _u, opened: _send_at_once(opened)
        threading.Thread(target=self._open, name="siftline-connect", daemon=True).start()

    def publish(self, message: Publish) -> None:
        if self._ready:
            self._client.publish(message.topic, message.payload, qos=0)

    def close(self) -> None:
        with self._lock:
            self._over = True
            # `disconnect` reports a failure if paho's thread has sent the packet before it returns.
            leaving = self._client.socket() is not None
            self._client.disconnect()
        if leaving:
            self._listener(Overhead(uplink_bytes=framing.DISCONNECT_BYTES))
            self._gone.wait(timeout=1)
        # paho closes two sockets only when it is freed, and these would put that off.
        client = self._client
        client.on_connect = client.on_subscribe = client.on_message = None
        client.on_disconnect = client.on_log = None

    def _open(self) -> None:
        broker = self._endpoint.broker
        try:
            if broker.tls:
                self._client.tls_set_context(tls_context(broker))
            self._client.username_pw_set(broker.username, broker.password)
            self._client.connect(broker.host, broker.port, framing.KEEPALIVE_S)
        except (OSError, ValueError) as error:
            if isinstance(error, ssl.SSLError | ConnectionResetError):
                self._tell(Overhead())  # the broker was reached, and a TLS handshake is not free
            self._end(f"{broker}: {error}")
            return
        self._tell(Overhead(uplink_bytes=self._endpoint.connect_bytes))
        with self._lock:
            if self._over:
                self._client.disconnect()
            else:
                self._client.loop_start()

    def _on_connect(self, _client: Any, _user: Any, _flags: Any, code: ReasonCode, _: Any) -> None:
        self._tell(Overhead(downlink_bytes=framing.CONNACK_BYTES))
        if code.is_failure:
            self._end(f"{self._endpoint.broker} refused the connection: {code}")
            return
        self._client.subscribe(self._endpoint.subscription, qos=0)
        self._tell(Overhead(uplink_bytes=self._endpoint.subscribe_bytes))

    def _on_subscribe(self, _c: Any, _user: Any, _id: int, codes: list[ReasonCode], _: Any) -> None:
        self._tell(Overhead(downlink_bytes=framing.SUBACK_BYTES))
        if codes[0].is_failure:
            self._end(f"{self._endpoint.broker} refused to subscribe: {codes[0]}")
            return
        self._ready = True
        self._tell(Connected())

    def _on_disconnect(self, *_: Any) -> None:
        self._gone.set()
        self._end(f"{self._endpoint.broker}: the connection was lost")

    def _on_log(self, _client: Any, _user: Any, _level: int, line: str) -> None:
        # paho has no callback for pings but this one.
        if line == "Sending PINGREQ":
            self._tell(Overhead(uplink_bytes=framing.PING_BYTES))
        elif line == "Received PINGRESP":
            self._tell(Overhead(downlink_bytes=framing.PING_BYTES))

    def _end(self, reason: str) -> None:
        self._ready = False
        self._tell(Disconnected(reason))
        self._over = True

    def _tell(self, event: LinkEvent) -> None:
        if not self._over:
            self._listener(event)


def tls_context(broker: framing.Broker) -> ssl.SSLContext:
    context = ssl.create_default_context(cadata=broker.ca or None)
    if broker.certificate:
        with tempfile.NamedTemporaryFile("w") as file:  # ssl reads a key from a file only
            file.write(broker.certificate)
            file.flush()
            context.load_cert_chain(file.name, password="")  # or OpenSSL asks at the terminal
    return context


def _send_at_once(opened: Any) -> None:
    """Without this, a small request and its answer wait about 90 ms for each other."""
    opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
