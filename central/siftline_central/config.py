"""The coordinator's settings: siftline.toml."""

import re
from typing import Annotated

import msgspec

from siftline_common.config import about, check_quantity
from siftline_common.errors import InputError
from siftline_common.learning.settings import TrainingSettings
from siftline_common.protocol.framing import Broker
from siftline_common.site_settings import SiteSettings
from siftline_common.units import parse_duration

FILE = "siftline.toml"
NEVER = "never"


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

    def __post_init__(self) -> None:
        if self.url:
            Broker.from_url(self.url)
        if not re.fullmatch(r"[\w.:-]+(/[\w.:-]+)*", self.prefix) or len(self.prefix.encode()) > 64:
            raise InputError(
                f"prefix {self.prefix!r} must be up to 64 letters, digits and . : _ - in levels "
                "joined by /"
            )

    @property
    def effective_url(self) -> str:
        return self.url or f"mqtt://127.0.0.1:{self.port}"


class ImageSettings(msgspec.Struct, frozen=True):
    size: Annotated[
        int,
        about(
            "The side to which `init` scales larger or mixed images. Fixed after.", ge=8, le=1024
        ),
    ] = 64


class RetrainingSettings(msgspec.Struct, frozen=True):
    every: Annotated[
        str, about('The time between retrains, or "never" to leave them to `retrain`.')
    ] = "6h"
    min_new_labels: Annotated[
        int, about("A retrain that is due waits for this many newly labelled samples.", ge=0)
    ] = 20
    min_gain: Annotated[
        float,
        about(
            "A release that is due waits unless it may save each site this many mistakes a kB.",
            ge=0,
        ),
    ] = 0.1
    seed: Annotated[int, about("The same seed and samples give the same releases.", ge=0)] = 0

    def __post_init__(self) -> None:
        check_quantity(self, "every", parse_duration, NEVER)
        if self.every_s < 1:
            raise InputError("every: give a second or more")

    @property
    def every_s(self) -> float:
        return float("inf") if self.every == NEVER else parse_duration(self.every)


class ProjectSettings(msgspec.Struct, frozen=True):
    site: SiteSettings = msgspec.field(default_factory=SiteSettings)
    retraining: RetrainingSettings = msgspec.field(default_factory=RetrainingSettings)
    training: TrainingSettings = msgspec.field(default_factory=TrainingSettings)
    images: ImageSettings = msgspec.field(default_factory=ImageSettings)
    broker: BrokerSettings = msgspec.field(default_factory=BrokerSettings)
