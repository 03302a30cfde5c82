"""Audit samples in people's queue, and how many of their labels the gate lacks.

Sites draw audit samples blindly, each with a known chance. The centre draws uniformly among the
latest of those, so their weights keep their proportions. One that is drawn stays in the queue until
someone labels, skips or deletes it. So the hard ones cannot drop out unnoticed: each is counted.
Only a draw that nobody has worked on is made afresh, so that it keeps up with the traffic.
"""

import random
from dataclasses import dataclass

from siftline_central.store.database import Store
from siftline_central.store.edits import Mark
from siftline_central.store.guesses import UNMARKED
from siftline_central.store.samples import INITIAL, MEASURING

SHARE = 0.2  # of a page of the queue
DRAWN = 30  # at a time; more would grow stale before they are labelled
WANTED = 100  # with these, the gate sees a loss of about 6 points where releases differ on a tenth
_DRAWN_AMONG = 500
_FRESH_S = 300.0
_RECENT_S = 7 * 86_400.0
_SENT = f"samples INDEXED BY samples_audit WHERE audit_level IS NOT NULL AND site != {INITIAL}"
_EXAMINED = 5000


@dataclass(frozen=True)
class Sight:
    """What the gate has to go by. Only audit samples of the latest week with any count."""

    labelled: int
    lacking: int
    passed_over: int  # drawn, and then skipped or deleted
    waiting: int  # in the queue, or to be drawn next


def draw(store: Store, rng: random.Random, wall: float) -> None:
    if stale := store.edits.drawn_in_vain(until=wall - _FRESH_S):
        with store.transaction:
            store.edits.undraw(stale)
    if (room := DRAWN - len(store.edits.marked(Mark.DRAWN, DRAWN))) and _undrawn(store):
        with store.transaction:
            store.transaction.execute("BEGIN IMMEDIATE")  # so that none is labelled meanwhile
            undrawn = _undrawn(store)
            for position in rng.sample(undrawn, min(room, len(undrawn))):
                store.edits.mark(position, Mark.DRAWN, wall)


def _undrawn(store: Store) -> list[int]:
    rows = store.transaction.execute(
        f"SELECT position FROM (SELECT position, label FROM {_SENT} ORDER BY position DESC "
        f"LIMIT ?) WHERE label IS NULL AND {UNMARKED} LIMIT ?",
        [_EXAMINED, _DRAWN_AMONG],
    )
    return [position for (position,) in rows]


def sight(store: Store) -> Sight:
    database = store.transaction
    latest = database.execute(f"SELECT received_at FROM {_SENT} ORDER BY position DESC LIMIT 1")
    since = (latest.fetchone() or [0])[0] - _RECENT_S
    labelled, first = database.execute(
        "SELECT total(site != ?1 AND received_at >= ?2), "
        "coalesce(max(iif(received_at < ?2, position, 0)), 0) "
        f"FROM samples INDEXED BY samples_truth WHERE {MEASURING}",
        [INITIAL, since],
    ).fetchone()
    (passed_over,) = database.execute(
        "SELECT count(*) FROM marks INDEXED BY marks_audit WHERE audit "
        "AND mark IN ('skipped', 'deleted', 'gone') AND position > ?",
        [first],
    ).fetchone()
    # A site with labels of its own judges releases there, as the canary and in probation.
    reported = sum(s.latest.labelled for s in store.sites.all() if s.latest and s.credible)
    waiting = len(store.edits.marked(Mark.DRAWN, WANTED)) + len(_undrawn(store))
    return Sight(int(labelled), max(0, WANTED - max(int(labelled), reported)), passed_over, waiting)
