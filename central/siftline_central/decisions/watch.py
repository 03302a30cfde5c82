"""Periods: gathering a round of reports, and measuring what the serving release cost in it.

A period opens with a report. It ends once the sites of the last period have all reported, or when
nearly the time between two reports has passed. Without traffic there are none.
"""

import math
from collections.abc import Callable, Iterable
from statistics import median_low

import msgspec

from siftline_central.config import ProjectSettings
from siftline_central.decisions import health
from siftline_central.decisions.alarms import Alarms
from siftline_central.decisions.audits import Audits
from siftline_central.decisions.gauge import Gauge
from siftline_central.fleet import Fleet
from siftline_central.store.database import Store
from siftline_central.store.files import LARGE_BYTES
from siftline_central.store.journal import Period
from siftline_central.store.records import Release
from siftline_central.store.sites import Site
from siftline_common.protocol.reports import Duel, Report, Tally
from siftline_common.release.runtime import ModelLoader

WINDOW_PERIODS = 96
_NAME = "watch"
_LONGEST, _SHORTEST = 0.9, 0.1  # of the time between reports
_FAILING = 0.1
_HOPED_PATCH_BYTES = 20_000


class _Memory(msgspec.Struct):
    """As of the last period's end."""

    period: int = 0
    at: float | None = None
    report: int = 0  # the positions of the last report and sample
    sample: int = 0
    labels_taken: int = 0
    sites: frozenset[int] = frozenset()
    labelled_at: dict[int, float] = {}  # by site, when it last had labels
    failing: bool = False
    gauge: Gauge = msgspec.field(default_factory=Gauge)


