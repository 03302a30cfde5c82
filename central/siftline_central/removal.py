"""Taking samples out of the store, for an operator or for the retention limit, a page in each step.

SQLite overwrites what is deleted with zeros. Until `scrub` has had its turn, copies remain in its
write-ahead log, as features in the backbone's cache, and in the gaps of pages from which a row was
once moved. Only rewriting the whole file clears those gaps.
"""

import json
import logging
import math
import sqlite3
from collections import deque
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from siftline_central.exchange.contents import note_deleted
from siftline_central.fleet import Fleet
from siftline_central.forgetting import NameSweep
from siftline_central.logbook import moment
from siftline_central.retention import Retention, RetentionSettings
from siftline_central.store.caches import discard_features
from siftline_central.store.commands import Delete, Outcome
from siftline_central.store.database import Store
from siftline_central.store.samples import INITIAL, LabelledBy
from siftline_common.config import suggest
from siftline_common.errors import InputError
from siftline_common.schema import Array, sample_bytes
from siftline_common.site_settings import UNLIMITED

log = logging.getLogger(__name__)
INITIAL_NAME = "initial"  # stands for the site of what `init` and `import` were given
_NAME = "removal"
_PAGE_SAMPLES, _PAGE_BYTES = 5000, 8_000_000
_CHECK_S, _STEP_S, _SCRUB_AGAIN_S = 5.0, 0.1, 1.0
_SCRUB_AGED_S = 86_400.0  # samples age all the time, and the cache is dear to fill again
_QUICK_REWRITE_BYTES = 100_000_000  # ingest waits meanwhile
_KINDS = {None: "unlabelled", LabelledBy.TEACHER: "model_labelled"}


class Ledger(msgspec.Struct):
    """The limits are those of the last coordinator that ran."""

    most_samples: int = 0
    age: str = UNLIMITED
    spare: bool = True
    dropped: dict[str, int] = {}
    dropped_at: float | None = None
    deleted: int = 0
    unscrubbed: bool = False
    scrubbed_at: float = 0
    fragments: bool = False  # of deleted samples, which may lie in the gaps of pages
    thorough: bool = False  # the file is to be rewritten, whatever its size

    @classmethod
    def of(cls, store: Store) -> "Ledger":
        saved = store.journal.memory(_NAME)
        return msgspec.msgpack.decode(saved, type=cls) if saved else cls()


@dataclass
class _Deletion:
    command: int  # or 0, if it only tidies up after samples that have aged
    positions: Array  # that are still to go
    count: int = 0
    names: NameSweep | None = None
    done: bool = False  # it is answered in the step after, so that the scrub comes first


def site_number(store: Store, name: str) -> int:
    numbers = {INITIAL_NAME: INITIAL} | {site.name: site.number for site in store.sites.all()}
    if name not in numbers:
        raise InputError(f"there is no site {name!r}; {suggest(name, list(numbers))}")
    return numbers[name]


