"""Measuring a new release, beside the one that serves, for the gate."""

from collections import Counter

import numpy as np

from siftline_central.store.records import Evidence
from siftline_central.store.samples import INITIAL, Index
from siftline_central.training.material import Material
from siftline_central.training.portions import evenly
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
    given = np.flatnonzero(~taught.index.model_labelled)  # a teacher's labels are not the truth
    taught = taught.take(given[evenly(taught.targets[given], _TAUGHT_SAMPLES, rng)])
    served, answers = choices(serving, measured.inputs), choices(model, measured.inputs)
    index, classes = measured.index, np.array(material.classes, object)

    def on(rows: Array) -> Duel:
        return duel(
            serving, served[rows], model, answers[rows], classes[measured.targets[rows]].tolist()
        )

    fresh = index.releases == serving.number
    pairs = Counter(zip(measured.targets.tolist(), answers.tolist(), strict=True))
    evidence = Evidence(
        older=on(~fresh),
        fresh=on(fresh),
        by_site={site: on(index.sites == site) for site in set(index.sites.tolist()) - {INITIAL}},
        taught=duel(
            serving,
            choices(serving, taught.inputs),
            model,
            choices(model, taught.inputs),
            classes[taught.targets].tolist(),
        ),
        canary=Duel(serving.number, model.number),
        confusion=tuple((*pair, count) for pair, count in sorted(pairs.items())),
    )
    metric, weights = model.conduct.metric, sample_weights(index)
    return metric.measure(material.classes, measured.targets, answers, weights), evidence


def sample_weights(index: Index) -> Array:
    """An audit sample weighs as many as it stands for, and a held-out one as an average audit."""
    weights, audits = 2.0**index.audit_levels, index.sites != INITIAL
    weights[~audits] = weights[audits].mean() if audits.any() else 1
    return np.asarray(weights)
