"""Photos through the fleet with a pretrained backbone: accuracy, and what later releases cost."""

import itertools
import statistics
import sys
from pathlib import Path

import msgspec

from siftline_common.samples.readers import Data
from siftline_sim.engine import simulate
from siftline_sim.plan import make_plan, read_scenario_data
from siftline_sim.results import Result
from siftline_sim.scenario import load_scenario

BACKBONE = "facebook/dinov2-small"
_SEEDS = 3
_OPTIONS = {"model.name": BACKBONE, "initial": 50, "share": 0.2, "rounds": 5}
_QUICK = {"model.size": 112, "rounds": 2}
_QUICK_STRIDE = 4


def flowers_figures(data: Path, out: Path, *, quick: bool) -> dict[str, float]:
    """Mean test accuracies over the seeds, and the bytes for one site. `out` gets each result."""
    options = _OPTIONS | {"data": str(data / "flowers")} | (_QUICK if quick else {})
    photos = read_scenario_data(load_scenario(None, options.items()))
    if quick:
        part = slice(None, None, _QUICK_STRIDE)
        photos = Data(photos.train.take(part), photos.test and photos.test.take(part))
    out.mkdir(parents=True, exist_ok=True)
    results = []
    for seed in range(1 if quick else _SEEDS):
        print(f"running flowers with {BACKBONE}, seed {seed}", file=sys.stderr)
        scenario = load_scenario(None, (options | {"seed": seed}).items())
        result = simulate(scenario, make_plan(photos.train, scenario), photos).result
        (out / f"flowers-{seed}.json").write_bytes(msgspec.json.encode(result))
        results.append(result)
    return {
        "flowers_accuracy": statistics.fmean(r.accuracy or 0 for r in results),
        "flowers_initial_accuracy": statistics.fmean(r.initial_accuracy or 0 for r in results),
        "flowers_first_release_bytes": max(r.first_release_bytes / len(r.sites) for r in results),
        "flowers_later_release_bytes": max(map(_dearest_round_bytes, results)),
        "flowers_later_releases": statistics.fmean(r.releases - 1 for r in results),
    }


def _dearest_round_bytes(result: Result) -> float:
    """All that a site received in a round, in whole packets: a release and the acknowledgements."""
    rounds = itertools.pairwise(result.rounds)
    return max(b.downlink_bytes - a.downlink_bytes for a, b in rounds) / len(result.sites)
