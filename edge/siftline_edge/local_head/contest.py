"""Whether the head measurably beats the release, on samples that it had not learnt from.

Only samples that one of them gets right and the other wrong tell anything. Page's CUSUM weighs
"the head wins three in four of those" against "half". It is capped, so that a long lead is given up
after a few losses.
"""

import math

import msgspec
import numpy as np

from siftline_common.metric import Metric
from siftline_common.schema import Array

_WIN, _LOSS = math.log(0.75 / 0.5), math.log(0.25 / 0.5)
_TAKES_OVER, _GIVES_WAY, _CAP = math.log(20), 0.5, 5.0
_HORIZON = 500  # labels
_ALL_WRONG = 0.9
_LABELLED, _ANSWERED, _HEAD_WRONG, _RELEASE_WRONG = range(4)


class Contest(msgspec.Struct):
    """`counts` has those four rows, by class, and fades over `_HORIZON` labels."""

    evidence: float = 0.0
    leads: bool = False
    counts: list[list[float]] = []
    head_score: float | None = None
    release_score: float | None = None
    doubt: str = ""  # why a head that leads may still not answer

    @property
    def won(self) -> bool:
        return self.leads and not self.doubt

    def note(
        self,
        metric: Metric,
        classes: tuple[str, ...],
        truth: Array,
        head: Array,
        release: Array,
        *,
        mostly_labelled: bool,
    ) -> None:
        """The three arrays hold positions among `classes`, which may have grown since last time."""
        ours, theirs = (metric.right(classes, truth, each) for each in (head, release))
        for won in ours[ours != theirs].tolist():
            self.evidence = min(max(self.evidence + (_WIN if won else _LOSS), 0), _CAP)
            self.leads = self.evidence >= (_GIVES_WAY if self.leads else _TAKES_OVER)

        kinds = truth, release, truth[~ours], truth[~theirs]
        counts = np.array([np.bincount(each, minlength=len(classes)) for each in kinds], float)
        if self.counts:
            kept = (1 - 1 / _HORIZON) ** len(truth)
            counts[:, : len(self.counts[0])] += kept * np.array(self.counts)
        self.counts = counts.tolist()
        self.head_score, self.release_score = (
            metric.score(classes, counts[_LABELLED], counts[row])
            for row in (_HEAD_WRONG, _RELEASE_WRONG)
        )
        self.doubt = ""
        all_wrong = counts[_RELEASE_WRONG].sum() > _ALL_WRONG * counts[_LABELLED].sum()
        if all_wrong and not mostly_labelled:
            self.doubt = "the labels seem to be corrections only, not a fair draw of the traffic"
        elif metric.name != "accuracy" and not _keeps_up(metric, classes, counts):
            self.doubt = f"it is not ahead in {metric.title}"


def _keeps_up(metric: Metric, classes: tuple[str, ...], counts: Array) -> bool:
    """Dropping a rare class wins samples long before a label shows the cost. So the head starts
    one mistake behind on each class that the release answers here."""
    handicap = counts[_ANSWERED].clip(0, 1)
    head, release = (
        metric.score(classes, counts[_LABELLED] + handicap, wrong)
        for wrong in (counts[_HEAD_WRONG] + handicap, counts[_RELEASE_WRONG])
    )
    return (head or 0) > (release or 0)
