"""Drift alarms: a detector for each site and one for the fleet, and what an alarm sets off."""

import copy
import functools
import logging

import numpy as np

from siftline_central.config import DriftSettings
from siftline_central.decisions.drift import Detector, KlDetector, Window
from siftline_central.fleet import Fleet
from siftline_central.store.database import Store
from siftline_central.store.journal import Entry, Kind
from siftline_central.store.sites import Site
from siftline_common.errors import InputError
from siftline_common.plugins import instance_of, load_object
from siftline_common.protocol.reports import Tally
from siftline_common.release.runtime import ModelLoader
from siftline_common.site_settings import UNLIMITED
from siftline_common.summaries.views import BINS, view_names
from siftline_common.units import parse_duration

log = logging.getLogger(__name__)


def load_detector(settings: DriftSettings) -> Detector:
    if settings.detector == "kl":
        return KlDetector(settings.false_alarms_per_1000)
    found = instance_of(load_object(settings.detector), settings.detector)
    if not isinstance(found, Detector):
        raise InputError(f"{settings.detector} is no detector: it needs update, save and restore")
    return found


class Alarms:
    def __init__(
        self, store: Store, settings: DriftSettings, fleet: Fleet, load_model: ModelLoader
    ) -> None:
        self._store = store
        self._settings = settings
        self._fleet = fleet
        self._blank = load_detector(settings)
        self._detectors: dict[int, Detector] = {}  # by site, and 0 for the fleet
        self._load_model = load_model

    @functools.cached_property
    def _views(self) -> list[str]:
        """All releases have the same. A command that takes no report need not load one."""
        model = self._load_model(self._store.history.model(self._fleet.release.number))
        views = model.conduct.views
        return view_names(views, model.schema.layout) if views else []

    def watch(self, site: Site | None, tally: Tally, classes: tuple[str, ...], wall: float) -> bool:
        """Show a site's tally, or the fleet's, to its detector. True if that raised an alarm."""
        if not self._fleet.release.training_samples:  # it has had no samples to fit views to
            return False
        whole = len(tally.inputs) == BINS * len(self._views)
        window = Window(
            tally.release,
            np.reshape(tally.inputs, (-1, BINS)) if whole else np.zeros((len(self._views), BINS)),
            np.array(tally.predicted),
            np.array(tally.confidence),
            tally.labelled,
            tally.wrong,
        )
        number = site.number if site else 0
        name, journal = f"{self._settings.detector} {number}", self._store.journal
        try:
            if number not in self._detectors:
                self._detectors[number] = copy.deepcopy(self._blank)
                if saved := journal.memory(name):
                    self._detectors[number].restore(saved)
            alarms = self._detectors[number].update(window, self._views, classes)
            what, saved = "; ".join(a.what for a in alarms), self._detectors[number].save()
        except Exception:  # a user's detector may raise anything, and reports must still be stored
            log.exception("the drift detector failed, and starts afresh")
            self._detectors.pop(number, None)
            what, saved = "", b""
        journal.remember(name, saved)
        if what:
            where = f"at {site.name}" if site else "across the fleet"
            journal.note(Entry(wall, Kind.DRIFT, tally.release, f"{where}, {what}"))
        if what and site:
            site.alarm, site.alarm_at = what, wall
            self._fleet.touch(site)
        return bool(what)

    def attend(self, now: float, wall: float) -> None:
        """Mark the sites whose alarm is recent, so that the fleet's budget follows them."""
        attention_s, moved = parse_duration(self._settings.attention), False
        for site in self._fleet.joined:
            drifting = site.alarm_at is not None and abs(wall - site.alarm_at) < attention_s
            if drifting != site.drifting:
                site.drifting, moved = drifting, True
                self._fleet.touch(site)
        if moved and self._settings.fleet_budget != UNLIMITED:
            self._fleet.direct(now)
