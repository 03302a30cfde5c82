"""What the coordinator tells every site about sending."""

from typing import Annotated

import msgspec

from siftline_common.budget import MIN_BURST_BYTES, MIN_RATE_BYTES_PER_S
from siftline_common.config import about, check_quantity, suggest
from siftline_common.errors import InputError
from siftline_common.units import format_rate, format_size, parse_duration, parse_rate, parse_size

SELECTORS = (
    "auto",
    "all",
    "random",
    "confidence",
    "margin",
    "entropy",
    "wrong-first",
    "loss",
    "boundary",
)
UNLIMITED = "unlimited"
_PLENTY = 10**12  # finite, so that the bucket's arithmetic needs no special case
_WORTHWHILE_PARCEL_BYTES = 1000


class SiteSettings(msgspec.Struct, frozen=True):
    budget: Annotated[
        str, about('The most that each site sends, in whole MQTT packets, or "unlimited".')
    ] = "10MB/day"
    burst: Annotated[
        str, about('How much unused budget a site may save up. "auto" is an hour\'s, 2kB at least.')
    ] = "auto"
    share: Annotated[
        float, about("The largest fraction of its samples that a site sends.", ge=0, le=1)
    ] = 1.0
    selector: Annotated[str, about(f"What to send first: {', '.join(SELECTORS)}.")] = "auto"
    audit_share: Annotated[
        float,
        about(
            "The most of what a site sends that is a uniform draw, for measuring. "
            "A site with labels of its own uses a quarter of this.",
            ge=0,
            le=1,
        ),
    ] = 0.1
    linger: Annotated[
        str,
        about(
            "How long samples may wait for company; longer compresses and selects better. "
            '"auto" is the time in which the budget earns 1kB, a second at least.'
        ),
    ] = "auto"
    report_every: Annotated[
        str, about("How often a busy site reports. A tight budget stretches this.")
    ] = "15min"

    def __post_init__(self) -> None:
        check_quantity(self, "budget", parse_rate, UNLIMITED)
        check_quantity(self, "burst", parse_size, "auto")
        check_quantity(self, "linger", parse_duration, "auto")
        check_quantity(self, "report_every", parse_duration)
        if self.selector not in SELECTORS:
            raise InputError(
                f"unknown selector {self.selector!r}; {suggest(self.selector, SELECTORS)} "
                "(a selector of your own is named at the site)"
            )
        if self.rate_bytes_per_s < MIN_RATE_BYTES_PER_S:
            raise InputError(
                f"a budget of {self.budget} cannot carry a site's control traffic; "
                f"give at least {format_rate(MIN_RATE_BYTES_PER_S)}"
            )
        if self.burst_bytes < MIN_BURST_BYTES:
            raise InputError(
                f"a burst of {self.burst} cannot hold the reserve for control traffic and a "
                f"packet of samples; give at least {format_size(MIN_BURST_BYTES)}"
            )

    @property
    def rate_bytes_per_s(self) -> float:
        return _PLENTY if self.budget == UNLIMITED else parse_rate(self.budget)

    @property
    def burst_bytes(self) -> int:
        if self.burst != "auto":
            return parse_size(self.burst)
        return round(min(max(self.rate_bytes_per_s * 3600, MIN_BURST_BYTES), _PLENTY))

    @property
    def linger_s(self) -> float:
        if self.linger != "auto":
            return parse_duration(self.linger)
        return max(1.0, _WORTHWHILE_PARCEL_BYTES / self.rate_bytes_per_s)

    @property
    def report_every_s(self) -> float:
        return parse_duration(self.report_every)

    def describe_budget(self) -> str:
        if self.budget == UNLIMITED:
            return UNLIMITED
        return f"{format_rate(self.rate_bytes_per_s)}, burst {format_size(self.burst_bytes)}"
