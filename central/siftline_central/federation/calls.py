"""Calling for updates before a retrain, and holding its job until they are in.

There are no lock-step rounds. A call stands until the next, and a site answers it whenever it can.
A retrain waits only for sites that are in touch and were in time before, and never for longer than
`federation.wait`. A late update goes into the next retrain.
"""

import math
from typing import get_args

import msgspec
from msgspec.structs import replace

from siftline_central.federation.settings import FederationSettings, has_flower
from siftline_central.fleet import IN_TOUCH_S, Fleet
from siftline_central.jobs import Gathered, JobFailed, TrainJob
from siftline_central.store.database import Store
from siftline_central.store.records import Trained
from siftline_central.store.sites import Site
from siftline_central.store.updates import MOMENTS
from siftline_common.protocol.messages import Blueprint, Call
from siftline_common.protocol.parcels import Update

_MOST_SEEN = 20_000  # a sharing site weighs at most as much as a private one with a full store


class Calls:
    """Unless it is `online`, no site could hear a call, so a job takes the updates at hand."""

    def __init__(
        self, store: Store, settings: FederationSettings, fleet: Fleet, *, online: bool
    ) -> None:
        self._store = store
        self._settings = settings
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
        if job.recipe.model.is_linear:
            for site in private:
                site.excuse = f"the model {job.recipe.model.name} takes none"
                self._fleet.touch(site)
        if not (private and self._online and _takes_updates(job)):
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
        awaited = [site for site in map(self._fleet.site, self._awaited) if site.private]
        if self._job is None or (awaited and now < self._closes_at):
            return None
        for site in awaited:
            site.late = True
            self._fleet.touch(site)
        job, self._job, self._awaited = self._job, None, set()
        sites, left_out = self._fleet.sites, {span.site for span in job.left_out}
        private = tuple(s.number for s in sites if s.private and s.number not in left_out)
        if not (private and _takes_updates(job)):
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

    @property
    def _number(self) -> int:
        return self._fleet.call.number if self._fleet.call else 0

    def _call(self, job: TrainJob, number: int) -> Call:
        settings, model, synopsis = self._settings, job.recipe.model, job.recipe.synopsis
        blueprint = None
        if model.name in get_args(Blueprint.__annotations__["family"]):
            parts = model.name, model.depth, model.width, model.pooling
            blueprint = msgspec.convert([*parts, synopsis.reduction, synopsis.keep], Blueprint)
        return Call(
            number,
            settings.steps,
            settings.update_bits,
            settings.proximal if settings.strategy == "fedprox" else 0,
            job.recipe.training.learning_rate,
            self._fleet.release.flips.used,
            blueprint,
        )


def _takes_updates(job: TrainJob) -> bool:
    return has_flower() and not job.recipe.model.is_linear
