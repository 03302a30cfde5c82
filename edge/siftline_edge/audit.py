"""The audit draw: a uniform sample of a site's traffic, each with a known chance of being sent.

A sample is drawn with chance 2 ** -level. When the queue overflows, each sample in it survives with
chance 1/2 and goes up a level, as does the draw. When the queue runs dry, the draw comes down a
level. Nothing here looks at a sample, so weighting each by 2 ** level gives unbiased estimates.
"""

import math

import numpy as np

from siftline_common.protocol.parcels import Sample
from siftline_common.schema import Array
from siftline_edge.spool import Spool
from siftline_edge.state import SiteState

QUEUE_SAMPLES = 32
_MAX_LEVEL = 40


class Auditor:
    def __init__(self, state: SiteState, spool: Spool, rng: np.random.Generator) -> None:
        self._state = state
        self._spool = spool
        self._rng = rng

    @property
    def _share(self) -> float:
        """The part of what is sent that goes to audit. With labels, reports do most of it."""
        counters = self._state.counters
        mostly_labelled = 2 * counters.labelled > counters.seen
        return self._state.settings.audit_share / (4 if mostly_labelled else 1)

    def draw(self, count: int) -> tuple[Array, int]:
        """Which of `count` samples are drawn, and at what level."""
        ceiling = self._share * self._state.settings.share
        if ceiling < 2.0**-_MAX_LEVEL:
            return np.zeros(count, bool), 0
        level = max(self._state.audit_level, math.ceil(-math.log2(ceiling)))
        self._state.audit_level = level
        return self._rng.random(count) < 2.0**-level, level

    def bound_queue(self) -> None:
        while self._spool.audits > QUEUE_SAMPLES:
            self._spool.thin_audits(self._rng)
            self._state.audit_level = min(self._state.audit_level + 1, _MAX_LEVEL)

    def due(self, places: int, places_each: float) -> list[Sample]:
        """The audit samples for a parcel of `places`: their share, and any that nothing wants.

        An audit sample takes the bytes of `places_each` selected ones.
        """
        earned = int((self._state.audit_credit + self._share * places) / places_each)
        return self._spool.oldest_audits(min(places, max(earned, places - self._spool.ranked)))

    def note_sent(self, audits: int, places: int, places_each: float) -> None:
        credit = self._state.audit_credit + self._share * places - audits * places_each
        self._state.audit_credit = min(max(credit, 0), places_each)
        if not self._spool.audits and (credit >= places_each or not self._spool.ranked):
            self._state.audit_level = max(self._state.audit_level - 1, 0)
