"""Measuring a new release, beside the one that serves, for the gate."""

import numpy as np

from siftline_central.store.records import Evidence
from siftline_central.store.samples import INITIAL
from siftline_central.training.material import Material, Part, evenly
from siftline_common.protocol.reports import Duel
from siftline_common.release.runtime import Model
from siftline_common.release.scoring import choices, duel
from siftline_common.schema import Array

_TAUGHT_SAMPLES = 2000


def measure(
    model: Model, serving: Model, material: Material, rng: np.random.Generator
) -> tuple[float | None, Evidence]:
    """The model's score, and the duels. Both run as the bytes that sites get."""
    measured, taught = material.measured, material.taught
    taught = taught.take(evenly(taught.targets, _TAUGHT_SAMPLES, rng))
    served, answers = choices(serving, measured.inputs), choices(model, measured.inputs)
    index = measured.index

    def on(rows: Array) -> Duel:
        return duel(serving, served[rows], model, answers[rows], index.labels[rows].tolist())

    fresh = index.releases == serving.number
    evidence = Evidence(
        older=on(~fresh),
        fresh=on(fresh),
        by_site={site: on(index.sites == site) for site in set(index.sites.tolist()) - {INITIAL}},
        taught=duel(
            serving,
            choices(serving, taught.inputs),
            model,
            choices(model, taught.inputs),
            taught.index.labels.tolist(),
        ),
        canary=Duel(serving.number, model.number),
    )
    return _score(model, measured, answers), evidence


def _score(model: Model, measured: Part, answers: Array) -> float | None:
    """An audit sample weighs as many as it stands for, and a held-out one as an average audit."""
    metric, classes = model.conduct.metric, model.schema.classes
    weights, audits = 2.0**measured.index.audit_levels, measured.index.sites != INITIAL
    weights[~audits] = weights[audits].mean() if audits.any() else 1
    return metric.measure(classes, measured.targets, answers, weights)
