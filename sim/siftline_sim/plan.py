"""A run's data: who starts with what, who sees what and when, and which labels are wrong.

All of it follows from the seed and the data, never from the selector or the budget, so the arms of
a comparison get the same split.
"""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from siftline_common.config import suggest
from siftline_common.errors import InputError
from siftline_common.samples.readers import Data, Dataset, class_names, read_data
from siftline_common.schema import Array, Table
from siftline_sim.scenario import COORDINATOR, Outage, Restart, Scenario

_DEFAULT_SITES = 4
_MAX_SITES = 1000


@dataclass(frozen=True)
class Plan:
    """`stream.labels` are true. `given` are the labels that the fleet is told, noise included."""

    initial: Dataset
    stream: Dataset
    given: Array
    site_of: Array  # for each sample of the stream, a position in `names`
    names: list[str]


def read_scenario_data(scenario: Scenario) -> Data:
    label = scenario.label or None
    data = read_data(
        Path(scenario.data),
        label=label,
        site_column=scenario.site_column or None,
        ignore=scenario.ignore,
        image_size=scenario.images.size,
    )
    if data.train.sites is not None and (scenario.sites or scenario.skew):
        data.notes.append("the data names its sites, so --sites and --skew do not apply")
    if not scenario.test:
        return data
    other = read_data(Path(scenario.test), label=label, layout=data.train.layout)
    test = other.test or other.train
    if not any(test.labels):
        raise InputError(f"{scenario.test}: the test data has no labels")
    return Data(data.train, test, data.skipped + other.skipped, data.notes + other.notes)


def make_plan(data: Dataset, scenario: Scenario) -> Plan:
    shuffling, splitting, noise = np.random.default_rng(scenario.seed).spawn(3)
    if not isinstance(data.layout, Table):
        data = data.take(shuffling.permutation(len(data)))
    labelled = np.flatnonzero(data.labels)
    count = scenario.initial or max(2, min(1000, len(labelled) // 5))
    if count > len(labelled) or count >= len(data):
        raise InputError(
            f"--initial {count} leaves no stream: the data has {len(labelled):,} labelled samples"
        )
    is_initial = np.zeros(len(data), bool)
    is_initial[labelled[:count]] = True
    given = _noisy(data.labels, scenario.label_noise, noise)
    initial = dataclasses.replace(data, labels=given).take(is_initial)
    if len(class_names(initial.labels)) < 2:
        raise InputError(f"the first {count} samples are all of one class; raise --initial")
    stream = data.take(~is_initial)
    site_of, names = _assign_sites(stream, scenario, splitting)
    faults: list[Outage | Restart] = [*scenario.outages, *scenario.restarts]
    for fault in faults:
        if fault.site not in ("", COORDINATOR, *names):
            hint = suggest(fault.site, [COORDINATOR, *names])
            raise InputError(f"an outage or restart names the unknown site {fault.site!r}; {hint}")
    return Plan(initial, stream, given[~is_initial], site_of, names)


def _noisy(labels: Array, chance: float, rng: np.random.Generator) -> Array:
    """Each label becomes, with this chance, one of the other classes."""
    classes = class_names(labels)
    rows = np.flatnonzero(labels)
    rows = rows[rng.random(len(rows)) < chance]
    noisy = labels.copy()
    if len(classes) > 1:
        for row, shift in zip(rows, rng.integers(1, len(classes), len(rows)), strict=True):
            noisy[row] = classes[(classes.index(labels[row]) + shift) % len(classes)]
    return noisy


def _assign_sites(
    stream: Dataset, scenario: Scenario, rng: np.random.Generator
) -> tuple[Array, list[str]]:
    if stream.sites is not None:
        names, site_of = np.unique(stream.sites, return_inverse=True)
        if len(names) > _MAX_SITES:
            raise InputError(f"the data names {len(names):,} sites; the limit is {_MAX_SITES:,}")
        return site_of, names.tolist()
    count = scenario.sites or _DEFAULT_SITES
    site_of = rng.permutation(len(stream)) % count
    if scenario.skew is not None:
        for name in class_names(stream.labels):
            rows = np.flatnonzero(stream.labels == name)
            site_of[rows] = rng.choice(count, len(rows), p=rng.dirichlet([scenario.skew] * count))
    return site_of, [f"site-{number}" for number in range(1, count + 1)]
