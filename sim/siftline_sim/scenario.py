"""A scenario: everything that decides a run. It extends the coordinator's own settings."""

import itertools
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from siftline_central.config import NEVER, ProjectSettings, anchored
from siftline_central.federation.settings import NO_FLOWER, has_flower
from siftline_common.budget import MIN_RATE_BYTES_PER_S, RESERVE_BYTES
from siftline_common.config import check_quantity, load_settings
from siftline_common.errors import InputError
from siftline_common.learning.model_settings import AUTO, FAMILIES
from siftline_common.plugins import relative_to
from siftline_common.site_settings import SELECTORS, UNLIMITED
from siftline_common.units import format_size, parse_duration, parse_rate, parse_size
from siftline_edge.selectors import BUILT_IN, load_selector
from siftline_edge.settings import AgentSettings
from siftline_sim.drifts import Drift

COORDINATOR = "coordinator"
EVERY_SITE = "all"
_ANY_LEEWAY = "10000day"
_APART_S = 600.0  # an agent reads its clocks at least this often
LIMITS = ("share", "uplink", "budget")
Chance = Annotated[float, Meta(ge=0, lt=1)]


class Link(msgspec.Struct, frozen=True):
    """Each site's link to the broker, alike in both directions. Jitter reorders packets."""

    rate: str = UNLIMITED
    delay: str = "50ms"
    jitter: str = "0s"
    loss: Chance = 0
    duplication: Chance = 0

    def __post_init__(self) -> None:
        check_quantity(self, "rate", parse_rate, UNLIMITED)
        check_quantity(self, "delay", parse_duration)
        check_quantity(self, "jitter", parse_duration)
        if not self.rate_bytes_per_s:
            raise InputError("a link's rate must be above zero")

    @property
    def rate_bytes_per_s(self) -> float:
        return math.inf if self.rate == UNLIMITED else parse_rate(self.rate)


class Outage(msgspec.Struct, frozen=True):
    """`site` is a site's name or "coordinator". Left empty, it means every site."""

    start: str
    length: str
    site: str = ""

    def __post_init__(self) -> None:
        check_quantity(self, "start", parse_duration)
        check_quantity(self, "length", parse_duration)

    @property
    def span_s(self) -> tuple[float, float]:
        start_s = parse_duration(self.start)
        return start_s, start_s + parse_duration(self.length)


class Restart(msgspec.Struct, frozen=True):
    """A process loses its memory and its connection, and starts again from its disk."""

    at: str
    site: str = ""

    def __post_init__(self) -> None:
        check_quantity(self, "at", parse_duration)


class Jump(msgspec.Struct, frozen=True):
    """One of a machine's clocks moves forward `by` so much, or back as in "-2h"."""

    at: str
    by: str
    clock: Literal["wall", "monotonic"] = "wall"
    site: str = ""

    def __post_init__(self) -> None:
        check_quantity(self, "at", parse_duration)
        check_quantity(self, "by", _parse_shift)

    @property
    def by_s(self) -> float:
        return _parse_shift(self.by)

    def mimics_time(self, other: "Jump") -> bool:
        """Whether both clocks of a site go forward together, as they do when time passes."""
        return (
            self.clock != other.clock
            and min(self.by_s, other.by_s) > 0
            and COORDINATOR not in (self.site, other.site)
            and (self.site == other.site or "" in (self.site, other.site))
            and abs(parse_duration(self.at) - parse_duration(other.at)) <= _APART_S
        )


def _parse_shift(text: str) -> float:
    text = text.strip()
    sign, length = (text[0], text[1:]) if text.startswith(("+", "-")) else ("+", text)
    return parse_duration(length) * (-1 if sign == "-" else 1)


