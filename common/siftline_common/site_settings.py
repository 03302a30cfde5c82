"""What the coordinator tells every site about sending."""

from typing import Annotated, Literal

import msgspec

from siftline_common import wire
from siftline_common.budget import MIN_BURST_BYTES, MIN_RATE_BYTES_PER_S
from siftline_common.config import about, check_quantity, suggest
from siftline_common.errors import InputError
from siftline_common.units import (
    format_duration,
    format_rate,
    format_size,
    parse_allowance,
    parse_duration,
    parse_rate,
    parse_size,
)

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
LOSSLESS = "lossless"
_PLENTY = 10**12  # finite, so that the bucket's arithmetic needs no special case
_WORTHWHILE_PARCEL_BYTES = 1000
_LEAST_DOWNLINK_BURST_BYTES = 100_000  # a first release, and more than a chunk
_USUAL_DOWNLINK = "10MB/day"
_LONG_DOWNLOAD_S = 3600


class SiteSettings(msgspec.Struct, frozen=True):
    budget: Annotated[
        str, about('The most that each site sends, in whole MQTT packets, or "unlimited".')
    ] = "10MB/day"
    burst: Annotated[
        str, about('How much unused budget a site may save up. "auto" is an hour\'s, 2kB at least.')
    ] = "auto"
    downlink: Annotated[
        str,
        about(
            'The most that each site spends on releases, or "unlimited". It saves up a day\'s. '
            f'"auto" is {_USUAL_DOWNLINK}, after a first release of any size.'
        ),
    ] = "auto"
    data_cap: Annotated[
        str,
        about(
            'A metered plan, such as "500MB/month": both directions, with TCP and TLS estimated.'
        ),
    ] = UNLIMITED
    fidelity: Annotated[
        Literal["auto", "lossless"],
        about(
            '"auto" lets a site that is short of bytes send coarser samples; "lossless" never does.'
        ),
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
        if not self.report_every_s:
            raise InputError("report_every must be above zero")
        if self.downlink != "auto":
            check_quantity(self, "downlink", parse_rate, UNLIMITED)
        check_quantity(self, "data_cap", parse_rate, UNLIMITED)
        cap_bytes, period_s = self.data_cap_terms
        if cap_bytes < (least := wire.least_cap_bytes(period_s)):
            raise InputError(
                f"a data cap of {self.data_cap} cannot keep a site connected; "
                f"give more than {format_size(least)} for that period"
            )
        if self.downlink_bytes_per_s < MIN_RATE_BYTES_PER_S:
            raise InputError(f"downlink: give at least {format_rate(MIN_RATE_BYTES_PER_S)}")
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
    def downlink_bytes_per_s(self) -> float:
        """Releases get half of a data cap at most, or they would starve the samples."""
        return min(self._uncapped_downlink_bytes_per_s, self._cap_bytes_per_s / 2)

    @property
    def _uncapped_downlink_bytes_per_s(self) -> float:
        rate = _USUAL_DOWNLINK if self.downlink == "auto" else self.downlink
        return _PLENTY if rate == UNLIMITED else parse_rate(rate)

    @property
    def paces_first_release(self) -> bool:
        """Unless the operator has set a rate, a site does not sit for days without a model."""
        return self.downlink != "auto"

    @property
    def _cap_bytes_per_s(self) -> float:
        return wire.cap_bucket(*self.data_cap_terms)[0]

    @property
    def downlink_burst_bytes(self) -> float:
        return min(max(self.downlink_bytes_per_s * 86_400, _LEAST_DOWNLINK_BURST_BYTES), _PLENTY)

    @property
    def data_cap_terms(self) -> tuple[float, float]:
        """Bytes, and the seconds that they are for."""
        if self.data_cap == UNLIMITED:
            return _PLENTY, 1
        cap_bytes, period_s = parse_allowance(self.data_cap)
        # A cap must hold in the longest month too.
        return cap_bytes, period_s * 31 / 30 if "month" in self.data_cap.lower() else period_s

    @property
    def linger_s(self) -> float:
        if self.linger != "auto":
            return parse_duration(self.linger)
        capped = self._cap_bytes_per_s / 4  # a cap counts TCP and the answer too
        return max(1.0, _WORTHWHILE_PARCEL_BYTES / min(self.rate_bytes_per_s, capped))

    @property
    def report_every_s(self) -> float:
        return parse_duration(self.report_every)

    def describe_budget(self) -> str:
        if self.budget == UNLIMITED:
            return UNLIMITED
        return f"{format_rate(self.rate_bytes_per_s)}, burst {format_size(self.burst_bytes)}"

    def describe_downlink(self) -> str:
        if self.paces_first_release:
            return self.downlink
        return f"{_USUAL_DOWNLINK} after the first release"

    def describe_slow_download(self, size_bytes: int, *, first: bool) -> str:
        """What to tell the operator, if these limits stretch a download beyond an hour.

        >>> SiteSettings().describe_slow_download(80_000_000, first=False)
        'its 80 MB take a site about 7 days; raise site.downlink'
        >>> SiteSettings().describe_slow_download(80_000_000, first=True)
        ''
        """
        rate, burst = self.downlink_bytes_per_s, self.downlink_burst_bytes
        capped = rate < self._uncapped_downlink_bytes_per_s
        if first and not self.paces_first_release:
            (rate, burst), capped = wire.cap_bucket(*self.data_cap_terms), True
        if (wait_s := (size_bytes - burst) / rate) < _LONG_DOWNLOAD_S:
            return ""
        return (
            f"its {format_size(size_bytes)} take a site about {format_duration(wait_s)}; "
            f"raise site.{'data_cap' if capped else 'downlink'}"
            + (", or use `invite --with-model`" if first else "")
        )
