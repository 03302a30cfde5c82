"""Calling for updates before a retrain, and holding its job until they are in.

There are no lock-step rounds. A call stands until the next, and a site answers it whenever it can.
A retrain waits only for sites that are in touch and were in time before, and never for longer than
`federation.wait`. A late update goes into the next retrain.
"""

import logging
import math
from typing import get_args

import msgspec
from msgspec.structs import replace

from siftline_central.config import ProjectSettings
from siftline_central.federation.settings import has_flower
from siftline_central.fleet import IN_TOUCH_S, Fleet
from siftline_central.jobs import Gathered, JobFailed, TrainJob
from siftline_central.store.database import Store
from siftline_central.store.records import Trained
from siftline_central.store.sites import Site
from siftline_central.store.updates import MOMENTS
from siftline_common.learning.model_settings import AUTO, ModelSettings
from siftline_common.protocol.messages import Blueprint, Call
from siftline_common.protocol.parcels import Update
from siftline_common.schema import Layout, Sparse

log = logging.getLogger(__name__)
_MOST_SEEN = 20_000  # a sharing site weighs at most as much as a private one with a full store


class Calls:
    """Unless it is `online`, no site could hear a call, so a job takes the updates at hand."""

    def __init__(
        self, store: Store, settings: ProjectSettings, fleet: Fleet, *, online: bool
    ) -> None:
        self._store = store
        self._settings = settings.federation
        self._hindrance = _hindrance(store.identity.layout, settings.model)
        self._fleet = fleet
        self._online = online
        self._job: TrainJob | None = None
        self._awaited: set[int] = set()
        self._closes_at = -math.inf
        self._used = 0  # the position of the last update that a job has taken

    @property
    def due_at(self) -> float:
        return self._closes_at if self._job else math.inf

    def open(self, job: TrainJob, now: float, wall: float) -> None:
        self._job, self._awaited = job, set()
        private = [site for site in self._fleet.sites if site.private]
        self._hindrance = _hindrance(self._store.identity.layout, job.recipe.model)
        if not (private and self._online and self._takes_updates):
            return
        self._fleet.announce(self._call(job, self._number + 1), now)
        self._closes_at = now + self._settings.wait_s
        self._awaited = {
            site.number
            for site in private
            if not site.late and abs(wall - (site.heard_at or 0)) < IN_TOUCH_S
        }

    def take(self, site: Site, update: Update, now: float) -> None:
        # After a restore from backup, a site may answer a call that is yet to be made.
        answered = min(update.call, self._number)
        if answered <= site.answered_call:
            return
        site.answered_call, site.excuse = answered, update.excuse
        if update.changes:
            site.updates += 1
            self._store.updates.put(site.number, update)
        if answered == self._number:
            site.late = site.late and now > self._closes_at
            self._awaited.discard(site.number)

    def poll(self, now: float) -> TrainJob | None:
        """The job, once it may begin."""
        if self._hindrance:
            self._tell_operator()
        asked = map(self._fleet.site, self._awaited)
        awaited = [site for site in asked if site.private and not site.revoked]
        if self._job is None or (awaited and now < self._closes_at):
            return None
        for site in awaited:
            site.late = True
            self._fleet.touch(site)
        job, self._job, self._awaited = self._job, None, set()
        sites, left_out = self._fleet.sites, {span.site for span in job.left_out}
        private = tuple(s.number for s in sites if s.private and s.number not in left_out)
        if not (private and self._takes_updates):
            return job
        self._used = self._store.updates.last_position()
        gathered = Gathered(
            self._settings,
            self._call(job, self._number),
            private,
            self._used,
            sum(min(site.least_seen, _MOST_SEEN) for site in sites if not site.private),
        )
        return replace(job, gathered=gathered)

    def close(self, result: Trained | JobFailed) -> None:
        """An update gets one try, or a harmful one would spoil every release."""
        self._store.updates.mark_used(self._used)
        if isinstance(result, Trained) and result.moments:
            self._store.journal.remember(MOMENTS, result.moments)

    def _tell_operator(self) -> None:
        for site in self._fleet.sites:
            if site.private and site.excuse != self._hindrance:
                log.warning(
                    "the private site %r can teach nothing, as %s", site.name, self._hindrance
                )
                site.excuse = self._hindrance
                self._fleet.touch(site)

    @property
    def _takes_updates(self) -> bool:
        return has_flower() and not self._hindrance

    @property
    def _number(self) -> int:
        return self._fleet.call.number if self._fleet.call else 0

    def _call(self, job: TrainJob, number: int) -> Call:
        settings, model, synopsis = self._settings, job.recipe.model, job.recipe.synopsis
        blueprint = None
        if model.name in get_args(Blueprint.__annotations__["family"]):
            parts = model.name, model.depth, model.width, model.pooling
            blueprint = msgspec.convert([*parts, synopsis.reduction, synopsis.keep], Blueprint)
        merged = self._fleet.release.merged
        private = merged.private_classes if merged else ()
        return Call(
            number,
            settings.steps,
            settings.update_bits,
            settings.proximal if settings.strategy == "fedprox" else 0,
            job.recipe.training.learning_rate,
            self._fleet.release.flips.used,
            blueprint,
            private if settings.takes_means else None,
        )


def _hindrance(layout: Layout, model: ModelSettings) -> str:
    """Why such a project takes no updates, or nothing."""
    if isinstance(layout, Sparse):
        return "a model of sparse rows takes no updates, which would list a site's features"
    if not (model.built_in or model.is_own or model.is_linear or model.depth in (AUTO, 0)):
        return 'a backbone\'s head with hidden layers takes no updates; set model.depth = "auto"'
    return ""