class Watch:
    """Its owner sets what it calls: when conditions have `changed`, when the release has
    `served_well` for a period, and to `hear` the duels on audit samples."""

    def __init__(
        self,
        store: Store,
        settings: ProjectSettings,
        fleet: Fleet,
        load_model: ModelLoader,
    ) -> None:
        self._store = store
        self._settings = settings
        self._fleet = fleet
        self.changed: Callable[[], None] = lambda: None
        self.served_well: Callable[[], None] = lambda: None
        self.hear: Callable[[list[Duel]], None] = lambda _: None
        self._audits = Audits(store, load_model)
        self._alarms = Alarms(store, settings.drift, fleet, load_model)
        saved = store.journal.memory(_NAME)
        self._memory = msgspec.msgpack.decode(saved, type=_Memory) if saved else _Memory()
        waiting = [(site, at) for _, site, at, _ in store.sites.reports_after(self._memory.report)]
        self._reported = {site for site, _ in waiting}
        self._opened_at = waiting[0][1] if waiting else None

    @property
    def period(self) -> int:
        """The last that has ended."""
        return self._memory.period

    @property
    def failing(self) -> bool:
        """Whether most sites found far more mistakes in it than a fresh release would make."""
        return self._memory.failing

    def note_report(self, site: Site, report: Report, now: float, wall: float) -> None:
        self._reported.add(site.number)
        if self._opened_at is None:
            self._opened_at = wall
        for tally in report.tallies:
            if tally.release:
                self._note_tally(site, tally, now, wall)

    def due_in_s(self, wall: float) -> float:
        if self._opened_at is None:
            return math.inf
        every_s, memory = self._settings.site.report_every_s, self._memory
        due_in_s = _LONGEST * every_s - abs(wall - self._opened_at)
        if memory.at is not None and memory.sites <= self._reported:
            return min(due_in_s, _SHORTEST * every_s - abs(wall - memory.at))
        return due_in_s

    def close(self, now: float, wall: float) -> Period | None:
        """End the period. None if the serving release answered nothing in it."""
        memory, samples, release = self._memory, self._store.samples, self._store.history.current()
        tallies, duels = self._gather(release, now, wall)
        if release.blank:  # its mistakes say nothing of sites, or of what a fresh release loses
            tallies = {}
        self._examine_sites(tallies, wall)
        total = sum(tallies.values(), Tally(release.number))
        # A site that comes or goes shifts the fleet's mix, though nothing has drifted.
        steady = len(tallies) > 1 and self._reported == memory.sites
        if steady and self._alarms.watch(None, total, release.classes, wall):
            self.changed()
        self._alarms.attend(now, wall)

        period = None
        if total.seen or total.labelled:
            period = self._measure(release, tallies, duels, wall)
        memory.at, memory.sites = wall, frozenset(self._reported)
        memory.sample, memory.labels_taken = samples.last_position(), samples.labels_taken()
        self._reported, self._opened_at = set(), None
        self._store.journal.remember(_NAME, msgspec.msgpack.encode(memory))
        return period

    def _examine_sites(self, reporting: Iterable[int], wall: float) -> None:
        memory, fleet = self._memory, self._fleet
        for number, at in list(memory.labelled_at.items()):
            if abs(wall - at) > health.LABELS_LAST_S:
                del memory.labelled_at[number]
                health.forget_labels(fleet.site(number))
                fleet.touch(fleet.site(number))
        usual_error, last = health.field_error(fleet.joined), self._store.samples.last_position()
        for site in map(fleet.site, reporting):
            health.examine(site, usual_error, memory.sample, last)
            fleet.touch(site)

    def _note_tally(self, site: Site, tally: Tally, now: float, wall: float) -> None:
        if self._fleet.release.blank:
            return
        if tally.labelled:
            health.note_labels(site, tally, self._fleet.release.merged)
            self._memory.labelled_at[site.number] = wall
        if self._alarms.watch(site, tally, self._fleet.release.classes, wall):
            self.changed()
            self._alarms.attend(now, wall)

    def _gather(
        self, release: Release, now: float, wall: float
    ) -> tuple[dict[int, Tally], list[Duel]]:
        tallies, duels = self._audits.answer(release, self._memory.labels_taken)
        for number, tally in tallies.items():
            self._note_tally(self._fleet.site(number), tally, now, wall)
        self.hear(duels)
        for position, site, _, report in self._store.sites.reports_after(self._memory.report):
            self._memory.report = position
            duels += report.duels if self._fleet.site(site).credible else []
            for tally in report.tallies:
                if tally.release == release.number:
                    tallies[site] = tallies.get(site, Tally(release.number)) + tally
        pooled = {n: Duel(release.number, n) for n in self._store.history.rollout().rivals}
        for each in duels:
            if each.release == release.number and each.rival in pooled:
                pooled[each.rival] += each
        return tallies, [each for each in pooled.values() if each.labelled]

    def _next_patch_bytes(self, release: Release) -> int:
        """A large model that came whole says nothing of that, and would forbid any retrain."""
        if release.size_bytes < max(LARGE_BYTES, release.offer.packages[0].size_bytes / 2):
            return release.size_bytes
        newest = self._store.history.newest()
        return _HOPED_PATCH_BYTES if newest.number == release.number else newest.size_bytes

    def _measure(
        self, release: Release, tallies: dict[int, Tally], duels: list[Duel], wall: float
    ) -> Period:
        memory, journal, retraining = self._memory, self._store.journal, self._settings.retraining
        growth = self._store.samples.labels_taken() / max(1, release.labels_taken)
        reading = memory.gauge.read(release, list(tallies.values()), duels, growth)
        errors = [
            t.wrong / t.labelled
            for n, t in tallies.items()
            if t.labelled and not self._fleet.site(n).lopsided
        ]
        memory.failing = bool(errors) and median_low(errors) > 2 * reading.fresh + _FAILING
        (self.changed if reading.failing else self.served_well)()
        every_s = self._settings.site.report_every_s
        duration_s = (
            every_s if memory.at is None else max(abs(wall - memory.at), _SHORTEST * every_s)
        )
        recent = journal.periods(WINDOW_PERIODS - 1)
        # By a fresh release's mistakes, or a failing one would raise the price of replacing it.
        mistakes = reading.fresh * reading.seen + sum(
            each.fresh_loss * each.seen for each in recent
        )
        per_s = mistakes / (duration_s + sum(each.duration_s for each in recent))
        downlink_kb = self._next_patch_bytes(release) / 1000 * len(self._fleet.joined)
        memory.period += 1
        period = Period(
            number=memory.period,
            at=wall,
            duration_s=duration_s,
            release=release.number,
            seen=reading.seen,
            labelled=reading.labelled,
            loss=reading.loss,
            fresh_loss=reading.fresh,
            staleness=reading.staleness,
            rivals=reading.rivals,
            wear=reading.wear,
            returning=reading.returning,
            retrain_cost=retraining.cost_mistakes(per_s) + retraining.min_gain * downlink_kb,
            uplink_bytes=sum(site.uplink_bytes for site in self._fleet.sites),
            downlink_bytes=sum(site.downlink_bytes for site in self._fleet.sites),
        )
        journal.add_period(period)
        return period
