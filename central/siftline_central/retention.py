"""The retention limit: which samples give way when the store is too full, or they are too old.

Each kind of sample has a sweep through the store, oldest first. A step reads one page of one
sweep, so ingest never waits long.
"""

import math
from collections import Counter
from typing import Annotated, NamedTuple

import msgspec

from siftline_central.store.database import Store
from siftline_central.store.samples import MEASURING, LabelledBy
from siftline_common.config import about, check_quantity
from siftline_common.schema import Layout, sample_bytes
from siftline_common.site_settings import UNLIMITED
from siftline_common.units import parse_duration, parse_size

_ROW_BYTES = 150  # beside a sample's own: its other columns, and its entries in the indexes
_EXAMINED = 2000
_AWAITING = 0.2  # of the limit; new samples must be able to wait for their labels
_RARE = 1000  # samples of a class, or fewer if the classes would so take half of the limit
_SWEEP_AGAIN_S = 86_400.0  # what a sweep has passed over may since have lost its reason to stay
_AGE, _ANY = "age", "any"


class RetentionSettings(msgspec.Struct, frozen=True):
    samples: Annotated[
        int, about("The most samples that the store keeps. Unlabelled ones go first.", ge=1)
    ] = 5_000_000
    size: Annotated[str, about('The most room that they take, or "unlimited".')] = "10GB"
    age: Annotated[str, about('How long a sample is kept, such as "6month".')] = UNLIMITED
    spare: Annotated[
        bool,
        about(
            "Whether these limits spare what people labelled here, the first data, rare classes "
            "and the audit samples that measure."
        ),
    ] = True

    def __post_init__(self) -> None:
        check_quantity(self, "size", parse_size, UNLIMITED)
        check_quantity(self, "age", parse_duration, UNLIMITED)

    def most_samples(self, layout: Layout) -> int:
        size_bytes = math.inf if self.size == UNLIMITED else parse_size(self.size)
        return max(1, int(min(self.samples, size_bytes / (sample_bytes(layout) + _ROW_BYTES))))


class _Row(NamedTuple):
    position: int
    received_at: float
    label: str | None
    labelled_by: str | None
    measuring: bool


class Retention:
    def __init__(self, store: Store, settings: RetentionSettings) -> None:
        self._store = store
        self._spare = settings.spare
        self.most = settings.most_samples(store.identity.layout)
        self._age_s = math.inf if settings.age == UNLIMITED else parse_duration(settings.age)
        self._reached: Counter[str | None] = Counter()  # each sweep's last position
        self._swept_at = -math.inf

    def choose(self, page: int, now: float, wall: float) -> list[int] | None:
        """At most `page` positions to drop now. None if there is nothing more to look at."""
        if now - self._swept_at > _SWEEP_AGAIN_S:
            self._reached, self._swept_at = Counter(), now
        total, labelled, _ = self._store.samples.counts()
        excess = total - self.most
        quotas: dict[str | None, int] = {
            _AGE: page if self._age_s < math.inf else 0,
            None: min(excess, total - labelled - math.ceil(_AWAITING * self.most)),
            LabelledBy.TEACHER: excess,
            LabelledBy.SITE: excess,
            _ANY: 0 if self._spare else excess,
        }
        for sweep, quota in quotas.items():
            if quota > 0 and (rows := self._ahead(sweep, wall)):
                return self._take(sweep, rows, min(quota, page), wall)
        return None

    def _ahead(self, sweep: str | None, wall: float) -> list[_Row]:
        if isinstance(sweep, LabelledBy) and not self._store.samples.label_counts(sweep):
            return []
        rows = []
        for row in self._store.transaction.execute(
            f"SELECT position, received_at, label, labelled_by, ({MEASURING}) IS TRUE "
            "FROM samples WHERE position > ? ORDER BY position LIMIT ?",
            [self._reached[sweep], _EXAMINED],
        ).fetchall():
            # One that a wrong clock has dated in the future must not end the sweep.
            if sweep == _AGE and 0 <= wall - row[1] <= self._age_s:
                break
            rows.append(_Row(*row))
        return rows

    def _take(self, sweep: str | None, rows: list[_Row], quota: int, wall: float) -> list[int]:
        counts: Counter[str | None] = Counter()
        counts.update(self._store.samples.label_counts())
        rare = min(_RARE, self.most // max(1, 2 * len(counts)))
        sparing = sweep != _ANY and (self._spare or sweep != _AGE)
        chosen: list[int] = []
        for row in rows:
            self._reached[sweep] = row.position
            due = row.received_at < wall if sweep == _AGE else sweep in (_ANY, row.labelled_by)
            precious = row.label is not None and (
                row.labelled_by in (LabelledBy.OPERATOR, LabelledBy.INITIAL)
                or row.measuring
                or counts[row.label] <= rare
            )
            if due and not (sparing and precious):
                counts[row.label] -= 1
                chosen.append(row.position)
                if len(chosen) == quota:
                    break
        return chosen
