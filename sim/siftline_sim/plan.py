"""A run's data: who starts with what, who sees what and when, and which labels are wrong.

All of it follows from the seed and the data, never from the selector or the budget, so the arms of
a comparison get the same split.
"""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from siftline_central.training.own_data import image_size
from siftline_common.config import suggest
from siftline_common.errors import InputError
from siftline_common.samples.cells import list_names
from siftline_common.samples.labels import respelled
from siftline_common.samples.readers import Data, Dataset, class_names, read_data
from siftline_common.schema import Array, in_time_order
from siftline_sim import drifts
from siftline_sim.drifts import Drift
from siftline_sim.scenario import COORDINATOR, EVERY_SITE, Scenario

_DEFAULT_SITES = 4
_MAX_SITES = 1000
_SHIFTS, _STREAM, _TEST = 1, 2, 3  # with the seed, these name the generators that drifts draw from


@dataclass(frozen=True)
class Plan:
    """`stream.labels` are true. `given` are the labels that the fleet is told, noise included."""

    initial: Dataset
    stream: Dataset
    given: Array
    site_of: Array  # for each sample of the stream, a position in `names`
    names: list[str]
    drifts: tuple[Drift, ...] = ()  # each with its classes named
    changes: list[tuple[float, str]] = field(default_factory=list)  # seconds, and plain words


def read_scenario_data(scenario: Scenario) -> Data:
    label = scenario.label or None
    data = read_data(
        Path(scenario.data),
        label=label,
        site_column=scenario.site_column or None,
        ignore=scenario.ignore,
        image_size=image_size(scenario),
    )
    if data.train.sites is not None and (scenario.sites or scenario.skew):
        data.notes.append("the data names its sites, so --sites and --skew do not apply")
    if not scenario.test:
        return data
    other = read_data(Path(scenario.test), label=label, layout=data.train.layout)
    test = other.test or other.train
    if not any(test.labels):
        raise InputError(f"{scenario.test}: the test data has no labels")
    classes = class_names(data.train.labels)
    if untaught := sorted(set(filter(None, respelled(test.labels, classes))) - set(classes)):
        other.notes.append(f"these classes have test samples only: {list_names(untaught)}")
    return Data(data.train, test, data.skipped + other.skipped, data.notes + other.notes)


def make_plan(data: Dataset, scenario: Scenario) -> Plan:
    shuffling, splitting, noise = np.random.default_rng(scenario.seed).spawn(3)
    if not in_time_order(data.layout):
        data = data.take(shuffling.permutation(len(data)))
    planned = drifts.for_data(scenario.drifts, data.labels, scenario.duration_s)
    new = drifts.new_classes(planned)
    labelled = np.flatnonzero(data.labels.astype(bool) & ~drifts.among(data.labels, new))
    if data.sites is not None and scenario.private:
        # The coordinator cannot begin with a private site's samples, unless there are no others.
        private = {name for name in set(data.sites.tolist()) if scenario.is_private(name)}
        shared = labelled[~drifts.among(data.sites[labelled], private)]
        labelled = shared if len(shared) else labelled
    count = scenario.initial or max(2, min(1000, len(labelled) // 5))
    if count > len(labelled) or count >= len(data):
        raise InputError(
            f"--initial {count} leaves no stream: the data has {len(labelled):,} labelled samples"
        )
    is_initial = np.zeros(len(data), bool)
    is_initial[labelled[:count]] = True
    given = _noisy(data.labels, scenario.label_noise, new, noise)
    initial = dataclasses.replace(data, labels=given).take(is_initial)
    if len(class_names(initial.labels)) < 2:
        raise InputError(f"the first {count} samples are all of one class; raise --initial")
    stream = data.take(~is_initial)
    site_of, names = _assign_sites(stream, scenario, splitting)
    for fault in scenario.faults:
        if fault.site not in ("", COORDINATOR, *names):
            hint = suggest(fault.site, [COORDINATOR, *names])
            raise InputError(f"a fault names the unknown site {fault.site!r}; {hint}")
    for name in set(scenario.private) - {EVERY_SITE, *names}:
        raise InputError(
            f"--private: there is no site {name!r}; {suggest(name, [EVERY_SITE, *names])}"
        )
    plan = Plan(initial, stream, given[~is_initial], site_of, names, planned)
    return _with_drifts(plan, scenario) if planned else plan


def final_test(test: Dataset, scenario: Scenario, plan: Plan) -> Dataset:
    """The test data under the conditions at the stream's end."""
    if not plan.drifts:
        return test
    rng = np.random.default_rng([scenario.seed, _TEST])
    sites = np.array(plan.names, object)[rng.choice(plan.site_of, len(test))]
    if test.sites is not None:
        sites = np.where(drifts.among(test.sites, set(plan.names)), test.sites, sites)
    times_s = np.full(len(test), drifts.stream_times_s(len(plan.stream), scenario.duration_s)[-1])
    occurs = drifts.occurring(plan.drifts, test.labels, sites, times_s, rng.random(len(test)))
    usual, seed = plan.initial.inputs, (scenario.seed, _SHIFTS)
    test, _ = drifts.drifted(plan.drifts, test, test.labels, sites, times_s, usual=usual, seed=seed)
    return test.take(occurs)


def _with_drifts(plan: Plan, scenario: Scenario) -> Plan:
    for drift in plan.drifts:
        if drift.site not in ("", *plan.names):
            hint = suggest(drift.site, plan.names)
            raise InputError(f"a drift names the unknown site {drift.site!r}; {hint}")
    sites, duration_s = np.array(plan.names, object)[plan.site_of], scenario.duration_s
    draws = np.random.default_rng([scenario.seed, _STREAM]).random(len(sites))
    rows = drifts.streamed_rows(plan.drifts, plan.stream.labels, sites, duration_s, draws)
    if len(rows) == 0:
        raise InputError("only samples of a new class are left for the stream; lower --initial")
    stream, given = drifts.drifted(
        plan.drifts,
        plan.stream.take(rows),
        plan.given[rows],
        sites[rows],
        drifts.stream_times_s(len(rows), duration_s),
        usual=plan.initial.inputs,
        seed=(scenario.seed, _SHIFTS),
    )
    changes = sorted(change for drift in plan.drifts for change in drift.changes(duration_s))
    return dataclasses.replace(
        plan, stream=stream, given=given, site_of=plan.site_of[rows], changes=changes
    )


def _noisy(labels: Array, chance: float, new: set[str], rng: np.random.Generator) -> Array:
    """Each label becomes, with this chance, one of the other classes that are not `new`."""
    classes = [name for name in class_names(labels) if name not in new]
    rows = np.flatnonzero(labels)
    rows = rows[rng.random(len(rows)) < chance]
    noisy = labels.copy()
    if len(classes) > 1:
        for row, shift in zip(rows, rng.integers(1, len(classes), len(rows)), strict=True):
            own = row if labels[row] in new else classes.index(labels[row])
            noisy[row] = classes[(own + shift) % len(classes)]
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
