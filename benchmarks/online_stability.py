"""ROP: how far, on average, a method is below the best test accuracy of its base learner so far.

Settings are chosen on a part of the training rows, by the base learner alone. The tuned ones have
the best accuracy late in the stream. The unstable ones have the highest ROP among those whose best
accuracy is within 2.5 points of any other's. "reservoir" has the default options, and "published"
is that without ageing. All averages have K = 64.

`rop_ratio` is the default reservoir's mean ROP over all unstable cases, divided by the base
learner's. ROP has a sign, so the ratio is negative where the reservoir beats the base's best.
"""

import itertools
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from online_tasks import TASKS, Rows, read_task

from siftline_common.learning.linear import OnlineClassifier

GRIDS = {
    "pac": [{"C": c} for c in (1e-4, 1e-3, 1e-2, 1, 100)],
    "fsol": [{"eta": eta, "l1": l1} for eta in (1e-3, 1e-2, 1, 100) for l1 in (0.1, 10)],
}
METHODS = {
    "base": {"average": "none"},
    "reservoir": {},
    "published": {"ageing": 0},
    "moving": {"average": "moving"},
    "exponential": {"average": "exponential"},
}
CHECKPOINTS = 100


def follow(stream: Rows, test: Rows, rule: str, options: dict) -> tuple[np.ndarray, float]:
    """The test accuracy at each checkpoint, and the seconds a row, averaging included."""
    model, accuracies, seconds = OnlineClassifier(rule, **options), [], 0.0
    for start, stop in itertools.pairwise(np.linspace(0, len(stream), CHECKPOINTS + 1, dtype=int)):
        part, began = stream.take(slice(start, stop)), time.process_time()
        weights = model.partial_fit(part.x, part.y, classes=[False, True]).coef_[0]
        seconds += time.process_time() - began
        accuracies.append(np.mean((test.x @ weights + model.intercept_ > 0) == test.y))
    return np.array(accuracies), seconds / len(stream)


def rop(base: np.ndarray, accuracies: np.ndarray) -> float:
    return float(np.mean(np.maximum.accumulate(base) - accuracies))


def choose_settings(train: Rows, rule: str) -> dict[str, dict]:
    parts = train.split()
    runs = [(each, follow(*parts, rule, each | METHODS["base"])[0]) for each in GRIDS[rule]]
    best = max(curve.max() for _, curve in runs)
    fair = [run for run in runs if run[1].max() >= best - 0.025]
    return {
        "unstable": max(fair, key=lambda run: rop(run[1], run[1]))[0],
        "tuned": max(runs, key=lambda run: run[1][-CHECKPOINTS // 4 :].mean())[0],
    }


def stability_figures(folder: Path, *, quick: bool) -> dict:
    print(f"{'ROP, final accuracy, µs a row':<52}", *(f"{name:<22}" for name in METHODS))
    cells, by_data = defaultdict(list), defaultdict(list)
    for name, rule in itertools.product(TASKS[:2] if quick else TASKS, GRIDS):
        train, test = read_task(folder, name)
        for kind, settings in choose_settings(train, rule).items():
            seeds = range(1 if quick else 3)
            cell = np.mean([_measure(train, test, rule, settings, seed) for seed in seeds], axis=0)
            cells[kind].append(cell)
            if kind == "unstable":
                by_data[name.split()[0]].append(cell)
            given = " ".join(f"{key}={value:g}" for key, value in settings.items())
            _print_row(f"{name}, {rule} {given}, {kind}", cell)
    figures = {}
    for name, cases in by_data.items():
        _print_row(f"mean of {name}, unstable", means := np.mean(cases, axis=0))
        figures[f"{name}_rop_ratio"] = means[1, 0] / means[0, 0]
    for kind, prefix in ("unstable", ""), ("tuned", "tuned_"):
        _print_row(f"mean, {kind}", means := np.mean(cells[kind], axis=0))
        figures[f"{prefix}rop_ratio"] = means[1, 0] / means[0, 0]
        figures[f"{prefix}rop_ratio_worst"] = max(c[1, 0] / c[0, 0] for c in cells[kind])
        figures[f"{prefix}published_rop_ratio"] = means[2, 0] / means[0, 0]
        for column, key in enumerate(("rop", "final_accuracy", "step_us")):
            figures[prefix + key] = dict(zip(METHODS, means[:, column].tolist(), strict=True))
    return figures


def _measure(train: Rows, test: Rows, rule: str, settings: dict, seed: int) -> list:
    stream = train.shuffled(seed)
    runs = [follow(stream, test, rule, settings | m | {"seed": seed}) for m in METHODS.values()]
    return [(rop(runs[0][0], curve), curve[-1], 1e6 * seconds) for curve, seconds in runs]


def _print_row(title: str, cell: np.ndarray) -> None:
    print(f"{title:<52}", *(f"{r:+.4f} {a:.2%} {us:5.1f}  " for r, a, us in cell), flush=True)
