"""The coordinator's settings: siftline.toml."""

import math
from pathlib import Path
from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec.structs import replace

from siftline_central.brokers.settings import BrokerSettings
from siftline_central.federation.settings import FederationSettings
from siftline_central.labelling.settings import LabellingSettings
from siftline_central.retention import RetentionSettings
from siftline_central.tuning.settings import TuningSettings
from siftline_common.config import about, check_quantity, suggest
from siftline_common.errors import InputError
from siftline_common.learning.linear.settings import LinearSettings
from siftline_common.learning.model_settings import ModelSettings
from siftline_common.learning.settings import Recipe, SynopsisSettings, TrainingSettings
from siftline_common.learning.shapes import check_design
from siftline_common.metric import Metric
from siftline_common.plugins import relative_to
from siftline_common.schema import Layout
from siftline_common.site_settings import UNLIMITED, SiteSettings
from siftline_common.units import parse_duration, parse_rate

FILE = "siftline.toml"
NEVER = "never"
PERIODIC = "periodic"
POLICIES = ("auto", "cara-t", "cara-ct", "cara-p", "on-drift", PERIODIC, NEVER)
_LEAST_COST = 5.0  # fewer mistakes than this cannot be told from chance

Settings = TypeVar("Settings", bound="ProjectSettings")


class ImageSettings(msgspec.Struct, frozen=True):
    size: Annotated[
        Literal["auto"] | Annotated[int, msgspec.Meta(ge=8, le=1024)],
        about(
            'The side to which `init` scales larger or mixed images. Fixed after. "auto" is 64, or '
            "what your own model or a backbone takes."
        ),
    ] = "auto"


class RetrainingSettings(msgspec.Struct, frozen=True):
    policy: Annotated[str, about(f"When to retrain: {', '.join(POLICIES)}, or file.py:object.")] = (
        "auto"
    )
    cost: Annotated[
        float | str,
        about(
            "The mistakes that a retrain must save: a number, or a time for as many as a fresh "
            "release makes in that time. More gives fewer retrains."
        ),
    ] = "2min"
    every: Annotated[
        str, about('For the policy "periodic": the time between retrains. "auto" is 6h.')
    ] = "auto"
    recall: Annotated[
        bool, about("Whether an earlier release may serve again when its conditions return.")
    ] = True
    min_new_labels: Annotated[
        int, about("A retrain that is due waits for this many newly labelled samples.", ge=0)
    ] = 10
    min_gain: Annotated[
        float,
        about("The price of the downlink: the mistakes that a kB must save a site.", ge=0),
    ] = 0.1
    seed: Annotated[int, about("The same seed and samples give the same releases.", ge=0)] = 0

    def __post_init__(self) -> None:
        if self.policy not in POLICIES and ":" not in self.policy:
            raise InputError(f"unknown policy {self.policy!r}; {suggest(self.policy, POLICIES)}")
        check_quantity(self, "every", parse_duration, "auto")
        if self.every != "auto" and self.policy != PERIODIC:
            raise InputError(f'every goes with policy = "{PERIODIC}"')
        if self.every_s < 1:
            raise InputError("every: give a second or more")
        try:
            valid = 0 <= self.cost_mistakes(1) < math.inf
        except InputError:
            valid = False
        if not valid:
            raise InputError("cost: give a number of mistakes such as 200, or a time such as 5min")

    @property
    def every_s(self) -> float:
        if self.policy != PERIODIC:
            return math.inf
        return parse_duration("6h" if self.every == "auto" else self.every)

    def cost_mistakes(self, mistakes_per_s: float) -> float:
        try:
            return float(self.cost)
        except ValueError:
            return max(_LEAST_COST, parse_duration(str(self.cost)) * mistakes_per_s)


class DriftSettings(msgspec.Struct, frozen=True):
    false_alarms_per_1000: Annotated[
        float, about("Alarms in 1,000 reports when nothing drifts. More are quicker.", gt=0, le=100)
    ] = 1.0
    detector: Annotated[str, about('"kl", or file.py:object.')] = "kl"
    attention: Annotated[str, about("How long a site counts as drifting after an alarm.")] = "6h"
    fleet_budget: Annotated[
        str,
        about(
            "The most that all sites together send. A drifting site gets four parts of it to a "
            "quiet one's one, and none gets more than site.budget."
        ),
    ] = UNLIMITED

    def __post_init__(self) -> None:
        check_quantity(self, "attention", parse_duration)
        check_quantity(self, "fleet_budget", parse_rate, UNLIMITED)
        if self.detector != "kl" and ":" not in self.detector:
            raise InputError(f'unknown detector {self.detector!r}; give "kl" or file.py:object')


class GateSettings(msgspec.Struct, frozen=True):
    held_out: Annotated[
        float, about("The part of its samples that `init` keeps for the gate.", ge=0, le=0.5)
    ] = 0.1
    canary: Annotated[
        str, about('How long one site tries a release in shadow before all get it, or "never".')
    ] = "15min"
    rollback: Annotated[
        bool, about("Whether a release is withdrawn when sites find it worse than the last.")
    ] = True

    def __post_init__(self) -> None:
        check_quantity(self, "canary", parse_duration, NEVER)

    @property
    def canary_s(self) -> float:
        return 0 if self.canary == NEVER else parse_duration(self.canary)


class ProjectSettings(msgspec.Struct, frozen=True):
    site: SiteSettings = msgspec.field(default_factory=SiteSettings)
    metric: Metric = msgspec.field(default_factory=Metric)
    retraining: RetrainingSettings = msgspec.field(default_factory=RetrainingSettings)
    drift: DriftSettings = msgspec.field(default_factory=DriftSettings)
    gate: GateSettings = msgspec.field(default_factory=GateSettings)
    labelling: LabellingSettings = msgspec.field(default_factory=LabellingSettings)
    model: ModelSettings = msgspec.field(default_factory=ModelSettings)
    synopsis: SynopsisSettings = msgspec.field(default_factory=SynopsisSettings)
    training: TrainingSettings = msgspec.field(default_factory=TrainingSettings)
    linear: LinearSettings = msgspec.field(default_factory=LinearSettings)
    tuning: TuningSettings = msgspec.field(default_factory=TuningSettings)
    federation: FederationSettings = msgspec.field(default_factory=FederationSettings)
    retention: RetentionSettings = msgspec.field(default_factory=RetentionSettings)
    images: ImageSettings = msgspec.field(default_factory=ImageSettings)
    broker: BrokerSettings = msgspec.field(default_factory=BrokerSettings)

    @property
    def recipe(self) -> Recipe:
        return Recipe(self.model, self.synopsis, self.training, self.linear)


def anchored(settings: Settings, folder: Path) -> Settings:
    """With the files of the user's own code named as they are meant from `folder`."""
    retraining, drift, folder = settings.retraining, settings.drift, folder.absolute()
    return replace(
        settings,
        retraining=replace(retraining, policy=relative_to(folder, retraining.policy)),
        drift=replace(drift, detector=relative_to(folder, drift.detector)),
        labelling=settings.labelling.anchored(folder),
        model=settings.model.anchored(folder),
        broker=settings.broker.anchored(folder),
        synopsis=replace(settings.synopsis, kind=relative_to(folder, settings.synopsis.kind)),
        tuning=replace(settings.tuning, score=relative_to(folder, settings.tuning.score)),
    )


def suited(settings: Settings, layout: Layout) -> Settings:
    """With the model decided for such samples. Refuses one that cannot be made for them."""
    settings = replace(settings, model=settings.model.suited(layout))
    check_design(settings.recipe, layout)
    return settings
