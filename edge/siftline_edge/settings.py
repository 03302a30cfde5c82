"""What a site decides for itself, in agent.toml."""

import logging
import math
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from siftline_common.config import check_quantity, load_settings
from siftline_common.errors import InputError
from siftline_common.site_settings import UNLIMITED
from siftline_common.units import parse_duration, parse_size

log = logging.getLogger(__name__)
FILE = "agent.toml"
_SECRET = re.compile(r"http_token|://\S*[@?=]")  # cameras take passwords in a query too
Several = str | tuple[str, ...]


class AgentSettings(msgspec.Struct, frozen=True):
    """An empty `selector` leaves the choice to the coordinator. docs/edge.md describes the rest."""

    selector: str = ""
    spool_samples: Annotated[int, msgspec.Meta(ge=1)] = 2048
    spool_size: str = "128MB"
    label_window: str = "256MB"
    uplink_limit: str = UNLIMITED
    local_head: bool = False
    private: bool | None = None  # None leaves the site as it is
    private_training: Literal["auto", "head"] = "auto"
    private_samples: Annotated[int, msgspec.Meta(ge=1)] = 20_000
    private_store: str = "256MB"
    private_fewest: Annotated[int, msgspec.Meta(ge=1)] = 10
    private_means: bool = True
    private_time_limit: str = "10min"
    # Only `siftline-edge run` reads the rest, which docs/inputs.md describes.
    watch: Several = ()
    watch_labels: bool = False
    watch_patience: str = "10s"
    id_column: str = "id"
    http: str = ""
    http_token: str = ""
    video: Several = ()
    fps: Annotated[float, msgspec.Meta(gt=0, le=1000)] | None = None
    topic: Several = ()
    local_broker: str = ""
    source: Several = ()
    predictions: str = ""
    predictions_size: str = "100MB"
    predictions_topic: str = ""

    def __post_init__(self) -> None:
        check_quantity(self, "spool_size", parse_size)
        check_quantity(self, "label_window", parse_size)
        check_quantity(self, "uplink_limit", parse_size, UNLIMITED)
        check_quantity(self, "private_store", parse_size)
        check_quantity(self, "private_time_limit", parse_duration)
        check_quantity(self, "watch_patience", parse_duration)
        check_quantity(self, "predictions_size", parse_size)
        if self.private_time_limit_s < 1:
            raise InputError("private_time_limit: give a second or more")

    @property
    def spool_bytes(self) -> int:
        return parse_size(self.spool_size)

    @property
    def label_window_bytes(self) -> int:
        return parse_size(self.label_window)

    @property
    def private_store_bytes(self) -> int:
        return parse_size(self.private_store)

    @property
    def private_time_limit_s(self) -> float:
        return parse_duration(self.private_time_limit)

    @property
    def uplink_limit_bytes(self) -> float:
        return math.inf if self.uplink_limit == UNLIMITED else parse_size(self.uplink_limit)


def read_settings(folder: Path, overrides: Mapping[str, Any]) -> AgentSettings:
    file = folder / FILE
    settings = load_settings(AgentSettings, file if file.exists() else None, overrides.items())
    if file.exists() and _SECRET.search(file.read_text("utf-8")):
        _keep_private(file)
    for key, value in overrides.items():
        if _SECRET.search(f"{key} {value}"):
            log.warning("other users can read a command line, so put %s in %s", key, file)
    return settings


def _keep_private(file: Path) -> None:
    """Not if it is root's in a service's folder, as the service could then no longer read it."""
    status, folder = file.stat(), file.parent.stat()
    if not status.st_mode & 0o077:
        return
    if status.st_uid == folder.st_uid == os.geteuid():
        with suppress(OSError):  # it may be mounted read-only
            file.chmod(0o600)
    if file.stat().st_mode & 0o004 and folder.st_mode & 0o001:
        log.warning("%s holds a secret, and every user can read it; give it mode 0600", file)
