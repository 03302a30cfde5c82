"""How near each retraining policy comes to the oracle, on the seven streams of the CARA paper.

The first 25 batches are offline. Costs are counted over the other 75, which start with a fresh
model. A policy sees the offline block, and after it only models that it has paid to train. It
cannot recall an offline model.
"""

import math
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

import numpy as np
from retraining_streams import OFFLINE, STREAMS, Stream, load
from river.base import BinaryDriftDetector, DriftDetector
from river.drift import ADWIN
from river.drift.binary import DDM

from siftline_central.decisions import cara
from siftline_central.decisions.policies import (
    BUILT_IN,
    CaraCumulative,
    CaraPeriodic,
    CaraThreshold,
    Periodic,
    Policy,
    Recall,
    Retrain,
    Situation,
    Threshold,
)
from siftline_common.schema import Array

RECALL_SHARE = 0.1
PERIOD = 10
CARA = {"cara-t": CaraThreshold(), "cara-ct": CaraCumulative(), "cara-p": CaraPeriodic()}
PUBLISHED = {
    "cara-t": (17.7, 15.6, 45.6, 33.9, 8.6, 66.6, 8.3),
    "cara-ct": (19.3, 22.9, 47.3, 45.2, 59.9, 96.4, 40.3),
    "cara-p": (16.3, 104.8, 85.0, 79.3, 136.0, 202.1, 64.1),
}

Alarm = Callable[[int, int], bool]  # whether one rises in this batch, with this model serving


def scpe_figures(data: Path, out: Path, *, quick: bool) -> dict[str, float]:
    """Prints the table. Ratios are of mean SCPE, against the CARA variant with the least."""
    seeds, trees, prices = (range(1), 3, 4) if quick else (range(5), 15, 20)
    runs = [
        [stream_scpe(load(name, seed, trees, data, out / "streams"), prices) for name in STREAMS]
        for seed in seeds
    ]
    # For each policy, seeds × streams.
    table = {name: np.array([[run[name] for run in row] for row in runs]) for name in runs[0][0]}
    print(f"{'SCPE':20}" + "".join(f"{name:>12}" for name in (*STREAMS, "mean")))
    for name, values in table.items():
        _print_row(name, values.mean(axis=0).tolist())
        if name in PUBLISHED:
            _print_row("  published", list(PUBLISHED[name]))

    figures = {f"scpe_{name}".replace("-", "_"): float(v.mean()) for name, v in table.items()}
    best = min((table[name] for name in CARA), key=np.mean)
    for figure, name in (("scpe_ratio", "auto"), ("scpe_ratio_no_recall", "auto-no-recall")):
        figures[figure] = float(table[name].mean() / best.mean())
        by_seed = ", ".join(f"{r:.2f}" for r in table[name].mean(axis=1) / best.mean(axis=1))
        print(f"{figure} {figures[figure]:.2f} (by seed: {by_seed})")
    return figures


def _print_row(name: str, values: list[float]) -> None:
    print(f"{name:20}" + "".join(f"{value:12.1f}" for value in (*values, fmean(values))))


def stream_scpe(stream: Stream, prices: int) -> dict[str, float]:
    """Each policy's mean over evenly spaced values of κ."""
    staleness = stream.staleness
    offline, online = staleness[:OFFLINE, :OFFLINE], staleness[OFFLINE:, OFFLINE:]
    # A detector knows nothing of κ, so one pass serves for all.
    on_drift = {
        name: play(BUILT_IN["on-drift"], staleness, 0, alarm=_alarm(detector, stream.mistakes))
        for name, detector in (("on-drift-adwin", ADWIN), ("on-drift-ddm", DDM))
    }
    errors: dict[str, list[float]] = {}
    for price in np.linspace(0, highest_price(offline), prices + 1)[1:].tolist():
        start = Situation(offline, 0, 0, price, math.inf, False, OFFLINE, same_period=True)
        policies = {
            "auto-no-recall": BUILT_IN["auto"],
            **{name: variant.fitted(start) for name, variant in CARA.items()},
            "markov": Threshold(price),
            "periodic": Periodic(PERIOD),
            "never": BUILT_IN["never"],
        }
        plans = {
            "auto": play(BUILT_IN["auto"], staleness, price, RECALL_SHARE * price),
            **{name: play(policy, staleness, price) for name, policy in policies.items()},
            **on_drift,
        }
        least = cara.oracle(online, price, same_period=True).cost
        for name, choices in plans.items():
            cost = cara.cost_of(online, choices, price, RECALL_SHARE * price, same_period=True)
            errors.setdefault(name, []).append(cara.scpe(cost, least))
    return {name: fmean(values) for name, values in errors.items()}


def highest_price(staleness: Array) -> float:
    """The κ at which the oracle stops retraining."""
    low, high = 0.0, float(np.abs(np.tril(staleness)).max(axis=1).sum()) * 2
    for _ in range(30):
        middle = (low + high) / 2
        if cara.oracle(staleness, middle, same_period=True).retrains:
            low = middle
        else:
            high = middle
    return high


def play(
    policy: Policy,
    staleness: Array,
    price: float,
    recall_cost: float = math.inf,
    alarm: Alarm | None = None,
) -> list[int]:
    """The policy's choices, as columns of the online block."""
    seen = np.full_like(staleness, np.nan)
    seen[:OFFLINE, :OFFLINE] = staleness[:OFFLINE, :OFFLINE]
    seen[OFFLINE, OFFLINE] = 0
    trained, serving, since, choices = [OFFLINE], OFFLINE, OFFLINE, [0]
    for t in range(OFFLINE + 1, len(staleness)):
        seen[t, trained] = staleness[t, trained]
        drifted = alarm is not None and alarm(t, serving)
        known = seen[: t + 1, : t + 1]
        decision = policy.decide(
            Situation(known, serving, since, price, recall_cost, drifted, OFFLINE, same_period=True)
        )
        if isinstance(decision, Retrain):
            serving = since = t
            trained.append(t)
            seen[t, t] = 0
        elif isinstance(decision, Recall):
            if decision.column not in trained:
                raise ValueError(f"the policy recalled model {decision.column}, and never paid")
            serving, since = decision.column, t
        choices.append(serving - OFFLINE)
    return choices


def _alarm(make: Callable[[], DriftDetector | BinaryDriftDetector], mistakes: Array) -> Alarm:
    """A detector for each model, fed whether each sample is a mistake."""
    detectors: dict[int, DriftDetector | BinaryDriftDetector] = {}

    def rises(t: int, serving: int) -> bool:
        detector = detectors.setdefault(serving, make())
        for mistake in mistakes[t, serving].tolist():
            detector.update(mistake)
            if detector.drift_detected:
                return True
        return False

    return rises
