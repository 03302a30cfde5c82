"""A release's way to the fleet, and back.

    trained -> gate -> waits until it is worth its bytes -> canary -> issued -> probation

The gate and the canary reject it, and probation withdraws it, if it is clearly worse than the
release before. Where evidence does not come, time lets it through. Every change is in the store
before it reaches a site, so a restart carries on; only the canary's time begins again.
"""

import functools
import math
from collections.abc import Iterable

from msgspec.structs import replace

from siftline_central.config import ProjectSettings
from siftline_central.decisions import gate
from siftline_central.decisions.health import disputed_classes, field_error
from siftline_central.decisions.watch import Watch
from siftline_central.decisions.worth import reason_to_wait
from siftline_central.fleet import IN_TOUCH_S, Fleet
from siftline_central.store.database import Store
from siftline_central.store.journal import Entry, Kind
from siftline_central.store.records import Canary, Release, Standing, Trained
from siftline_central.store.sites import Site
from siftline_common.errors import InputError
from siftline_common.protocol.reports import Duel

_EARLY = 3.0  # standard errors; evidence that is looked at again and again needs more
_LEANING = 1.2
_CANARY_LABELS, _CANARY_UNLABELLED = 400, 50
_PATIENCE = 4  # times the canary's time, for the download, or where there is cause for doubt
_PROBATION_LABELS = 2000
_TRAIL, _LIBRARY = 10, 4
_LIBRARY_BYTES = 30_000_000  # as packages; each site holds these and runs them
_WARY_RELEASES = 8


