"""Becoming private, and ceasing to be. Only the site's own settings decide it.

The choice is stored, so a start that forgets to repeat it stays private. Nothing that was gathered
on one side of a change can leave on the other.
"""

import logging
import sqlite3

from siftline_edge.settings import AgentSettings
from siftline_edge.state import SiteState

log = logging.getLogger(__name__)
_BOUND_TO_LEAVE = ("spool", "parcels", "sent")
_GATHERED_IN_PRIVATE = ("private_samples", "parcels", "blocks", "block_inputs", "marks")


def follow_setting(database: sqlite3.Connection, state: SiteState, settings: AgentSettings) -> None:
    """Call it before anything else reads the database."""
    state.private_fewest = settings.private_fewest
    if settings.private in (None, state.private):
        return
    state.private = bool(settings.private)
    for table in _BOUND_TO_LEAVE if state.private else _GATHERED_IN_PRIVATE:
        database.execute(f"DELETE FROM {table}")
    state.counters.evicted += state.waiting
    state.waiting, state.private_samples, state.short_of_bytes = 0, 0, False
    state.tallies, state.duels, state.duel_offers = {}, [], 0
    if state.private:
        log.info("this site is now private: no sample will leave it")
    else:
        log.warning("this site is no longer private: new samples may leave it")
