"""Staleness from reports: the mistakes that a fresh model would have saved in a period.

It is query-aware, as in CARA: an error counts by how many queries fall near it. Two samples are
near if one site gave both the same answer. So each labelled sample stands for the queries of its
cell, and labelling only what the model flags does not skew the figure. Queries that no label
speaks for get the release's recent loss, scaled by how the model's own doubt has moved since.

What a fresh model would lose is taken from what recent releases lost while they were young. To
that comes what the labels stored since would teach, even where nothing drifts.

Where some periods are simply harder than others, that figure is mostly noise. Duels are not: a new
release against the one that it replaced shows what the retrain gained, and so how fast models wear.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median_low

import msgspec
import numpy as np

from siftline_central.decisions.fidelity import LEARNING_CURVE
from siftline_central.decisions.gate import CLEAR, compare
from siftline_central.store.records import Release
from siftline_common.protocol.reports import CONFIDENCE_BINS, OTHER, Duel, Tally
from siftline_common.schema import MAX_CLASSES, Array

_YOUNG_PERIODS = 2
_REMEMBERED_RELEASES = 7
_FAILING = 0.05
_SURE = 3.0  # standard errors; several rivals are tried in every period
_MOST_LOSS = 2.0  # above 1, as a rare class weighs more in the few periods that have it
_TRUSTED_LABELS = 5  # with this many, a cell's own labels speak for half of its queries
_PRIOR_LABELS, _RECENT_LABELS, _SHARE_LABELS, _DUEL_LABELS = 20, 200, 20_000, 100


@dataclass(frozen=True)
class Reading:
    seen: int
    labelled: int
    loss: float
    fresh: float  # what a fresh release would lose
    staleness: float
    rivals: dict[int, float]
    wear: float
    returning: bool
    failing: bool  # the release loses far more than a fresh one would


class Gauge(msgspec.Struct):
    """All but the three lists are of the serving release."""

    shares: list[float] = []  # labels of late, by class
    young: list[float] = []
    wear: list[float] = []  # what recent retrains gained, for each period of their base's age
    release: int = 0
    age: int = 0
    base_age: int = 0  # 0 unless it replaced its own base, which had worn and not failed
    failing: bool = False
    returning: bool = False
    seen: float = 0
    mistakes: float = 0
    labelled_young: float = 0
    level: float = 0  # the loss on recent labels,
    doubt: float = 0  # the model's doubt at their time,
    weight: float = 0  # and how many they were
    duels: dict[int, list[list[float]]] = {}

    def read(
        self, release: Release, tallies: Sequence[Tally], duels: Sequence[Duel], growth: float
    ) -> Reading:
        """One tally for each site. `growth` is the store's labels over those at its training."""
        total = sum(tallies, Tally(release.number))
        doubt = _doubt(total) if total.seen else self.doubt
        if release.number != self.release:
            self._begin(release, doubt)
        measured, covered = self._measure(release, tallies)
        if measured is not None and not total.lopsided:
            kept = self.weight * (1 - 1 / _RECENT_LABELS) ** total.labelled
            self.weight = kept + total.labelled
            self.level += (measured - self.level) * total.labelled / self.weight
            self.doubt += (doubt - self.doubt) * total.labelled / self.weight
        expected = min(1.0, self.level * doubt / self.doubt) if self.doubt else self.level
        loss = expected if measured is None else covered * measured + (1 - covered) * expected
        loss = min(max(loss, 0.0), _MOST_LOSS)

        fresh = self._fresh_loss()
        teachable = min(loss, fresh) * (1 - max(growth, 1) ** -LEARNING_CURVE)
        staleness = total.seen * (loss - fresh + teachable)
        self.failing = loss > 2 * fresh + _FAILING
        self._grow_older(total, loss)
        self.returning = not self.returning and any(self._catches_up(release, d) for d in duels)
        gains = self._sure_gains(release, duels)
        self._note_gain(release, duels)
        return Reading(
            total.seen,
            total.labelled,
            loss,
            fresh,
            staleness,
            {rival: staleness - total.seen * gain for rival, gain in gains.items()},
            wear=total.seen * max(0, median_low(self.wear)) if self.wear[1:] else 0,
            returning=self.returning,
            failing=self.failing,
        )

    @property
    def _usual(self) -> float:
        """The lower quartile, or a few retrains that came too early would make failure the norm."""
        return sorted(self.young)[len(self.young) // 4]

    def _begin(self, release: Release, doubt: float) -> None:
        if not self.young:
            count = release.scored_on
            guess = doubt if release.score is None else 1 - release.score
            self.young = [(guess * count + doubt) / (count + 1)]
        if len(self.shares) != len(release.classes):  # a new class would seem ever so rare
            self.shares = []
        self.base_age = self.age if release.base == self.release and not self.failing else 0
        self.release, self.age, self.duels = release.number, 0, {}
        self.seen = self.mistakes = self.labelled_young = 0
        self.level, self.doubt, self.weight = self._usual, doubt, _PRIOR_LABELS

    def _fresh_loss(self) -> float:
        """The release's own mean, so that a still stream costs nothing, unless that is too high."""
        usual = self._usual
        if not self.seen:
            return usual
        error = math.sqrt(usual / max(self.labelled_young, _RECENT_LABELS))
        return min(self.mistakes / self.seen, usual + error)

    def _grow_older(self, total: Tally, loss: float) -> None:
        self.seen += total.seen
        self.mistakes += total.seen * loss
        self.age += bool(total.seen)
        if total.seen and self.age <= _YOUNG_PERIODS:
            self.labelled_young += total.labelled
            earlier = self.young if self.age == 1 else self.young[:-1]
            self.young = [*earlier, self.mistakes / self.seen][-_REMEMBERED_RELEASES:]

    def _note_gain(self, release: Release, duels: Sequence[Duel]) -> None:
        for each in duels:
            if self.base_age and each.rival == release.base and (found := compare(release, each)):
                self.wear = [*self.wear, -found.gain / self.base_age][-_REMEMBERED_RELEASES:]
                self.base_age = 0

    def _measure(self, release: Release, tallies: Sequence[Tally]) -> tuple[float | None, float]:
        """The loss on the queries that labels speak for, and their share of all queries."""
        metric, classes = release.metric, release.classes
        labelled, wrong, covered = np.zeros(OTHER + 1), np.zeros(OTHER + 1), 0.0
        for tally in tallies:
            truth, answers, counts = tally.confusion()
            checked = np.bincount(answers, counts, OTHER + 1)
            queries = np.maximum(_padded(tally.predicted), checked)
            unchecked = 1 - checked / np.maximum(queries, 1)
            trust = checked / (checked + _TRUSTED_LABELS * unchecked + 1e-9)
            covered += float(_padded(tally.predicted) @ trust)
            counts = counts * queries[answers] / np.maximum(checked[answers], 1)
            ours = metric.by_class(classes, truth, answers, counts)
            labelled, wrong = labelled + _padded(ours[0]), wrong + _padded(ours[1])
        if not labelled.any():
            return None, 0
        known, count = slice(len(classes)), sum(tally.labelled for tally in tallies)
        shares = _padded(self.shares) * (1 - 1 / _SHARE_LABELS) ** count
        shares = (shares + labelled * count / labelled.sum())[known]
        self.shares = shares.tolist()
        score = metric.score(classes, labelled[known], wrong[known], shares / (shares.sum() or 1))
        unknown = wrong[len(classes) :].sum() / labelled.sum()
        loss = 1 - (1 if score is None else score) * (1 - unknown)
        return float(loss), covered / max(1, sum(tally.seen for tally in tallies))

    def _catches_up(self, release: Release, duel: Duel) -> bool:
        """Whether a rival that was clearly behind has clearly gained ground."""
        before = (
            compare(release, np.array(self.duels[duel.rival])) if duel.rival in self.duels else None
        )
        if not before or before.errors_ahead > -_SURE or not (now := compare(release, duel)):
            return False
        return now.gain - before.gain > CLEAR * math.hypot(now.error, before.error)

    def _sure_gains(self, release: Release, duels: Sequence[Duel]) -> dict[int, float]:
        """What each rival gains if that is clear, and else the least that it may.

        A period with few labels borrows from those before it, unless it is clear by itself.
        """
        gains = {}
        for each in duels:
            table = each.table(len(release.classes)).astype(float)
            found = compare(release, table)
            if each.rival in self.duels and not (found and found.errors_ahead >= _SURE):
                table += np.array(self.duels[each.rival]) * max(0, 1 - each.labelled / _DUEL_LABELS)
                found = compare(release, table)
            self.duels[each.rival] = table.tolist()
            if found:
                doubt = 0 if found.errors_ahead >= _SURE else _SURE * found.error
                gains[each.rival] = found.gain - doubt
        return gains


def _doubt(tally: Tally) -> float:
    centres = (np.arange(len(tally.confidence)) + 0.5) / CONFIDENCE_BINS
    return float((1 - centres) @ tally.confidence / max(1, sum(tally.confidence)))


def _padded(counts: Sequence[float] | Array) -> Array:
    return np.pad(np.array(counts, float), (0, MAX_CLASSES + 1 - len(counts)))