class Scenario(ProjectSettings, frozen=True):
    """docs/simulator.md describes each field."""

    data: str = ""
    test: str = ""
    label: str = ""
    site_column: str = ""
    ignore: tuple[str, ...] = ()
    sites: Annotated[int, Meta(ge=1, le=1000)] | None = None
    private: tuple[str, ...] = ()
    skew: Annotated[float, Meta(ge=0.001, le=1e6)] | None = None
    initial: Annotated[int, Meta(ge=2)] | None = None
    rounds: Annotated[int, Meta(ge=0, le=10_000)] | None = None
    seed: Annotated[int, Meta(ge=0)] = 0
    live: bool = False
    share: Annotated[float, Meta(ge=0, le=1)] | None = None
    uplink: str | None = None
    budget: str | None = None
    selector: str = ""
    duration: str = "1day"
    train_time: str = "auto"
    labels: Literal["site", "central"] = "site"
    label_noise: Annotated[float, Meta(ge=0, le=1)] = 0
    label_delay: str = "0s"
    link: Link = msgspec.field(default_factory=Link)
    outages: tuple[Outage, ...] = ()
    restarts: tuple[Restart, ...] = ()
    jumps: tuple[Jump, ...] = ()
    drifts: tuple[Drift, ...] = ()
    agent: AgentSettings = msgspec.field(default_factory=AgentSettings)

    def __post_init__(self) -> None:
        check_quantity(self, "uplink", parse_size)
        check_quantity(self, "budget", parse_rate, UNLIMITED)
        check_quantity(self, "duration", parse_duration)
        check_quantity(self, "train_time", parse_duration, "auto")
        check_quantity(self, "label_delay", parse_duration)
        if not self.duration_s:
            raise InputError("the duration must be above zero")
        if sum(getattr(self, limit) is not None for limit in LIMITS) > 1:
            raise InputError("give only one of share, uplink and budget")
        if self.live and (self.link != Link() or self.faults):
            raise InputError(
                "a live run has real links; leave out link, outages, restarts and jumps"
            )
        if any(a.mimics_time(b) for a, b in itertools.combinations(self.jumps, 2)):
            raise InputError(
                "jumps: a site cannot tell both clocks jumping forward from time that passes; "
                "put them more than 10min apart"
            )
        if self.private and self.agent.private is False:
            raise InputError("agent.private = false would undo --private; leave it out")
        if self.broker.url and not self.live:
            raise InputError("--broker goes with --live")

    @property
    def faults(self) -> list[Outage | Restart | Jump]:
        return [*self.outages, *self.restarts, *self.jumps]

    @property
    def duration_s(self) -> float:
        return parse_duration(self.duration)

    @property
    def train_time_s(self) -> float:
        if self.train_time != "auto":
            return parse_duration(self.train_time)
        return min(30.0, self.duration_s / (self.rounds or 1) / 10)

    @property
    def selector_name(self) -> str:
        return self.selector or self.agent.selector or self.site.selector

    @property
    def limit(self) -> str:
        """What holds the sites back, in words."""
        if self.selector_name == "all":
            return "no limit"
        given = [
            f"{name} {getattr(self, name)}" for name in LIMITS if getattr(self, name) is not None
        ]
        return given[0] if given else f"budget {self.site.budget}"

    def is_private(self, site: str) -> bool:
        return bool(self.agent.private) or site in self.private or EVERY_SITE in self.private

    def settings(self, sites: int) -> tuple[ProjectSettings, AgentSettings]:
        """What a deployment with this many sites would be given."""
        name, site, agent = self.selector_name, self.site, self.agent
        load_selector(name)
        if self.private or agent.private:
            if self.labels == "central":
                raise InputError("a private site needs labels of its own, not --labels central")
            if not has_flower():
                raise InputError(NO_FLOWER)
        if self.labels == "central" and name in BUILT_IN and BUILT_IN[name].needs_labels:
            raise InputError(f"the selector {name} needs labels at the sites, not --labels central")
        if name in SELECTORS:
            site, agent = replace(site, selector=name), replace(agent, selector="")
        else:
            agent = replace(agent, selector=name)

        if name == "all":
            site = replace(site, budget=UNLIMITED, burst="auto", data_cap=UNLIMITED, share=1.0)
            agent = replace(agent, spool_size="1TB")
        elif self.share is not None:
            site = replace(site, budget=UNLIMITED, share=self.share)
        elif self.budget is not None:
            site = replace(site, budget=self.budget)
        elif self.uplink is not None:
            each = parse_size(self.uplink) // sites
            least = math.ceil(RESERVE_BYTES + max(MIN_RATE_BYTES_PER_S * self.duration_s, 1000))
            if each < least:
                raise InputError(
                    f"--uplink {self.uplink} cannot carry the control traffic of {sites} sites for "
                    f"{self.duration}; give more than {format_size(least * sites)}"
                )
            # Such a site starts with its reserve alone, and earns the rest over the stream.
            site = replace(site, budget=f"{each - RESERVE_BYTES}B/{self.duration_s:f}s")
            agent = replace(agent, uplink_limit=f"{each}B")

        retraining = replace(self.retraining, seed=self.seed)
        if self.rounds is not None:
            retraining = replace(retraining, policy=NEVER, every="auto")
        sections = {name: getattr(self, name) for name in ProjectSettings.__struct_fields__}
        if self.live:  # its sites' clocks jump ahead of the coordinator's
            sections["broker"] = replace(self.broker, leeway=_ANY_LEEWAY)
        return replace(ProjectSettings(**sections), site=site, retraining=retraining), agent


class Baseline(Scenario, frozen=True):
    """Stock Flower FedAvg on the same data, as an arm of a comparison."""

    local_epochs: int = 1

    @classmethod
    def beside(cls, scenario: Scenario, local_epochs: int) -> "Baseline":
        if not has_flower():
            raise InputError(NO_FLOWER)
        if (
            not scenario.rounds
            or scenario.labels != "site"
            or scenario.model.name not in (AUTO, *FAMILIES)
        ):
            raise InputError("--fedavg needs --rounds, labels at the sites and a built-in network")
        return cls(**msgspec.structs.asdict(scenario), local_epochs=local_epochs)

    @property
    def title(self) -> str:
        return f"Flower FedAvg, {self.local_epochs} local epoch{'s' * (self.local_epochs > 1)}"


def load_scenario(path: Path | None, options: Iterable[tuple[str, Any]]) -> Scenario:
    """The file at `path` under the command's `options`. Paths in the file are relative to it."""
    options = list(options)
    keys = {key for key, _ in options}
    defaults: list[tuple[str, Any]] = []
    if path is not None:
        written = load_settings(Scenario, path)
        defaults += [
            (key, str(path.parent / v)) for key in ("data", "test") if (v := getattr(written, key))
        ]
        defaults.append(("selector", relative_to(path.parent, written.selector)))
        defaults.append(("agent.selector", relative_to(path.parent, written.agent.selector)))
        own = anchored(written, path.parent)
        defaults.append(("retraining.policy", own.retraining.policy))
        defaults.append(("drift.detector", own.drift.detector))
        defaults += [("synopsis.kind", own.synopsis.kind), ("tuning.score", own.tuning.score)]
        defaults += [(f"model.{k}", getattr(own.model, k)) for k in ("name", "weights", "classes")]
        if keys.intersection(LIMITS):
            defaults += [(limit, None) for limit in LIMITS]
    scenario = load_settings(Scenario, path, defaults + options)
    if not scenario.data:
        raise InputError("name the data, with --data or in a scenario file")
    return anchored(scenario, Path())
