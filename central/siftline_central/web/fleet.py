"""The Fleet page's API."""

import time
from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from fastapi import APIRouter, HTTPException, Query

from siftline_central.fleet import IN_TOUCH_S
from siftline_central.logbook import moment
from siftline_central.status import read_status
from siftline_central.store.commands import SetSite
from siftline_central.store.database import Store
from siftline_central.store.records import Release
from siftline_central.store.sites import Site
from siftline_central.web.estimates import Estimate, estimate, scored
from siftline_central.web.routing import (
    Answer,
    Folder,
    LastPulse,
    Question,
    Settings,
    Snapshot,
    Ticket,
    submit,
)
from siftline_common.protocol.reports import Tally
from siftline_common.site_settings import SELECTORS

router = APIRouter(tags=["Fleet"])
State = Literal["revoked", "invited", "silent", "problem", "drifting", "updating", "ok"]


class SiteRow(Answer):
    name: str
    state: State
    """The first that holds. A site is `silent` after three hours without a message, and `updating`
    until it has the serving release and its settings."""
    heard_at: str | None
    release: int | None
    accuracy: Estimate | None
    """On about its latest 200 labels, given at the site or to its audit samples here."""
    score: Estimate | None
    """The project's metric, on all labels at the site since it took its release."""
    budget: str
    budget_used: float | None
    """The share of a day's budget that it sent in the last day."""
    selector: str
    own_budget: str
    """Empty if it has the project's."""
    own_selector: str
    settings_applied: bool
    """Whether the site has confirmed what it was last told."""
    waiting: int
    """Samples in its spool."""
    evicted: int
    """Samples that more valuable ones pushed out of the spool."""
    dropped: int
    """Samples and labels that were lost."""
    drifting: bool
    alarm: str | None
    """Its last drift alarm."""
    alarm_at: str | None
    seen: int
    samples: int
    """Stored from it."""
    private: bool
    uplink_bytes: int
    downlink_bytes: int
    problems: list[str]


class Fleet(Answer):
    now: str
    """By the coordinator's clock."""
    problem: str | None
    """What `/health` says is wrong."""
    release: int
    """The one that sites should serve."""
    blank: bool
    """Whether that has learnt nothing yet."""
    metric: str
    accuracy: Estimate | None
    """On the recent labels of the sites that are in touch, unless they favour some answers."""
    samples: int
    labelled_samples: int
    budget: str
    """The project's, for each site."""
    selector: str
    selectors: list[str]
    """Those that a site can be given."""
    sites: list[SiteRow]


class ClassCount(Answer):
    name: str
    latest: int
    """In the latest report of each site."""
    since_release: int
    """Since each site took its release."""


class Predictions(Answer):
    classes: list[ClassCount]


class SiteChange(Question):
    """A setting that is left out stays. An empty one returns to the project's."""

    site: str
    budget: str | None = None
    """Such as `5MB/day`, or `unlimited`."""
    selector: str | None = None


@router.get("/status")
def read_whole_status(folder: Folder) -> dict[str, Any]:
    """What `siftline-central status --json` prints."""
    return read_status(folder)


@router.get("/fleet")
def read_fleet(folder: Folder, store: Snapshot, settings: Settings, pulse: LastPulse) -> Fleet:
    """Every site's state and figures."""
    sites, release, now = store.sites.all(), store.history.current(), time.time()
    status = read_status(folder)
    active = [s for s in sites if not (s.lopsided or s.revoked) and _in_touch(s, now)]
    return Fleet.model_validate(
        status
        | {
            "now": moment(now),
            "problem": pulse.problem,
            "accuracy": _recent_accuracy(active),
            "budget": settings.site.budget,
            "selector": settings.site.selector,
            "selectors": SELECTORS,
            "sites": [_row(site, status["sites"][site.name], release, now) for site in sites],
        }
    )


@router.get("/predictions")
def read_predictions(
    store: Snapshot,
    site: Annotated[str | None, Query(description="One site's, in place of the fleet's.")] = None,
) -> Predictions:
    """How often each class was answered, over all traffic, by sites that are not silent."""
    now = time.time()
    sites = [s for s in store.sites.all() if not s.revoked and _in_touch(s, now)]
    if site is not None:
        sites = [_named(store, site)]
    reports = filter(None, (store.sites.latest_report(each.number) for each in sites))
    latest = _answers(tally for report in reports for tally in report.tallies)
    whole = _answers(each.latest for each in sites if each.latest)
    return Predictions(
        classes=[
            ClassCount(name=name, latest=latest[k], since_release=whole[k])
            for k, name in enumerate(store.history.newest().classes)
        ]
    )


@router.post("/site", status_code=202)
def change_site(folder: Folder, store: Snapshot, change: SiteChange) -> Ticket:
    """Give one site its own budget or selector. `settings_applied` shows when it has them."""
    _named(store, change.site)
    return submit(folder, SetSite(change.site, change.budget, change.selector))


def state_of(site: Site, problems: list[str], release: int, now: float) -> State:
    states: dict[State, bool] = {
        "revoked": site.revoked,
        "invited": site.heard_at is None,
        "silent": not _in_touch(site, now),
        "problem": bool(problems),
        "drifting": site.drifting,
        "updating": site.release != release or not site.confirmed,
    }
    return next((state for state, holds in states.items() if holds), "ok")


def _row(site: Site, status: dict[str, Any], release: Release, now: float) -> dict[str, Any]:
    truth, _, counts = (site.latest or Tally(0)).confusion()
    return status | {
        "name": site.name,
        "state": state_of(site, status["problems"], release.number, now),
        "accuracy": _recent_accuracy([site]),
        "score": scored(release, status["score"], truth, counts),
        "own_budget": site.own_budget,
        "own_selector": site.own_selector,
    }


def _in_touch(site: Site, now: float) -> bool:
    return site.heard_at is not None and now - site.heard_at < IN_TOUCH_S


def _recent_accuracy(sites: list[Site]) -> Estimate | None:
    labelled = sum(site.labelled for site in sites)
    return estimate(1 - sum(s.wrong for s in sites) / labelled, labelled) if labelled else None


def _answers(tallies: Iterable[Tally]) -> Counter[int]:
    counts = Counter[int]()
    for tally in tallies:
        if tally.release:  # under release 0, a short report has only a total
            counts.update(dict(enumerate(tally.predicted)))
    return counts


def _named(store: Store, name: str) -> Site:
    for site in store.sites.all():
        if site.name == name:
            return site
    raise HTTPException(404, f"there is no site {name!r}")
