"""The `[broker]` settings."""

import re
from typing import Annotated

import msgspec

from siftline_central.brokers.embedded import free_port
from siftline_common.config import about, check_quantity
from siftline_common.errors import InputError
from siftline_common.protocol.framing import Broker
from siftline_common.units import parse_duration


class BrokerSettings(msgspec.Struct, frozen=True):
    url: Annotated[
        str,
        about(
            "mqtt://HOST:PORT or mqtts://HOST:PORT. Left empty, the coordinator runs a broker of "
            "its own, for this machine only. After a change in this section, invite sites again."
        ),
    ] = ""
    port: Annotated[int, about("The port of the coordinator's own broker.", ge=0, le=65535)] = 0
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
        if self.url:
            Broker.from_url(self.url)
        if not re.fullmatch(r"[\w.:-]+(/[\w.:-]+)*", self.prefix) or len(self.prefix.encode()) > 64:
            raise InputError(
                f"prefix {self.prefix!r} must be up to 64 letters, digits and . : _ - in levels "
                "joined by /"
            )

    @property
    def leeway_s(self) -> float:
        return parse_duration(self.leeway)

    @property
    def effective_url(self) -> str:
        return self.url or f"mqtt://127.0.0.1:{self.port}"

    def check_complete(self) -> None:
        if not (self.url or self.port):
            raise InputError("under [broker], give a url, or a port for the embedded broker")


def settled(broker: BrokerSettings) -> BrokerSettings:
    """With what `init` decides once for the life of a project."""
    return (
        broker if broker.url or broker.port else msgspec.structs.replace(broker, port=free_port())
    )
