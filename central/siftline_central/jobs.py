"""Jobs: what the core asks for, and what it hears back."""

from pathlib import Path

import msgspec

from siftline_central.config import ProjectSettings
from siftline_central.federation.settings import FederationSettings
from siftline_central.store.commands import Outcome
from siftline_central.store.records import Point, Trained, Tuned
from siftline_central.store.sites import Span
from siftline_central.store.studies import Study
from siftline_central.tuning.records import Findings, Trial
from siftline_central.tuning.settings import TuningSettings
from siftline_common.errors import InputError, SiftlineError
from siftline_common.learning.settings import Recipe
from siftline_common.metric import Metric
from siftline_common.protocol.messages import Call
from siftline_common.site_settings import UNLIMITED

PROGRESS = "progress"  # the journal's name for the last `Progressed`


class Gathered(msgspec.Struct, frozen=True):
    """The updates of these private `sites`, up to position `until`, and what they were asked."""

    settings: FederationSettings
    call: Call
    sites: tuple[int, ...]
    until: int
    shared_seen: int  # the traffic of the other sites


class TrainJob(msgspec.Struct, frozen=True, tag=True):
    """Make release `number` from the stored samples, starting from release `base`, if any.

    With `bytes_per_seen`, the fleet's uplink over its traffic, it also chooses a fidelity.
    """

    number: int
    base: int | None
    bytes_per_seen: float | None
    recipe: Recipe
    seed: int
    metric: Metric
    left_out: tuple[Span, ...] = ()
    lopsided: tuple[int, ...] = ()  # sites whose labels favour some answers
    sites: int = 0  # that have seen traffic
    site_weights: tuple[tuple[int, float], ...] = ()
    classes: tuple[str, ...] = ()  # for a first release: those that its model has already
    tuned: Tuned | None = None  # what `recipe` has from the tuner
    gathered: Gathered | None = None


class TuneJob(msgspec.Struct, frozen=True, tag=True):
    """Search for a better recipe than that of `retrain`, or go on searching."""

    study: int
    retrain: TrainJob
    tuning: TuningSettings


class CancelJob(msgspec.Struct, frozen=True):
    """End the job that runs. Nothing more is heard of it."""


class JobFailed(msgspec.Struct, frozen=True, tag=True):
    """If `unfit`, training ended with a model that must not serve. A `mistake` is the user's."""

    reason: str
    unfit: bool = False
    crashed: bool = False
    mistake: bool = False

    @classmethod
    def of(cls, error: SiftlineError) -> "JobFailed":
        return cls(str(error), mistake=isinstance(error, InputError))

    @property
    def outcome(self) -> Outcome:
        if self.unfit:
            return Outcome(rejection=self.reason)
        return Outcome(mistake=self.reason) if self.mistake else Outcome(self.reason)


class TrialEnded(msgspec.Struct, frozen=True, tag=True):
    trial: Trial


class Progressed(msgspec.Struct, frozen=True, tag=True):
    """The training of `release`, so far."""

    release: int
    curve: tuple[Point, ...]


class Studied(msgspec.Struct, frozen=True, tag=True):
    findings: Findings


Job = TrainJob | TuneJob
JobResult = Trained | Studied | JobFailed
Interim = TrialEnded | Progressed
JobNews = JobResult | Interim


def plan_job(
    settings: ProjectSettings,
    number: int,
    base: int | None = None,
    bytes_per_seen: float = 0,
    tuned: Tuned | None = None,
) -> TrainJob:
    site, recipe = settings.site, settings.recipe
    lossy = site.fidelity == "auto" and (site.budget, site.data_cap) != (UNLIMITED, UNLIMITED)
    if tuned and tuned.over != _searched(recipe):
        tuned = None  # the operator has since set these by hand
    return TrainJob(
        number,
        base,
        bytes_per_seen if lossy else None,
        tuned.choice.apply(recipe) if tuned else recipe,
        settings.retraining.seed,
        settings.metric,
        tuned=tuned,
    )


def tuned_by(recipe: Recipe, study: Study, rank: int, most_loss: float | None = None) -> Tuned:
    return Tuned(study.findings.top[rank - 1].choice, study.number, _searched(recipe), most_loss)


def _searched(recipe: Recipe) -> str:
    """The settings that a choice of the tuner overrides."""
    model, synopsis, training = recipe.model, recipe.synopsis, recipe.training
    name = Path(model.name).name  # the rest of a path changes when the project moves
    network = name, model.depth, model.width, model.pooling, synopsis.reduction, synopsis.keep
    return msgspec.json.encode([*network, synopsis.size, training.epochs, training.steps]).decode()
