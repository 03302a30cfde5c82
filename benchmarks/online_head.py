"""The local head, in the simulator's sites with their links cut.

A site first answers a still stream, whose labels come with the samples. Then one of the simulator's
sudden changes comes, and 200 labels one by one. Accuracy is on samples that the site never had a
label for. Where a data set has a test part, all of the site's traffic is drawn from that.
`recovered_share` is the mean over the cases, none of which counts for more than 1.
"""

import math
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np
from runs import DATA

from siftline_common.metric import Metric
from siftline_common.release.scoring import score
from siftline_common.samples.readers import Dataset
from siftline_sim import drifts
from siftline_sim.engine import deploy
from siftline_sim.plan import make_plan, read_scenario_data
from siftline_sim.scenario import load_scenario
from siftline_sim.virtual import VirtualFleet, VirtualSite

SETS = {
    "mnist": DATA["mnist"],
    "watch": DATA["watch"] | {"initial": 1000},
    "electricity": DATA["electricity"],
    "spam": {"data": "spam.svm.gz", "initial": 1000},
}
CHANGES = (drifts.INPUTS, drifts.CONCEPT)
LABELS, STILL, TESTED, STILL_BATCH = 200, 2000, 2000, 10
LEAST_LOSS = 0.05  # a share of less is mostly noise


def head_figures(folder: Path, *, quick: bool) -> dict:
    print(f"{'':<22} before  changed  with head  recovered  cost when still")
    shares, costs = {}, {}
    for name in SETS:
        seeds = [list(_run(folder, name, seed, quick)) for seed in range(1 if quick else 3)]
        for kind, (before, changed, after, cost) in zip(CHANGES, np.mean(seeds, 0), strict=True):
            case, share = f"{name}, {kind}", "too little lost"
            costs[case] = round(100 * cost, 6)
            if before - changed >= LEAST_LOSS:
                shares[case] = (after - changed) / (before - changed)
                share = f"{shares[case]:.1%}"
            accuracies = f"{before:6.1%}  {changed:7.1%}  {after:9.1%}"
            print(f"{case:<22} {accuracies}  {share:>9}  {costs[case]:+.2f} points", flush=True)
    return {
        "recovered_share": float(np.mean(np.minimum(list(shares.values()), 1))),
        "recovered_share_worst": min(shares.values()),
        "recovered_shares": shares,
        "still_cost_points": max(costs.values()),
    }


def _run(folder: Path, name: str, seed: int, quick: bool) -> Iterator[tuple[float, ...]]:
    options = SETS[name] | {"data": str(folder / SETS[name]["data"]), "seed": seed, "rounds": 0}
    options |= {"sites": len(CHANGES), "agent.local_head": True, "training.flips": False}
    scenario = load_scenario(None, (options | ({"training.steps": 200} if quick else {})).items())
    data, rng = read_scenario_data(scenario), np.random.default_rng(seed)
    train = Dataset(data.train.layout, data.train.inputs, data.train.labels)
    plan = make_plan(train.take(rng.permutation(len(train))), scenario)
    traffic = data.test or plan.stream
    with (
        tempfile.TemporaryDirectory() as scratch,
        closing(VirtualFleet(deploy(Path(scratch), scenario, plan), scenario)) as fleet,
    ):
        for site, kind in zip(fleet.sites, CHANGES, strict=True):
            site.link.cut(math.inf)
            release, order = site.core.model, rng.permutation(len(traffic))
            half = (len(traffic) - LABELS) // 2
            ends = np.cumsum([min(STILL, half), LABELS, min(TESTED, half)])
            still, taught, tested, _ = map(traffic.take, np.split(order, ends))
            cost = _accuracy(release, still) - _feed(site, still, STILL_BATCH)
            before = _accuracy(release, tested)
            taught, tested = (_changed(part, kind, plan.initial, seed) for part in (taught, tested))
            _feed(site, taught, 1)
            after = np.mean(site.predict(tested.inputs, None).labels == tested.labels)
            yield before, _accuracy(release, tested), after, cost


def _accuracy(release, data: Dataset) -> float:
    return score(release, data.inputs, data.labels, Metric("accuracy"))


def _feed(site: VirtualSite, data: Dataset, step: int) -> float:
    """The accuracy of the site's answers, each given before its label was seen."""
    parts = (data.take(slice(i, i + step)) for i in range(0, len(data), step))
    answers = [a for part in parts for a in site.predict(part.inputs, list(part.labels)).labels]
    return float(np.mean(answers == data.labels))


def _changed(data: Dataset, kind: str, initial: Dataset, seed: int) -> Dataset:
    planned = drifts.for_data([drifts.Drift(kind, "0s")], initial.labels, 1)
    places = np.zeros(len(data))
    changed, _ = drifts.drifted(
        planned, data, data.labels, places, places, usual=initial.inputs, seed=[seed]
    )
    return changed