class Releaser:
    """Call `save` last in each step: it stores what has changed, and tells the fleet."""

    def __init__(self, store: Store, settings: ProjectSettings, fleet: Fleet, watch: Watch) -> None:
        self._store = store
        self._history = store.history
        watch.changed, watch.served_well = self._note_change, self._note_service
        watch.hear = functools.partial(self.note_duels, None)
        self._settings = settings
        self._fleet = fleet
        self._watch = watch
        self.rollout = rollout = store.history.rollout()
        self._saved = store.history.rollout()
        self._candidate = store.history.release(rollout.candidate) if rollout.candidate else None
        self._asked_at: float | None = None
        self._running_at: float | None = None
        self._judged: Duel | None = None
        self.due_at = math.inf
        if not settings.retraining.recall:
            rollout.library = []

    def _note_change(self) -> None:
        self.rollout.drifted = self.rollout.outlived = True

    def _note_service(self) -> None:
        self.rollout.proven = True

    def begin_cycle(self) -> None:
        self.rollout.cycle, self.rollout.drifted = self._watch.period, False

    def note_duels(self, site: Site | None, duels: Iterable[Duel]) -> None:
        rollout, candidate = self.rollout, self._candidate
        for duel in duels:
            if duel.release != rollout.current:
                continue
            if site and not site.credible:
                duel = replace(duel, outcomes={})
            if rollout.probation and duel.rival == rollout.probation.rival:
                rollout.probation += duel
            if candidate and site and rollout.canary == Canary(site.number, duel.rival):
                evidence = candidate.evidence
                candidate.evidence = replace(evidence, canary=evidence.canary + duel)
                self._history.save_release(candidate)

    def consider(self, trained: Trained, wall: float, *, asked: bool, canary: bool) -> str:
        """Take a new release as far as it may go now. Returns why it was rejected, if it was."""
        self._drop_candidate("a newer release was trained")
        release = self._candidate = trained.release
        release.trained_at, release.period = wall, self.rollout.cycle
        self.rollout.candidate = release.number
        self._history.add_release(trained)
        if objection := self._objection(release, gate.CLEAR):
            self._reject(release, objection, wall)
        elif asked:  # an operator who asks for a release does not wait for it to pay
            self._try_out(release, wall, canary=canary)
        return objection

    def roll_back(self, to: int | None, wall: float) -> None:
        rollout = self.rollout
        if to is None and not rollout.trail:
            raise InputError(f"no sound release served before release {rollout.current}")
        if to == rollout.current:
            raise InputError(f"release {to} serves already")
        target = self._history.release(rollout.trail[-1] if to is None else to)
        self._withdraw(target, "the operator asked for it", wall)

    def pin(self, number: int | None, wall: float) -> None:
        release = self._history.release(self.rollout.current if number is None else number)
        self._drop_candidate("a release was pinned")
        if release.number != self.rollout.current:
            self._serve(release, "the operator pinned it", wall)
        self.rollout.pinned, self.rollout.probation = True, None
        self._note(wall, Kind.PIN, release, "nothing replaces it until the operator unpins it")

    def unpin(self, wall: float) -> None:
        if self.rollout.pinned:
            self.rollout.pinned = False
            self._note(wall, Kind.UNPIN, self._fleet.release, "the operator asked for it")

    def recall(self, entry: Entry) -> None:
        self._serve(self._history.release(entry.release), f"recalled: {entry.reason}", entry.at)
        self._store.journal.note(entry)

    def poll(self, now: float, wall: float, *, deciding: bool) -> None:
        self.due_at = math.inf
        if deciding:
            self._judge_probation(wall)
            self._replace_revoked_canary(wall)
            if self._candidate and not self.rollout.canary:
                self._judge_worth(self._candidate, wall)
            if self._candidate and self.rollout.canary:
                self._judge_canary(
                    self._candidate, self._fleet.site(self.rollout.canary.site), wall
                )
        self.save(now)

    def save(self, now: float) -> None:
        if self.rollout != self._saved:
            self._history.save_rollout(self.rollout)
            before, self._saved = self._saved, self._history.rollout()
            if before.directive != self._saved.directive:
                self._fleet.direct(now)

    def _judge_worth(self, release: Release, wall: float) -> None:
        rollout, settings = self.rollout, self._settings
        reason = reason_to_wait(
            gain=gate.hoped_gain(release),
            size_bytes=release.size_bytes,
            seen_each=(self._fleet.seen - rollout.seen) / max(1, len(self._fleet.joined)),
            age_s=abs(wall - rollout.since),
            min_gain_per_kb=settings.retraining.min_gain,
            downlink_bytes_per_s=settings.site.downlink_bytes_per_s,
        )
        if not reason:
            self._try_out(release, wall, canary=True)
        elif not release.reason:
            self._mark(release, Standing.WAITING, reason)
            self._note(wall, Kind.WAIT, release, reason)

    def _try_out(self, release: Release, wall: float, *, canary: bool) -> None:
        """The canary is the site with most labels, of those whose labels are credible.

        A private site that has taught the release comes first, as no other evidence covers it.
        """
        sites = [
            site
            for site in self._fleet.joined
            if site.release == self.rollout.current and site.latest
            if abs(wall - (site.heard_at or 0)) < IN_TOUCH_S
        ]
        if not (canary and sites and self._settings.gate.canary_s):
            self._issue(release, wall)
            return
        taught = release.merged.sites if release.merged else ()
        site = max(sites, key=functools.partial(_fitness_as_canary, taught))
        self.rollout.canary = Canary(site.number, release.number)
        self._asked_at = self._running_at = None
        self._mark(release, Standing.CANARY, f"{site.name} tries it in shadow")
        self._note(wall, Kind.CANARY, release, release.reason)

    def _replace_revoked_canary(self, wall: float) -> None:
        release, canary = self._candidate, self.rollout.canary
        if release and canary and self._fleet.site(canary.site).revoked:
            untried = Duel(self.rollout.current, release.number)
            release.evidence = replace(release.evidence, canary=untried)
            self._try_out(release, wall, canary=True)

    def _judge_canary(self, release: Release, site: Site, wall: float) -> None:
        if site.refused_release == release.number:
            self._reject(release, f"{site.name} cannot run it: {site.problem}", wall)
            return
        if self._asked_at is None:
            self._asked_at = wall
        if self._running_at is None and site.shadow == release.number:
            self._running_at = wall
        tried = release.evidence.canary
        found = gate.compare(release, tried)
        ahead = found.errors_ahead if found else 0
        leaning = found is not None and found.gain + release.allowance < -_LEANING * found.error
        began = self._asked_at if self._running_at is None else self._running_at
        # Wrong labels from one site may do only a little harm, which takes many labels to show.
        tainted = not self.rollout.wary_for and any(each.suspect for each in self._fleet.sites)
        patience = _PATIENCE if leaning or tainted or self._running_at is None else 1
        left_s = patience * self._settings.gate.canary_s - abs(wall - began)
        enough = tried.labelled >= patience * _CANARY_LABELS or (
            tried.seen >= _CANARY_UNLABELLED
            and not (site.credible and site.latest and site.latest.labelled)
        )
        # Waiting for proof costs more than it saves when the serving release is failing anyway.
        enough |= self._running_at is not None and self._watch.failing
        over = left_s <= 0 or ahead >= gate.CLEAR or (enough and not leaning)
        news, self._judged = tried != self._judged, tried
        if (over or news) and (
            objection := self._objection(release, gate.CLEAR if over else _EARLY)
        ):
            self._reject(release, f"with the canary at {site.name}, {objection}", wall)
        elif (
            over
            and tainted
            and (harm := gate.harmed_where_disputed(release, disputed_classes(self._fleet.sites)))
        ):
            self._reject(release, f"with the canary at {site.name}, {harm}", wall)
        elif over and leaning:
            self._reject(release, f"it stayed behind at the canary {site.name}: {found}", wall)
        elif over:
            self._issue(release, wall)
        else:
            self.due_at = wall + left_s

    def _judge_probation(self, wall: float) -> None:
        duel, release = self.rollout.probation, self._fleet.release
        if duel is None or duel.release != release.number:
            return
        found = gate.compare(release, duel)
        if found and found.gain - release.allowance >= _EARLY * found.error:
            harm = f"sites found its {release.metric.title} at {found}"
        else:
            harm = gate.harmed_class(release, duel.reversed) if found and found.gain >= 0 else ""
            harm = harm and f"release {release.number} did harm at sites: {harm}"
        if harm:
            self.rollout.wary_for = _WARY_RELEASES
            self._withdraw(self._history.release(duel.rival), harm, wall)
        elif duel.labelled >= _PROBATION_LABELS or (found and found.errors_ahead <= -_EARLY):
            self.rollout.probation = None

    def _objection(self, release: Release, clear: float) -> str:
        if self._fleet.release.blank:  # it is right by chance, and so always on the first class
            return ""
        sites = self._fleet.joined
        return gate.objection(release, field_error(sites), {s.number: s.name for s in sites}, clear)

    def _reject(self, release: Release, reason: str, wall: float) -> None:
        self._mark(release, Standing.REJECTED, reason)
        self._note(wall, Kind.REJECT, release, reason)
        self._forget_candidate()
        self.rollout.wary_for = _WARY_RELEASES

    def _issue(self, release: Release, wall: float) -> None:
        rollout, before = self.rollout, self.rollout.current
        found = gate.compare(release, gate.held_out(release))
        reason = f"{release.metric.title} {found}" if found else "no evidence speaks against it"
        if outdated := release.outdated_samples:
            reason += f"; it has not learnt from {outdated:,} samples of an earlier concept"
        self._forget_candidate()
        self._serve(release, reason, wall)
        if self._settings.gate.rollback and before in rollout.trail:
            rollout.probation = Duel(release.number, before)
        rollout.wary_for = max(0, rollout.wary_for - 1)
        self._note(wall, Kind.ISSUE, release, reason)

    def _withdraw(self, target: Release, reason: str, wall: float) -> None:
        rollout, bad = self.rollout, self._history.release(self.rollout.current)
        self._serve(target, target.reason, wall)
        self._mark(bad, Standing.WITHDRAWN, f"release {target.number} is back, as {reason}")
        rollout.trail = [n for n in rollout.trail if n != bad.number]
        rollout.library = [n for n in rollout.library if n != bad.number]
        rollout.withdrawn = max(rollout.withdrawn, bad.number)
        self._note(wall, Kind.ROLLBACK, target, f"it replaces release {bad.number}, as {reason}")

    def _serve(self, release: Release, reason: str, wall: float) -> None:
        rollout, before = self.rollout, self.rollout.current
        self._drop_candidate(f"release {release.number} replaced the one it was judged against")
        trail = rollout.trail if self._history.release(before).blank else [*rollout.trail, before]
        rollout.trail = [n for n in trail if n != release.number][-_TRAIL:]
        library = [n for n in rollout.library if n != before]
        worth_keeping = (rollout.proven and rollout.outlived) or before in rollout.library
        if worth_keeping and self._settings.retraining.recall:
            room = min(_LIBRARY, _LIBRARY_BYTES // release.offer.packages[0].size_bytes)
            rollout.library = [*library, before][-max(room, 1) :]
        rollout.current, rollout.since, rollout.seen = release.number, wall, self._fleet.seen
        rollout.probation, rollout.outlived, rollout.proven = None, False, False
        self.begin_cycle()
        self._mark(release, Standing.ISSUED, reason)

    def _drop_candidate(self, reason: str) -> None:
        if self._candidate:
            self._mark(self._candidate, Standing.DROPPED, reason)
            self._forget_candidate()

    def _forget_candidate(self) -> None:
        self._candidate, self.rollout.candidate, self.rollout.canary = None, 0, None

    def _mark(self, release: Release, standing: Standing, reason: str) -> None:
        release.standing, release.reason = standing, reason
        self._history.save_release(release)

    def _note(self, wall: float, kind: Kind, release: Release, reason: str) -> None:
        self._store.journal.note(Entry(wall, kind, release.number, reason))


def _fitness_as_canary(taught: tuple[int, ...], site: Site) -> tuple[int, ...]:
    assert site.latest is not None
    to_gain = site.latest.wrong if site.number in taught else -1
    return site.credible, to_gain, site.latest.labelled, site.seen
