"""The `[broker]` settings. There are three kinds: embedded, served by us, and somebody else's."""

import re
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec.structs import replace

from siftline_common.config import about, check_quantity
from siftline_common.errors import InputError
from siftline_common.protocol.framing import Broker
from siftline_common.units import parse_duration

HOST = "127.0.0.1"  # of the embedded broker
PASSWORD = "SIFTLINE_BROKER_PASSWORD"  # a variable, as other users can read a command line
_FILES = ("ca", "certificate", "key")


class BrokerSettings(msgspec.Struct, frozen=True):
    serve: Annotated[
        str,
        about(
            "HOST or HOST:PORT. The coordinator runs Mosquitto, with TLS and a login for each "
            "site, and sites reach it there. After a change in this section, invite sites again."
        ),
    ] = ""
    listen: Annotated[str, about("With serve: the one address to listen on, in place of all.")] = ""
    url: Annotated[
        str,
        about(
            "A broker that exists: mqtts://USER:PASSWORD@HOST:PORT. With neither this nor serve, "
            "the coordinator runs an embedded broker, for this machine only."
        ),
    ] = ""
    ca: Annotated[str, about("With url: a PEM file of authorities, in place of the system's.")] = ""
    certificate: Annotated[str, about("With url: the coordinator's client certificate.")] = ""
    key: Annotated[str, about("Its private key, unless that is in the same file.")] = ""
    client_id: Annotated[str, about("With url: the coordinator's, if the broker fixes it.")] = ""
    allow_plain: Annotated[
        bool, about("Whether mqtt:// may reach another machine, with logins in clear text.")
    ] = False
    port: Annotated[int, about("The port of the embedded broker.", ge=0, le=65535)] = 0
    prefix: Annotated[str, about("The first levels of every topic.")] = "sl"
    leeway: Annotated[
        str,
        about(
            "How long the broker may hold messages back. A site that seems further ahead of its "
            "budget than this is ignored until it is within it again."
        ),
    ] = "10min"

    def __post_init__(self) -> None:
        check_quantity(self, "leeway", parse_duration)
        if self.url and self.serve:
            raise InputError("give a broker that exists (url) or one to run (serve), not both")
        for name in (*_FILES, "client_id"):
            if getattr(self, name) and not self.url:
                raise InputError(f"{name} goes with the url of a broker that exists")
        if self.listen and not self.serve:
            raise InputError("listen goes with serve")
        if self.listen and not re.fullmatch(r"[\w.:-]+", self.listen, re.ASCII):
            raise InputError(f"listen: {self.listen!r} is not an address")
        self.check_safe(self.address)
        if not re.fullmatch(r"[\w.:-]+(/[\w.:-]+)*", self.prefix) or len(self.prefix.encode()) > 64:
            raise InputError(
                f"prefix {self.prefix!r} must be up to 64 letters, digits and . : _ - in levels "
                "joined by /"
            )

    @property
    def leeway_s(self) -> float:
        return parse_duration(self.leeway)

    @property
    def address(self) -> Broker:
        """Where sites find the broker. A login in `url` is the coordinator's own."""
        if not self.serve:
            return Broker.from_url(self.url) if self.url else Broker(HOST, self.port)
        if not re.fullmatch(r"([\w.-]+|\[[\da-fA-F:]+\])(:\d+)?", self.serve, re.ASCII):
            raise InputError("serve: write HOST or HOST:PORT, such as hub.example.com:8883")
        broker = Broker.from_url(f"mqtts://{self.serve}")
        if broker.host in ("0.0.0.0", "::"):
            raise InputError("serve: give the name or address by which sites reach this machine")
        return broker

    @property
    def listen_address(self) -> str:
        """Empty for every interface."""
        address = self.address
        return self.listen or (address.host if address.on_this_machine else "")

    def check_safe(self, broker: Broker) -> None:
        if not (broker.tls or broker.on_this_machine or self.allow_plain):
            raise InputError(
                f"{broker} is another machine, and has no TLS; use mqtts://, or choose plain MQTT "
                "with the setting broker.allow_plain=true"
            )

    def check_complete(self) -> None:
        if not (self.url or self.serve or self.port):
            raise InputError("under [broker], give serve, url, or a port for the embedded broker")

    def anchored(self, folder: Path) -> "BrokerSettings":
        paths = {name: str(folder / path) for name in _FILES if (path := getattr(self, name))}
        return replace(self, **paths)
