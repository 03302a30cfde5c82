"""Topics, and the sizes of whole MQTT 3.1.1 packets."""

import ipaddress
from dataclasses import dataclass
from urllib.parse import quote, unquote, urlsplit

from siftline_common.errors import InputError

KEEPALIVE_S = 300
MAX_PACKET_BYTES = 48 * 1024
PING_BYTES = 2  # PINGREQ and PINGRESP alike
DISCONNECT_BYTES = 2
CONNACK_BYTES = 4
SUBACK_BYTES = 5


@dataclass(frozen=True)
class Broker:
    """`ca` replaces the system's authorities, and `certificate` holds its key too. Both are PEM."""

    host: str
    port: int
    tls: bool = False
    username: str | None = None
    password: str | None = None
    ca: str = ""
    certificate: str = ""

    @classmethod
    def from_url(cls, url: str) -> "Broker":
        # The message leaves the URL out, because it may hold a password.
        problem = InputError(
            "a broker's URL is mqtt://HOST:PORT or mqtts://HOST:PORT"
            + "; in a login, write / ? # and % as %2F, %3F, %23 and %25" * ("@" in url)
        )
        try:
            parts = urlsplit(url)
            port = parts.port
        except ValueError:
            raise problem from None
        if (
            parts.scheme not in ("mqtt", "mqtts")
            or not parts.hostname
            or parts.path.strip("/")
            or parts.query  # or the start of a password would be taken for the port, and shown
            or parts.fragment
            or port == 0
        ):
            raise problem
        tls = parts.scheme == "mqtts"
        username, password = (part and unquote(part) for part in (parts.username, parts.password))
        return cls(parts.hostname, port or (8883 if tls else 1883), tls, username, password)

    @property
    def url(self) -> str:
        """With the login, which `repr` leaves out."""
        login = ":".join(quote(p, safe="") for p in (self.username, self.password) if p is not None)
        return repr(self).replace("://", f"://{login}@") if login else repr(self)

    @property
    def on_this_machine(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def __repr__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'mqtts' if self.tls else 'mqtt'}://{host}:{self.port}"


@dataclass(frozen=True)
class Endpoint:
    """One client of a broker, and the one topic filter that it listens to."""

    broker: Broker
    client_id: str
    subscription: str

    @property
    def connect_bytes(self) -> int:
        texts = [self.client_id, self.broker.username, self.broker.password]
        return _packet_bytes(10 + sum(_text_bytes(text) for text in texts if text is not None))

    @property
    def subscribe_bytes(self) -> int:
        return _packet_bytes(2 + _text_bytes(self.subscription) + 1)

    @property
    def handshake_bytes(self) -> int:
        """All that a client sends to open one connection and to close it."""
        return self.connect_bytes + self.subscribe_bytes + DISCONNECT_BYTES


@dataclass(frozen=True)
class Topics:
    """A project's topics. They hold a site's random address, never its name."""

    prefix: str
    project: str

    def up(self, address: str) -> str:
        return f"{self.prefix}/{self.project}/u/{address}"

    def down(self, address: str) -> str:
        return f"{self.prefix}/{self.project}/d/{address}"

    def site(self, broker: Broker, address: str, client_id: str = "") -> Endpoint:
        return Endpoint(broker, client_id or f"sl-{self.project}-{address}", self.down(address))

    def coordinator(self, broker: Broker, client_id: str = "") -> Endpoint:
        return Endpoint(broker, client_id or f"sl-{self.project}-central", self.up("+"))


def publish_bytes(topic: str, payload_bytes: int) -> int:
    """The size of a PUBLISH packet at QoS 0.

    >>> publish_bytes("a/b", 10), publish_bytes("a/b", 200)
    (17, 208)
    """
    return _packet_bytes(_text_bytes(topic) + payload_bytes)


def _text_bytes(text: str) -> int:
    return 2 + len(text.encode())


def _packet_bytes(remaining: int) -> int:
    """A type byte, the remaining length at seven bits a byte, and the rest."""
    return 1 + max(1, -(-remaining.bit_length() // 7)) + remaining