class Removal:
    """Unless it is `deciding`, no limit is applied."""

    def __init__(
        self, store: Store, settings: RetentionSettings, fleet: Fleet, *, deciding: bool
    ) -> None:
        self._store = store
        self._settings = settings
        self._fleet = fleet
        self._retention = Retention(store, settings) if deciding else None
        self._page = min(_PAGE_SAMPLES, 1 + _PAGE_BYTES // sample_bytes(store.identity.layout))
        self._ledger, self._saved = Ledger.of(store), Ledger.of(store)
        if self._retention:
            self._ledger.most_samples = self._retention.most
            self._ledger.age, self._ledger.spare = settings.age, settings.spare
        self._deletions: deque[_Deletion] = deque()
        self._check_at = self._scrub_at = -math.inf
        self._rewrite_tried = False
        self.wake_at = math.inf

    def ask(self, number: int, command: Delete) -> None:
        positions = np.array([p for p in command.positions if 0 < p < 2**63], np.int64)
        if command.site:
            site = site_number(self._store, command.site)
            positions = np.concatenate([positions, self._store.samples.from_site(site)])
            self._store.updates.drop(site)
            # Half a parcel holds samples too, and a site that is gone never completes it.
            query = "DELETE FROM pieces WHERE site = ? AND data IS NOT NULL"
            self._store.transaction.execute(query, [site])
        self._ledger.thorough |= command.thorough
        self._deletions.append(_Deletion(number, np.unique(positions)))

    def scrub(self, now: float, wall: float, *, working: bool) -> None:
        """Call it outside a transaction. A job that is `working` may yet cache what it has read."""
        if not self._ledger.unscrubbed or now < self._scrub_at:
            return
        self._scrub_at, database = now + _SCRUB_AGAIN_S, self._store.transaction
        if self._ledger.fragments and not self._rewrite_tried:
            self._rewrite()
        (wait_ms,) = database.execute("PRAGMA busy_timeout").fetchone()
        database.execute("PRAGMA busy_timeout = 50")  # a reader must not hold up ingest
        blocked = database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
        database.execute(f"PRAGMA busy_timeout = {wait_ms}")
        if not working:
            discard_features(self._store.folder)
        if not (blocked or working):
            self._ledger.unscrubbed, self._ledger.scrubbed_at = False, wall

    def _rewrite(self) -> None:
        database, ledger = self._store.transaction, self._ledger
        query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        try:
            if ledger.thorough or database.execute(query).fetchone()[0] <= _QUICK_REWRITE_BYTES:
                database.execute("VACUUM")
                ledger.fragments = False
        except sqlite3.OperationalError as error:  # it needs room for two more copies
            log.error("the store could not be rewritten after a deletion: %s", error)
        ledger.thorough, self._rewrite_tried = False, True

    def poll(self, now: float, wall: float) -> None:
        self.wake_at, ledger = math.inf, self._ledger
        while self._deletions and self._deletions[0].done:
            done = self._deletions.popleft()
            self._store.commands.finish(done.command, Outcome(count=done.count))
        if self._deletions:
            self._delete(self._deletions[0])
            self.wake_at = now + _STEP_S
        elif self._retention and now >= self._check_at:
            chosen = self._retention.choose(self._page, now, wall)
            if chosen is None:
                self._check_at = now + _CHECK_S
            else:
                self._drop(chosen, wall)
                self.wake_at = now + _STEP_S
        aged = ledger.age != UNLIMITED and (ledger.dropped_at or 0) > ledger.scrubbed_at
        if aged and not ledger.unscrubbed and wall - ledger.scrubbed_at > _SCRUB_AGED_S:
            self._deletions.append(_Deletion(0, np.zeros(0, np.int64)))
            self.wake_at = now + _STEP_S
        if ledger != self._saved:
            self._store.journal.remember(_NAME, msgspec.msgpack.encode(ledger))
            self._saved = Ledger.of(self._store)

    def _delete(self, deletion: _Deletion) -> None:
        page, deletion.positions = np.split(deletion.positions, [self._page])
        note_deleted(self._store, page.tolist())
        count = sum(self._remove(page.tolist()).values())
        deletion.count += count
        self._ledger.deleted += count
        if not len(deletion.positions):
            deletion.names = deletion.names or NameSweep(self._store, self._page)
            deletion.done = deletion.names.step()
        self._ledger.unscrubbed = self._ledger.fragments = True
        self._rewrite_tried = False
        self._scrub_at = -math.inf if deletion.done else math.inf

    def _drop(self, positions: list[int], wall: float) -> None:
        ledger = self._ledger
        for kind, count in self._remove(positions).items():
            if kind not in ledger.dropped:
                name = kind.replace("_", "-")
                log.warning("the store is at its [retention] limit: the oldest %s samples go", name)
            ledger.dropped[kind] = ledger.dropped.get(kind, 0) + count
            ledger.dropped_at = wall

    def _remove(self, positions: list[int]) -> dict[str, int]:
        """How many of each kind there were."""
        kinds: dict[str, int] = {}
        for number, by, count in self._store.transaction.execute(
            "SELECT site, labelled_by, count(*) FROM json_each(?) CROSS JOIN samples "
            "ON position = value GROUP BY 1, 2",
            [json.dumps(positions)],
        ).fetchall():
            kind = _KINDS.get(by, "labelled")
            kinds[kind] = kinds.get(kind, 0) + count
            if number != INITIAL:
                site = self._fleet.site(number)
                site.samples -= count
                self._fleet.touch(site)
        if kinds:
            self._store.samples.remove(positions)
        return kinds


def retention_status(store: Store) -> dict[str, Any]:
    ledger, stored = Ledger.of(store), store.samples.counts()[0]
    dropped = {kind: ledger.dropped.get(kind, 0) for kind in (*_KINDS.values(), "labelled")}
    parts = []
    if most := ledger.most_samples:
        parts.append(f"{stored / most:.0%} of the limit of {most:,} samples")
    if ledger.age != UNLIMITED:
        parts.append(f"samples are kept for {ledger.age}")
    if ledger.spare and (ledger.age != UNLIMITED or stored > most > 0):
        parts.append("people's labels, rare classes and measuring samples are spared")
    if counts := [f"{n:,} {kind.replace('_', '-')}" for kind, n in dropped.items() if n]:
        parts.append(f"dropped so far: {', '.join(counts)}")
    if ledger.deleted:
        parts.append(f"{ledger.deleted:,} deleted on request")
    return {
        "most_samples": most or None,
        "dropped": dropped,
        "dropped_at": moment(ledger.dropped_at),
        "deleted": ledger.deleted,
        "summary": "; ".join(parts),
    }
