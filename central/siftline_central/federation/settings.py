"""The `[federation]` section of the config."""

import importlib.util
from typing import Annotated, Literal

import msgspec

from siftline_common.config import about, check_quantity
from siftline_common.errors import InputError
from siftline_common.protocol.messages import MAX_LOCAL_STEPS
from siftline_common.units import parse_duration

NO_FLOWER = "updates from private sites need Flower: pip install 'siftline[federated]'"


def has_flower() -> bool:
    return importlib.util.find_spec("flwr") is not None


class FederationSettings(msgspec.Struct, frozen=True):
    strategy: Annotated[
        Literal["fedavg", "fedprox", "fedadam", "median"],
        about(
            'How the updates of private sites are joined: "fedavg", "fedprox", "fedadam", or '
            '"median", which a minority of bad updates cannot move far.'
        ),
    ] = "fedavg"
    proximal: Annotated[
        float, about('For "fedprox": how hard a site is held to the release.', gt=0, le=1000)
    ] = 0.01
    server_rate: Annotated[
        float,
        about('For "fedadam": the most that a weight moves, in typical changes.', gt=0, le=10),
    ] = 2.0
    clip: Annotated[
        float,
        about("The longest update; a longer one is scaled down. 0 is no limit.", ge=0, le=1e6),
    ] = 0.0
    noise: Annotated[
        float,
        about("Gaussian noise on the sum of the updates, in multiples of clip.", ge=0, le=100),
    ] = 0.0
    steps: Annotated[
        int, about("The most optimiser steps in a site's training.", gt=0, le=MAX_LOCAL_STEPS)
    ] = 300
    update_bits: Annotated[
        float, about("Bits a weight in an update, if the site's budget allows.", gt=0, le=16)
    ] = 1.0
    wait: Annotated[
        str, about("How long a retrain waits for updates. Later ones go into the next.")
    ] = "5min"

    def __post_init__(self) -> None:
        check_quantity(self, "wait", parse_duration)
        if self.noise and not self.clip:
            raise InputError("noise is a multiple of clip, so give that too")
        if self.clip and self.strategy not in ("fedavg", "fedprox"):
            raise InputError('clip and noise go with the strategies "fedavg" and "fedprox"')

    @property
    def is_weighted(self) -> bool:
        """Noise hides an update only if none weighs more than the others."""
        return not (self.noise or self.strategy == "median")

    @property
    def takes_means(self) -> bool:
        """Means do not pass through the strategy, so none that limits a site's say may use them."""
        return not (self.clip or self.strategy == "median")

    @property
    def wait_s(self) -> float:
        return parse_duration(self.wait)
