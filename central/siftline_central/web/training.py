"""The Training page's API."""

import itertools
import math
import time
from collections.abc import Sequence
from typing import Annotated

import msgspec
from fastapi import APIRouter, Body, Query

from siftline_central.jobs import PROGRESS, Progressed
from siftline_central.logbook import entry_status, moment
from siftline_central.store.commands import Retrain
from siftline_central.store.database import Store
from siftline_central.store.journal import Kind, Period
from siftline_central.store.records import Point
from siftline_central.store.studies import Stage
from siftline_central.web.estimates import Estimate, held_out_score
from siftline_central.web.routing import Answer, Folder, Question, Snapshot, Ticket, submit

router = APIRouter(tags=["Training"])
_MOST_STRETCHES = 150


class CurvePoint(Answer):
    """`loss` and `accuracy` are on the training batches since the point before."""

    done: float
    """The share of the training that is done."""
    epochs: float
    seconds: float
    epoch_seconds: float
    """What one epoch takes at the present pace."""
    loss: float | None
    accuracy: float


class ReleasePoint(Answer):
    release: int
    standing: str
    uplink_bytes: int
    """Of the fleet, until its training began."""
    downlink_bytes: int
    score: Estimate
    """On the held-out and audit samples of that time."""


class FieldPoint(Answer):
    """One or more rounds of reports that had labels."""

    at: str
    release: int
    uplink_bytes: int
    downlink_bytes: int
    score: float
    """The coordinator's estimate of the metric at the sites."""
    labels: int


class Training(Answer):
    now: str
    running: bool
    tuning: bool
    """Whether a study holds the worker, so that a retrain would wait."""
    release: int
    """The one in training, or else the last that was trained."""
    blank: bool
    """Whether nothing has been trained yet."""
    curve: list[CurvePoint]
    """Of that release."""
    serving: int
    pinned: bool
    metric: str
    new_labels: int
    """Since the last retrain began."""
    failure: str | None
    """Why the last retrain failed, if it did."""
    releases: list[ReleasePoint]
    field: list[FieldPoint]


class Decision(Answer):
    number: int
    at: str
    kind: Kind
    release: int
    reason: str


class Decisions(Answer):
    decisions: list[Decision]
    """The latest first."""


class HowToRelease(Question):
    canary: bool = False
    """Have one site try it in shadow first."""


@router.get("/training")
def read_training(store: Snapshot) -> Training:
    """The running or the last training, and the metric against the bytes spent."""
    history, study = store.history, store.studies.latest()
    releases = [history.release(number) for number in reversed(history.numbers())]
    number, rollout, job = history.training(), history.rollout(), history.last_job()
    return Training.model_validate(
        {
            "now": moment(time.time()),
            "running": number is not None,
            "tuning": study is not None and study.stage is Stage.SEARCHING,
            "release": number or releases[-1].number,
            "blank": number is None and releases[-1].blank,
            "curve": curve_of(_progress(store, number) if number else releases[-1].curve),
            "serving": rollout.current,
            "pinned": rollout.pinned,
            "metric": releases[-1].metric.title,
            "new_labels": store.samples.labels_taken() - job.labels_taken,
            "failure": job.failure or None,
            "releases": [
                ReleasePoint(
                    release=each.number,
                    standing=each.standing,
                    uplink_bytes=each.uplink_bytes,
                    downlink_bytes=each.downlink_bytes,
                    score=score,
                )
                for each in releases
                if (score := held_out_score(each))
            ],
            "field": _field([each for each in store.journal.periods() if each.labelled]),
        }
    )


@router.get("/decisions")
def read_decisions(
    store: Snapshot,
    last: Annotated[int, Query(ge=1, le=3000, description="How many.")] = 100,
    keeps: Annotated[bool, Query(description="With the choices to keep a release.")] = False,
) -> Decisions:
    """The decision log: every alarm, retrain, verdict and rollback, with its reason."""
    entries = reversed(store.journal.entries(last=last, keeps=keeps).items())
    return Decisions(decisions=[Decision(number=n, **entry_status(e)) for n, e in entries])


@router.post("/retrain", status_code=202)
def retrain(folder: Folder, how: Annotated[HowToRelease | None, Body()] = None) -> Ticket:
    """Retrain now, and issue the result unless the gate finds it worse."""
    return submit(folder, Retrain(bool(how and how.canary)))


def curve_of(points: Sequence[Point]) -> list[CurvePoint]:
    return [
        CurvePoint(
            **msgspec.structs.asdict(point),
            epoch_seconds=(point.seconds - last.seconds) / (point.epochs - last.epochs),
        )
        for last, point in itertools.pairwise([Point(0, 0, 0, 0, 0), *points])
        if point.epochs > last.epochs
    ]


def _progress(store: Store, release: int) -> tuple[Point, ...]:
    saved = store.journal.memory(PROGRESS)
    last = msgspec.msgpack.decode(saved, type=Progressed) if saved else None
    return last.curve if last and last.release == release else ()


def _field(periods: list[Period]) -> list[FieldPoint]:
    """Neighbouring periods are pooled, so that a month of them still makes a readable line."""
    size, points = max(1, math.ceil(len(periods) / _MOST_STRETCHES)), []
    for start in range(0, len(periods), size):
        stretch = periods[start : start + size]
        labels, last = sum(each.labelled for each in stretch), stretch[-1]
        points.append(
            FieldPoint(
                at=str(moment(last.at)),
                release=last.release,
                uplink_bytes=last.uplink_bytes,
                downlink_bytes=last.downlink_bytes,
                score=1 - sum(each.loss * each.labelled for each in stretch) / labels,
                labels=labels,
            )
        )
    return points
