"""The Releases page's API."""

import time
from collections import Counter
from typing import Annotated, Any

from fastapi import APIRouter, Body, HTTPException, Response
from pydantic import Field

from siftline_central.decisions.gate import held_out
from siftline_central.logbook import evidence_status, judged, moment, release_status
from siftline_central.store import commands
from siftline_central.store.database import Store
from siftline_central.store.records import Release, Rollout, Standing
from siftline_central.web.estimates import Estimate, held_out_score
from siftline_central.web.routing import Answer, Folder, Question, Snapshot, Ticket, submit
from siftline_central.web.training import CurvePoint, curve_of

router = APIRouter(tags=["Releases"])
Number = Annotated[int, Field(ge=1, le=2**31)]


class Verdict(Answer):
    """Two releases on the same labelled samples."""

    samples: int
    score: float
    serving_score: float
    """Of the release that served before."""
    standard_error: float
    """Of the difference."""


class ReleaseRow(Answer):
    release: int
    serving: bool
    pinned: bool
    recallable: bool
    """Whether sites keep it, to serve again if its conditions return."""
    blank: bool
    """Whether it has learnt nothing, as the first of a project without labels."""
    standing: Standing
    reason: str
    trained_at: str
    training_samples: int
    outdated_samples: int
    """Left out after a change of concept."""
    train_seconds: float
    tuned: str | None
    """Its recipe, if that is the tuner's."""
    size_bytes: int
    """What a site with the release before downloads."""
    model_bytes: int
    """What a new site downloads."""
    metric: str
    score: Estimate | None
    """On held-out and audit samples."""
    verdict: Verdict | None
    """What the gate went by."""


class SiteCount(Answer):
    release: int | None
    """Null for sites that have none yet."""
    sites: int


class Behind(Answer):
    name: str
    release: int | None
    heard_at: str | None


class CanaryTrial(Answer):
    site: str
    release: int
    running: bool
    """Whether the site has downloaded it."""


class Progress(Answer):
    """Of the serving release through the fleet. Revoked sites are left out."""

    release: int
    since: str
    pinned: bool
    rollback_to: int | None
    """Where a rollback would lead."""
    sites: int
    serving: list[SiteCount]
    behind: list[Behind]
    canary: CanaryTrial | None
    probation: Verdict | None
    """At the sites, against the release before, while that may still roll it back."""


class Releases(Answer):
    now: str
    rollout: Progress
    releases: list[ReleaseRow]
    """The latest first."""


class SiteVerdict(Verdict):
    name: str


class ClassOutcomes(Answer):
    name: str
    both_right: int
    only_this_right: int
    only_serving_right: int
    both_wrong: int


class GateEvidence(Answer):
    against: int
    """The release that served."""
    overall: Verdict | None
    canary: Verdict | None
    sites: list[SiteVerdict]
    classes: list[ClassOutcomes]


class ReleaseDetail(ReleaseRow):
    classes: list[str]
    confusion: list[tuple[int, int, int]]
    """A true class, an answer and a count, on held-out and audit samples. Classes are positions."""
    curve: list[CurvePoint]
    evidence: GateEvidence | None


class RollbackOrder(Question):
    to: Number | None = None
    """By default, the release that served before."""


class PinOrder(Question):
    release: Number | None = None
    """By default, the serving one."""


@router.get("/releases")
def read_releases(store: Snapshot) -> Releases:
    """The releases that are kept, and how far the serving one has got."""
    history, rollout = store.history, store.history.rollout()
    return Releases.model_validate(
        {
            "now": moment(time.time()),
            "rollout": _progress(store, rollout),
            "releases": [_row(history.release(number), rollout) for number in history.numbers()],
        }
    )


@router.get("/releases/{number}")
def read_release(store: Snapshot, number: int) -> ReleaseDetail:
    """One release, with the gate's evidence, its confusion matrix and its training curve."""
    release = _kept(store, number)
    evidence = evidence_status(release, {site.number: site.name for site in store.sites.all()})
    if evidence:
        for key in ("sites", "classes"):
            evidence[key] = [{"name": name} | each for name, each in evidence[key].items() if each]
    more = {"confusion": release.evidence.confusion, "curve": curve_of(release.curve)}
    row = _row(release, store.history.rollout())
    return ReleaseDetail.model_validate(row | more | {"evidence": evidence})


class _Onnx(Response):
    media_type = "application/octet-stream"


@router.get("/releases/{number}/model", response_class=_Onnx)
def download_model(store: Snapshot, number: int) -> Response:
    """The ONNX file that sites run."""
    named = {"Content-Disposition": f'attachment; filename="release-{number}.onnx"'}
    return _Onnx(store.history.model(_kept(store, number).number), headers=named)


@router.post("/rollback", status_code=202)
def roll_back(folder: Folder, order: Annotated[RollbackOrder | None, Body()] = None) -> Ticket:
    """Withdraw the serving release, and have every site serve an earlier one."""
    return submit(folder, commands.Rollback(order.to if order else None))


@router.post("/pin", status_code=202)
def pin(folder: Folder, order: Annotated[PinOrder | None, Body()] = None) -> Ticket:
    """Have every site serve one release, until it is unpinned."""
    return submit(folder, commands.Pin(order.release if order else None))


@router.delete("/pin", status_code=202)
def unpin(folder: Folder) -> Ticket:
    """Let retraining, recall and rollback replace the serving release again."""
    return submit(folder, commands.Unpin())


def _kept(store: Store, number: int) -> Release:
    if number not in store.history.numbers():
        raise HTTPException(404, f"release {number} does not exist, or is no longer kept")
    return store.history.release(number)


def _row(release: Release, rollout: Rollout) -> dict[str, Any]:
    return release_status(release, rollout) | {
        "blank": release.blank,
        "model_bytes": release.offer.packages[0].size_bytes,
        "score": held_out_score(release),
        "verdict": judged(release, held_out(release)) if release.base else None,
    }


def _progress(store: Store, rollout: Rollout) -> dict[str, Any]:
    sites = [site for site in store.sites.all() if not site.revoked]
    counts, canary = Counter(site.release for site in sites), rollout.canary
    tried = (
        CanaryTrial(site=site.name, release=canary.release, running=site.shadow == canary.release)
        for site in sites
        if canary and site.number == canary.site
    )
    return {
        "release": rollout.current,
        "since": moment(rollout.since),
        "pinned": rollout.pinned,
        "rollback_to": rollout.trail[-1] if rollout.trail else None,
        "sites": len(sites),
        "serving": [
            SiteCount(release=number, sites=counts[number])
            for number in sorted(counts, key=lambda n: (n != rollout.current, -(n or 0)))
        ],
        "behind": [
            Behind(name=site.name, release=site.release, heard_at=moment(site.heard_at))
            for site in sites
            if site.release != rollout.current
        ],
        "canary": next(tried, None),
        "probation": rollout.probation
        and judged(store.history.current(), rollout.probation.reversed),
    }
