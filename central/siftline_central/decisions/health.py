"""How often each site finds the model wrong, and which sites stand apart in that.

One site's wrong labels look just like drift at that site. So what the fleet as a whole sees is
taken from its median site, and a site far above that is only *suspect*: its samples are trained on
until a release comes to harm.
"""

import math
from collections.abc import Sequence
from statistics import median_low

import numpy as np

from siftline_central.store.records import Merged
from siftline_central.store.sites import Site, Span
from siftline_common.protocol.reports import OTHER, Tally

_RECENT_LABELS = 200
_FEWEST_LABELS = 10
LABELS_LAST_S = 7 * 86_400


def note_labels(site: Site, tally: Tally, merged: Merged | None = None) -> None:
    """Mistakes on classes that only private sites can teach cast no doubt on their labels."""
    labelled, wrong = tally.labelled, tally.wrong
    if site.private:
        truth, answers, counts = tally.confusion()
        shared = ~np.isin(truth, [OTHER, *(merged.private_classes if merged else ())])
        labelled, wrong = int(counts[shared].sum()), int(counts[shared & (truth != answers)].sum())
    kept = (1 - 1 / _RECENT_LABELS) ** labelled
    site.labelled = kept * site.labelled + labelled
    site.wrong = kept * site.wrong + wrong


def forget_labels(site: Site) -> None:
    """They have ceased, and would hold the median to conditions that are long past."""
    site.labelled = site.wrong = site.apart_for = 0


def field_error(sites: Sequence[Site]) -> float:
    sites = [site for site in sites if not site.lopsided]
    if errors := [s.wrong / s.labelled for s in sites if s.labelled >= _FEWEST_LABELS]:
        return median_low(errors)
    return sum(site.wrong for site in sites) / max(1, sum(site.labelled for site in sites))


def disputed_classes(sites: Sequence[Site]) -> list[int]:
    """Those that a suspect site finds mostly wrong. Wrong labels would do their harm there."""
    disputed = set()
    for tally in (site.latest for site in sites if site.suspect and site.latest):
        truth, answers, counts = tally.confusion()
        leads = np.bincount(truth, np.where(truth == answers, -counts, counts))
        disputed |= set(np.flatnonzero(leads > 0).tolist())
    return sorted(disputed)


def examine(site: Site, usual_error: float, after: int, until: int) -> None:
    """The samples that came in this period have positions above `after`, and at most `until`."""
    expected = usual_error * site.labelled
    margin = max(expected + 0.03 * site.labelled, 4 * math.sqrt(expected + 1))
    apart = site.wrong > expected + margin and not site.lopsided
    if not site.apart_for:
        site.apart_after = after
    site.apart_for = site.apart_for + 1 if apart else 0
    if site.suspect:
        site.suspect_span = Span(site.number, site.apart_after, until)
