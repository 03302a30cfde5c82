"""Judging a rival against the serving release, on samples that both have answered.

Evidence is scarce, so the gate asks whether a release is clearly worse, never for proof that it is
better. Only the samples on which the two differ tell anything, and they set the standard error.

Old evidence may no longer be like the traffic, and must not veto a model that has moved on with it.
So a rival has *leeway* there: it may give up as much on old samples as the serving release has
already lost in the field.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from siftline_central.store.records import Release
from siftline_common.protocol.reports import BOTH_WRONG, ONLY_RIVAL, ONLY_SERVING, Duel
from siftline_common.schema import Array

CLEAR = 2.0  # standard errors
_CLEAR_FOR_A_CLASS = 2.5
_CLASS_HARM = 0.3  # of its samples, and half of its recall; classes trade less than that anyway
_SITE_HARM = 0.05
_TAUGHT_HARM = 0.5


@dataclass(frozen=True)
class Comparison:
    labelled: float
    serving: float
    rival: float
    error: float

    @property
    def gain(self) -> float:
        return self.rival - self.serving

    @property
    def errors_ahead(self) -> float:
        return self.gain / self.error

    def __str__(self) -> str:
        return f"{self.rival:.1%} against {self.serving:.1%} on {self.labelled:,.0f} samples"


def compare(release: Release, outcomes: Duel | Array) -> Comparison | None:
    """By the release's metric. None if these samples cannot tell."""
    metric, classes = release.metric, release.classes
    table = outcomes.table(len(classes)) if isinstance(outcomes, Duel) else outcomes
    labelled = table.sum(axis=1)
    wrong = [table[:, BOTH_WRONG] + table[:, other] for other in (ONLY_RIVAL, ONLY_SERVING)]
    serving, rival = (metric.score(classes, labelled, each) for each in wrong)
    if serving is None or rival is None:
        return None
    weights = metric.weights(classes, labelled) + np.maximum(
        *(metric.false_alarm_weights(classes, labelled, each) for each in wrong)
    )
    differed = table[:, ONLY_RIVAL] + table[:, ONLY_SERVING]
    # One more difference is assumed, or a few samples that all agree would seem to prove something.
    one_more = max(weights[differed > 0].max(initial=0), weights[weights > 0].min())
    error = math.sqrt(differed @ weights**2 + one_more**2)
    return Comparison(float(labelled.sum()), serving, rival, error)


def held_out(release: Release) -> Duel:
    evidence = release.evidence
    return evidence.older + evidence.fresh + evidence.canary


def hoped_gain(release: Release) -> float:
    """The gain on recent samples plus a standard error: large while there is little evidence."""
    found = compare(release, release.evidence.fresh)
    return found.gain + found.error if found else 1.0


def objection(
    release: Release, field_error: float, site_names: Mapping[int, str], clear: float = CLEAR
) -> str:
    """Why `release` must not serve, or nothing. `field_error` is the serving one's, at sites.

    Only the sites in `site_names` may object for themselves.
    """
    return next(_objections(release, field_error, site_names, clear), "")


def harmed_class(release: Release, outcomes: Duel, spare_mistakes: float = 0) -> str:
    table = outcomes.table(len(release.classes))
    labelled, lost, won = table.sum(axis=1), table[:, ONLY_SERVING], table[:, ONLY_RIVAL]
    right = labelled - table[:, BOTH_WRONG] - won
    least = np.maximum.reduce(
        [_CLEAR_FOR_A_CLASS * np.sqrt(lost + won), _CLASS_HARM * labelled, right / 2]
    )
    for k in np.flatnonzero(lost - won - spare_mistakes > least):
        return (
            f"it gets {right[k] - lost[k] + won[k]} of {labelled[k]} samples of "
            f"“{release.classes[k]}” right, against {right[k]}"
        )
    return ""


def harmed_where_disputed(release: Release, classes: list[int]) -> str:
    """A small loss on a few classes drowns in the whole, unless one knows where to look."""
    classes = [k for k in classes if k < len(release.classes)]
    table = held_out(release).table(len(release.classes))[classes]
    lost, won = table[:, ONLY_SERVING].sum(), table[:, ONLY_RIVAL].sum()
    if lost - won <= CLEAR * math.sqrt(lost + won + 1):
        return ""
    return f"it loses {lost} samples and wins {won} in the classes that a suspect site disputes"


def _objections(
    release: Release, field_error: float, site_names: Mapping[int, str], clear: float
) -> Iterator[str]:
    evidence, title = release.evidence, release.metric.title
    older = evidence.older.table(len(release.classes))
    older_wrong = older[:, BOTH_WRONG].sum() + older[:, ONLY_RIVAL].sum()
    spare_mistakes = max(0.0, field_error * older.sum() - older_wrong)
    leeway = spare_mistakes / max(1, held_out(release).labelled)

    for outcomes, spare in ((evidence.fresh + evidence.canary, 0), (held_out(release), leeway)):
        found = compare(release, outcomes)
        if found and found.gain + spare + release.allowance < -clear * found.error:
            yield f"its {title} is clearly worse: {found}"
    most_loss = release.tuned.most_loss if release.tuned else None
    found = compare(release, evidence.older + evidence.fresh)
    if most_loss is not None and found and -found.gain - leeway > most_loss:
        yield f"it gives up more {title} than tuning.max_loss allows: {found}"
    if harm := (
        harmed_class(release, evidence.fresh + evidence.canary)
        or harmed_class(release, held_out(release), spare_mistakes / 2)
    ):
        yield harm
    # Many sites give many chances of a fluke.
    surely = NormalDist().inv_cdf(1 - NormalDist().cdf(-clear) / max(1, len(evidence.by_site)))
    spare = leeway + release.allowance
    for site, outcomes in evidence.by_site.items():
        found = compare(release, outcomes) if site in site_names else None
        if found and -found.gain - spare > max(surely * found.error, _SITE_HARM):
            yield f"its {title} is clearly worse at {site_names[site]}: {found}"
    taught = evidence.taught.table(len(release.classes))
    lost = taught[:, ONLY_SERVING] - taught[:, ONLY_RIVAL]
    for k in np.flatnonzero(lost > np.maximum(_TAUGHT_HARM * taught.sum(axis=1), 4)):
        yield f"it has unlearnt most of the training samples of “{release.classes[k]}”"
