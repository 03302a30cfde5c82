"""What a site decides for itself, in agent.toml."""

import math
from typing import Annotated

import msgspec

from siftline_common.config import check_quantity
from siftline_common.site_settings import UNLIMITED
from siftline_common.units import parse_size

FILE = "agent.toml"


class AgentSettings(msgspec.Struct, frozen=True):
    """An empty `selector` leaves the choice to the coordinator. docs/edge.md describes the rest."""

    selector: str = ""
    spool_samples: Annotated[int, msgspec.Meta(ge=1)] = 2048
    spool_size: str = "128MB"
    label_window: str = "256MB"
    uplink_limit: str = UNLIMITED
    local_head: bool = False

    def __post_init__(self) -> None:
        check_quantity(self, "spool_size", parse_size)
        check_quantity(self, "label_window", parse_size)
        check_quantity(self, "uplink_limit", parse_size, UNLIMITED)

    @property
    def spool_bytes(self) -> int:
        return parse_size(self.spool_size)

    @property
    def label_window_bytes(self) -> int:
        return parse_size(self.label_window)

    @property
    def uplink_limit_bytes(self) -> float:
        return math.inf if self.uplink_limit == UNLIMITED else parse_size(self.uplink_limit)
