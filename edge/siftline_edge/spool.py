"""The spool: a bounded, durable buffer that keeps the most valuable samples.

Audit samples wait in the same table, in a queue of their own that ignores scores.
"""

import itertools
import math
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing

import numpy as np

from siftline_common.protocol.parcels import Sample
from siftline_common.schema import Array
from siftline_edge.state import Counters

_SAMPLE = "id, raw, label, audit_level"
_RANKED = "FROM spool WHERE audit_level IS NULL"
_BEST_FIRST = "ORDER BY score DESC, id"
_WORST_FIRST = "ORDER BY score, id DESC"


class Spool:
    """SQLite stores a NaN score as NULL. Only an audit sample stays without a score."""

    def __init__(self, database: sqlite3.Connection, counters: Counters) -> None:
        self._database = database
        self._counters = counters
        self.capacity = math.inf
        self.ranked, self.audits = database.execute(
            "SELECT count(*) - count(audit_level), count(audit_level) FROM spool"
        ).fetchone()

    def __len__(self) -> int:
        return int(self.ranked + self.audits)

    def worth_keeping(self, scores: Array) -> Array:
        """The positions of the scores that would earn a place now."""
        rows = np.flatnonzero(scores > -math.inf)
        room = self.capacity - self.ranked
        if len(rows) <= room:
            return rows
        rows = rows[np.argsort(-scores[rows], kind="stable")]
        # The best take the free places. Then the next best meets the worst that waits, and so on.
        free = max(0, int(room))
        query = f"SELECT score {_RANKED} {_WORST_FIRST} LIMIT -1 OFFSET ?"
        with closing(self._database.execute(query, [free - int(room)])) as worst_first:
            pairs = zip(scores[rows[free:]].tolist(), worst_first, strict=False)
            wins = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] > pair[1][0], pairs))
        return np.sort(rows[: free + wins])

    def add(self, samples: Sequence[Sample], scores: Array, names: Sequence[str | None]) -> None:
        self._database.executemany(
            "INSERT INTO spool VALUES (?, ?, ?, ?, ?, ?)",
            (
                (s.id, name, s.label, score, s.audit_level, s.raw)
                for s, score, name in zip(samples, scores.tolist(), names, strict=True)
            ),
        )
        audits = sum(sample.audit_level is not None for sample in samples)
        self.audits += audits
        self.ranked += len(samples) - audits
        self._counters.spooled += len(samples)
        self._evict()

    def get(self, id_: int) -> Sample | None:
        row = self._database.execute(f"SELECT {_SAMPLE} FROM spool WHERE id = ?", [id_]).fetchone()
        return Sample(*row) if row else None

    def best(self, count: int) -> list[Sample]:
        query = f"SELECT {_SAMPLE} {_RANKED} {_BEST_FIRST} LIMIT ?"
        return list(itertools.starmap(Sample, self._database.execute(query, [count])))

    def oldest_audits(self, count: int) -> list[Sample]:
        query = (
            f"SELECT {_SAMPLE} FROM spool INDEXED BY spool_rank WHERE audit_level >= 0 "
            "ORDER BY id LIMIT ?"
        )
        return list(itertools.starmap(Sample, self._database.execute(query, [count])))

    def pages(self, count: int) -> Iterator[list[Sample]]:
        """Everything, `count` at a time. The spool may change between pages."""
        query = f"SELECT {_SAMPLE} FROM spool WHERE id > ? ORDER BY id LIMIT ?"
        after = -1
        while rows := self._database.execute(query, [after, count]).fetchall():
            yield list(itertools.starmap(Sample, rows))
            after = rows[-1][0]

    def rescore(self, samples: Sequence[Sample], scores: Array) -> None:
        """Store the labels of `samples`, and new scores for them."""
        self._database.executemany(
            "UPDATE spool SET label = ?, score = ? WHERE id = ?",
            ((s.label, score, s.id) for s, score in zip(samples, scores.tolist(), strict=True)),
        )
        self._evict()

    def thin_audits(self, rng: np.random.Generator) -> None:
        """Keep each audit sample with chance 1/2. The others compete on their scores."""
        audits = self.oldest_audits(self.audits)
        kept = (rng.random(len(audits)) < 0.5).tolist()
        self._database.executemany(
            "UPDATE spool SET audit_level = CASE WHEN ? THEN audit_level + 1 END WHERE id = ?",
            zip(kept, (sample.id for sample in audits), strict=True),
        )
        self.ranked += len(audits) - sum(kept)
        self.audits = sum(kept)
        self._evict()

    def remove(self, samples: Sequence[Sample]) -> list[str | None]:
        """Take `samples` out, and return the ids that callers gave them."""
        audits = sum(sample.audit_level is not None for sample in samples)
        self.audits -= audits
        self.ranked -= len(samples) - audits
        query = "DELETE FROM spool WHERE id = ? RETURNING name"
        return [self._database.execute(query, [s.id]).fetchall()[0][0] for s in samples]

    def _evict(self) -> None:
        gone = self._database.execute(f"DELETE {_RANKED} AND score IS NULL").rowcount
        if (excess := self.ranked - gone - self.capacity) > 0:
            query = f"DELETE FROM spool WHERE id IN (SELECT id {_RANKED} {_WORST_FIRST} LIMIT ?)"
            gone += self._database.execute(query, [int(excess)]).rowcount
        self.ranked -= gone
        self._counters.evicted += gone
