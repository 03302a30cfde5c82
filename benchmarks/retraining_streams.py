"""The seven streams of the CARA paper, and what every model costs on every later batch."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.ensemble import RandomForestClassifier

from siftline_common.schema import Array

STREAMS = ("CovCon-D", "CovCon-S", "Circle-D", "Circle-S", "Gauss-D", "Gauss-S", "Electricity")
BATCHES = 100
OFFLINE = 25
_GAMMA = 20
_POINTS = 1000
_STATIC_QUERIES = 100
_CIRCLE_CHANGES, _CIRCLE_PHASE_IN = (15, 45, 85), 5

Batch = tuple[Array, Array]  # inputs and labels


@dataclass(frozen=True)
class Stream:
    staleness: Array  # batch × model
    mistakes: Array  # batch × model × sample, for the drift detectors


def covcon(t: int, rng: np.random.Generator) -> Batch:
    x = rng.normal((t + 1) % 7 / 10, 0.1, (_POINTS, 2))
    return x, (x[:, 1] > 0.6 * np.sin(np.pi * x[:, 0])) ^ bool(t // 10 % 2)


def circle(t: int, rng: np.random.Generator) -> Batch:
    x = rng.random((_POINTS, 2))
    shares = np.clip((t + 1 - np.array(_CIRCLE_CHANGES)) / _CIRCLE_PHASE_IN, 0, 1)
    concept = (rng.random((_POINTS, 1)) < shares).sum(axis=1)
    return x, np.hypot(x[:, 0] - 0.2 - 0.2 * concept, x[:, 1] - 0.5) < 0.15 + 0.05 * concept


def gauss(t: int, rng: np.random.Generator) -> Batch:
    centre = (t + 1) % 15 / 30
    x = rng.normal((centre, 0.5 - centre), 0.05, (_POINTS, 2))
    return x, x[:, 1] < 4 * (x[:, 0] - 0.5) ** 2


_GENERATORS: dict[str, Callable[[int, np.random.Generator], Batch]] = {
    "CovCon": covcon,
    "Circle": circle,
    "Gauss": gauss,
}


def electricity(data: Path) -> list[Batch]:
    table = np.loadtxt(data / "electricity.csv.gz", delimiter=",", skiprows=1)
    # The date is left out, as every later batch lies beyond what a model has seen of it.
    inputs = table[:, 1:-1]
    inputs = (inputs - inputs.min(axis=0)) / np.ptp(inputs, axis=0)
    size = len(table) // BATCHES
    rows = np.arange(size * BATCHES).reshape(BATCHES, size)
    return [(inputs[batch], table[batch, -1] > 0) for batch in rows]


def load(name: str, seed: int, trees: int, data: Path, cache: Path) -> Stream:
    """Cached under a hash of this file."""
    source = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:12]
    path = cache / f"{name}-{seed}-{trees}-{source}.npz"
    if not path.exists():
        rng = np.random.default_rng(seed)
        family, _, queries = name.partition("-")
        if family in _GENERATORS:
            batches = [_GENERATORS[family](t, rng) for t in range(BATCHES)]
        else:
            batches = electricity(data)
        stream = measure(batches, trees, rng, static_queries=queries == "S")
        cache.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial.npz")
        np.savez_compressed(partial, staleness=stream.staleness, mistakes=stream.mistakes)
        partial.replace(path)
    with np.load(path) as stored:
        return Stream(stored["staleness"], stored["mistakes"])


def measure(
    batches: list[Batch], trees: int, rng: np.random.Generator, *, static_queries: bool
) -> Stream:
    """staleness[t, p] = Ψ(Q_t, D_t, M_p) − Ψ(Q_t, D_p, M_p), with a forest for each batch."""
    x, y = (np.stack(part) for part in zip(*batches, strict=True))
    count, size = y.shape
    if static_queries:
        queries = rng.normal(0.5, 0.01, (count, _STATIC_QUERIES, x.shape[2]))
    else:
        held = rng.permuted(np.tile(np.arange(size) < size // 10, (count, 1)), axis=1)
        queries = x[held].reshape(count, -1, x.shape[2])
        x, y = x[~held].reshape(count, -1, x.shape[2]), y[~held].reshape(count, -1)

    def weights(t: int, inputs: Array) -> Array:
        kernel = np.exp(-_GAMMA * cdist(queries[t], inputs, "sqeuclidean"))
        return np.asarray(kernel.sum(axis=0) / y.shape[1])

    nearness = np.stack([weights(t, x[t]) for t in range(count)])
    staleness = np.full((count, count), np.nan)
    mistakes = np.zeros((count, *y.shape), bool)
    for p in range(count):
        forest = RandomForestClassifier(trees, random_state=int(rng.integers(2**31)))
        answers = forest.fit(x[p], y[p]).predict(np.concatenate(x[p:]))
        mistakes[p:, p] = answers.reshape(count - p, -1) != y[p:]
        own = x[p, mistakes[p, p]]
        for t in range(p + 1, count):
            staleness[t, p] = nearness[t] @ mistakes[t, p] - weights(t, own).sum()
        staleness[p, p] = 0
    return Stream(staleness, mistakes)
