"""The Tuner page's API."""

from typing import Annotated, Any, Literal, get_args

import msgspec
from fastapi import APIRouter, Body, HTTPException
from pydantic import Field

from siftline_central.store.commands import Deploy, Tune
from siftline_central.store.database import Store
from siftline_central.store.studies import Stage, Study
from siftline_central.study_report import study_status
from siftline_central.tuning.records import Choice, State
from siftline_central.tuning.settings import TuningSettings
from siftline_central.web.routing import (
    Answer,
    Folder,
    Settings,
    Snapshot,
    Ticket,
    cancel,
    submit,
)
from siftline_central.web.training import HowToRelease
from siftline_common.config import changed_settings

router = APIRouter(tags=["Tuner"])
# `score` names code and `cluster` a machine, so those are only ever taken from the local file.
Key = Literal[
    "accuracy_weight",
    "target_latency",
    "max_loss",
    "synopsis",
    "epochs",
    "depth",
    "width",
    "keep",
    "families",
    "poolings",
    "budget",
    "trials",
    "trial_limit",
    "fewest_steps",
    "deploy",
]


class Setting(Answer):
    key: Key
    about: str
    project: str
    """Its value in `siftline.toml`."""
    value: str
    """Its value in the latest study."""


class Deployed(Answer):
    """What a candidate's release then measured."""

    release: int
    standing: str
    accuracy: float
    seconds: float


class Candidate(Answer):
    """The figures are those expected of a retrain by this recipe."""

    recipe: str
    """In words."""
    choice: dict[str, Any]
    """The network's family, depth, width and pooling, the synopsis's size, and the epochs."""
    accuracy: float
    """By the project's metric."""
    loss: float
    seconds: float
    score: float
    deployed: Deployed | None


class Trial(Answer):
    recipe: str
    state: State
    accuracy: float | None
    loss: float | None
    seconds: float | None
    reason: str
    """Why it was stopped, or failed."""


class StudyReport(Answer):
    study: int
    command: int
    """The one that asked for it, or 0 if drift did."""
    began_at: str
    stage: Stage
    outcome: str
    metric: str
    target_latency_s: float
    most_trials: int
    top: list[Candidate]
    """The best three, the best first."""
    front: list[Candidate]
    """The Pareto front, the fastest first."""
    incumbent: Candidate | None
    """The recipe that was in use."""
    trials: list[Trial]


class Tuner(Answer):
    settings: list[Setting]
    study: StudyReport | None
    """The latest."""
    deployable: StudyReport | None
    """The latest that has candidates, if that is an earlier one."""


class StudyOrder(HowToRelease):
    changes: dict[Key, str | int | float] = Field(default_factory=dict)
    """To the `[tuning]` settings, for this study only."""


class DeployOrder(HowToRelease):
    rank: int = Field(default=1, ge=1, le=3)
    study: int | None = None
    """If given, the request is refused once a later study has candidates."""


@router.get("/tuner")
def read_tuner(store: Snapshot, settings: Settings) -> Tuner:
    """The settings that a study may be given, and the latest study with its trials."""
    latest, found = store.studies.latest(), _deployable(store)
    described = msgspec.json.schema(TuningSettings)["$defs"]["TuningSettings"]["properties"]
    project = {key: str(getattr(settings.tuning, key)) for key in get_args(Key)}
    values = project | (latest.changes if latest else {})
    return Tuner(
        settings=[
            Setting(key=key, about=described[key]["description"], project=own, value=values[key])
            for key, own in project.items()
        ],
        study=_report(store, latest, settings.tuning) if latest else None,
        deployable=_report(store, found, settings.tuning) if found and found != latest else None,
    )


@router.post("/tune", status_code=202)
def tune(
    folder: Folder, settings: Settings, order: Annotated[StudyOrder | None, Body()] = None
) -> Ticket:
    """Run a study. With `deploy` set to `ask`, its candidates wait for your choice."""
    order = order or StudyOrder()
    changes: dict[str, str] = {key: str(value).strip() for key, value in order.changes.items()}
    changed_settings(settings.tuning, changes)
    return submit(folder, Tune(changes, order.canary))


@router.delete("/tune")
def stop_study(folder: Folder, store: Snapshot) -> Ticket:
    """Stop the study that is searching, if an operator asked for it."""
    study = store.studies.latest()
    if not (study and study.command and study.stage is Stage.SEARCHING):
        raise HTTPException(409, "no study that an operator asked for is searching")
    return cancel(folder, study.command)


@router.post("/deploy", status_code=202)
def deploy(
    folder: Folder, store: Snapshot, order: Annotated[DeployOrder | None, Body()] = None
) -> Ticket:
    """Retrain by one of the best three candidates, through the gate. Later retrains follow it."""
    order, study = order or DeployOrder(), _deployable(store)
    if study and order.study not in (None, study.number):
        raise HTTPException(409, f"the candidates are now those of study {study.number}")
    return submit(folder, Deploy(order.rank, order.canary))


def _deployable(store: Store) -> Study | None:
    return next((each for each in store.studies.all() if each.findings.top), None)


def _report(store: Store, study: Study, project: TuningSettings) -> StudyReport:
    status, tuning = study_status(store, study), changed_settings(project, study.changes)
    for trial in status["trials"]:
        trial["recipe"] = msgspec.convert(trial["choice"], Choice).describe()
    more = {"target_latency_s": tuning.target_latency_s, "most_trials": tuning.trials}
    return StudyReport.model_validate(status | more | {"command": study.command})
