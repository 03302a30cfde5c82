"""Running the arms of a comparison, here or on a Dask cluster."""

import logging
import threading
from collections.abc import Iterator

from msgspec.structs import replace

from siftline_central.tuning.cluster import connect
from siftline_common.samples.readers import Data
from siftline_sim.engine import Progress, simulate
from siftline_sim.fedavg import run_fedavg
from siftline_sim.output import progress_bar
from siftline_sim.plan import make_plan
from siftline_sim.results import Result
from siftline_sim.scenario import Baseline, Scenario

_ONE_AT_A_TIME = threading.Lock()  # torch has one random state for all of a worker's threads


def run_arms(arms: dict[str, Scenario], seeds: int, data: Data) -> dict[str, list[Result]]:
    runs = [
        (arm, replace(scenario, seed=scenario.seed + offset))
        for offset in range(seeds)
        for arm, scenario in arms.items()
    ]
    cluster = runs[0][1].tuning.cluster
    results: dict[str, list[Result]] = {arm: [] for arm in arms}
    made = _spread(runs, data, cluster) if cluster else _here(runs, data)
    for (arm, _), result in zip(runs, made, strict=True):
        results[arm].append(result)
    return results


def _here(runs: list[tuple[str, Scenario]], data: Data) -> Iterator[Result]:
    for arm, scenario in runs:
        with progress_bar(f"{arm}, seed {scenario.seed}") as progress:
            yield _run(scenario, data, progress)


def _spread(runs: list[tuple[str, Scenario]], data: Data, cluster: str) -> Iterator[Result]:
    with connect(cluster) as client, progress_bar(f"On {cluster}") as progress:
        [shared] = client.scatter([data], hash=False)
        # A run that gave its own trials to the cluster could wait for the worker that it occupies.
        alone = (replace(each, tuning=replace(each.tuning, cluster="")) for _, each in runs)
        futures = [client.submit(_run_on_worker, each, shared, pure=False) for each in alone]
        for done, future in enumerate(futures):
            progress(done / len(runs), f"{done} of {len(runs)} runs")
            yield future.result()
        progress(1, f"{len(runs)} runs")


def _run_on_worker(scenario: Scenario, data: Data) -> Result:
    for package in ("siftline_central", "siftline_edge"):  # the cores log every simulated fault
        logging.getLogger(package).setLevel(logging.CRITICAL)
    with _ONE_AT_A_TIME:
        return _run(scenario, data, lambda *_: None)


def _run(scenario: Scenario, data: Data, progress: Progress) -> Result:
    plan = make_plan(data.train, scenario)
    if isinstance(scenario, Baseline):
        return run_fedavg(scenario, plan, data, progress)
    return simulate(scenario, plan, data, progress).result
