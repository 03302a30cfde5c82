"""Sequences through the fleet: a fifth of the smartwatch windows against all of them."""

import statistics
from pathlib import Path

from runs import Runner

SHARE = 0.2
_SEEDS = 3


def watch_figures(data: Path, out: Path, *, quick: bool) -> dict[str, float]:
    """Mean test accuracies over the seeds, and the points by which the fifth falls short."""
    runner, seeds = Runner(data, out / "cache", quick=quick), range(1 if quick else _SEEDS)

    def accuracy(**options: object) -> float:
        results = [runner.run("watch", seed, "", **options).result for seed in seeds]
        return statistics.fmean(r.accuracy for r in results if r.accuracy is not None)

    selected, everything = accuracy(share=SHARE), accuracy(selector="all")
    return {
        "watch_accuracy": selected,
        "watch_accuracy_all": everything,
        "watch_gap_points": 100 * (everything - selected),
    }
