"""Noticing two agents that run as one site. Each start of an agent has a nonce, and theirs take
turns in the site's check-ins."""

import logging

from siftline_central.store.sites import Site

log = logging.getLogger(__name__)
_ALONE_S = 7200  # a clone would have checked in by then


class CloneWatch:
    def __init__(self) -> None:
        self._changed_at: dict[int, float] = {}  # by site number

    def suspects(self, site: Site, start: int) -> bool:
        """Take the nonce of a check-in. True if another check-in should be asked for: a broker may
        give every answer to one of the two, which would then be quiet for an hour."""
        wall = site.heard_at or 0
        if start == site.start:
            if abs(wall - self._changed_at.setdefault(site.number, wall)) > _ALONE_S:
                site.alternations = 0
            return False
        was_cloned, self._changed_at[site.number] = site.cloned, wall
        site.alternations = site.alternations + 1 if start == site.earlier_start else 0
        site.earlier_start, site.start, site.serial = site.start, start, 0
        if site.cloned and not was_cloned:
            log.warning("two agents run as %r; give each an invite of its own", site.name)
        return site.alternations > 0 and not site.cloned
