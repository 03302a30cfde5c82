"""Following the coordinator's decisions through a run. Its own log is bounded; this is not."""

from siftline_central.decisions.hindsight import oracle_retrains
from siftline_central.store.database import Store
from siftline_central.store.journal import Entry, Kind
from siftline_sim.results import Decision


class Chronicle:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._entries: list[Entry] = []
        self._last_entry = 0
        self._trained_after: dict[int, int] = {}
        self._rounds = 0  # retrains that were issued or rejected
        self._serving = 1
        self._reached = {1: 0}  # by release, the last round in which it was the one to serve
        self.train_seconds = 0.0

    def read(self) -> None:
        history = self._store.history
        for number in set(history.numbers()).difference(self._trained_after):
            release = history.release(number)
            self._trained_after[number] = release.period
            self.train_seconds += release.train_seconds
        for number, entry in self._store.journal.entries(after=self._last_entry).items():
            self._last_entry = number
            self._entries.append(entry)
            self._rounds += entry.kind in (Kind.ISSUE, Kind.REJECT)
            if entry.kind in (Kind.ISSUE, Kind.RECALL, Kind.ROLLBACK):
                self._serving = entry.release
            self._reached[self._serving] = self._rounds

    def reached(self, release: int) -> tuple[int, int]:
        """The round that a site with this release has come to, and the release."""
        return self._reached.get(release, 0), release

    def count(self, kind: Kind) -> int:
        return sum(entry.kind is kind for entry in self._entries)

    def beside_the_oracle(self, zero_s: float) -> tuple[list[Decision], list[float]]:
        """The log, and the times of the oracle's retrains."""
        periods = self._store.journal.periods()
        best = {each.number: each.at for each in oracle_retrains(periods, self._trained_after)}
        choices = {each.number: "retrain" if each.number in best else "keep" for each in periods}
        return [
            Decision(
                max(0, e.at - zero_s), e.kind.value, e.release, e.reason, choices.get(e.period, "")
            )
            for e in self._entries
        ], [max(0, at - zero_s) for at in best.values()]
