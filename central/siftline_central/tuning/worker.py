"""The trial worker: a process that takes orders on stdin and answers with trials on stdout."""

import importlib
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np

from siftline_central.tuning.trials import Ground, Order, run_trial
from siftline_common.children import Parent
from siftline_common.learning.course import Synopsis
from siftline_common.learning.settings import Recipe
from siftline_common.metric import Metric
from siftline_common.schema import Schema, Sparse, split_rows, to_bytes

_ARRAYS, _FACTS = "ground.npz", "ground.msgpack"
_PARTS = ("inputs", "targets", "keys")
_INPUTS = ("pool_inputs", "check_inputs")


class _Facts(msgspec.Struct):
    recipe: Recipe
    schema: Schema
    stored: int
    metric: Metric
    weights: bytes | None
    folder: str | None
    overhead_s: float


def hand_over(folder: Path, ground: Ground, recipe: Recipe) -> None:
    """Fill the empty `folder` that a worker is started with. The worker removes it."""
    arrays = {
        f"{name}_{part}": getattr(synopsis, part)
        for name, synopsis in (("pool", ground.pool), ("check", ground.check))
        for part in _PARTS
    }
    if isinstance(ground.schema.layout, Sparse):  # numpy would pickle an array of rows
        arrays |= {key: np.frombuffer(to_bytes(arrays[key]), np.uint8) for key in _INPUTS}
    np.savez(folder / _ARRAYS, check_weights=ground.check_weights, **arrays)
    facts = _Facts(
        recipe,
        ground.schema,
        int(ground.stored),
        ground.metric,
        ground.weights,
        None if ground.folder is None else str(ground.folder),
        float(ground.overhead_s),
    )
    (folder / _FACTS).write_bytes(msgspec.msgpack.encode(facts))


def _take_over(folder: Path) -> tuple[Ground, Recipe]:
    facts = msgspec.msgpack.decode((folder / _FACTS).read_bytes(), type=_Facts)
    with np.load(folder / _ARRAYS, allow_pickle=False) as file:
        arrays = dict(file)
        if isinstance(facts.schema.layout, Sparse):
            arrays |= {key: split_rows(arrays[key].tobytes()) for key in _INPUTS}
        pool, check = (
            Synopsis(*(arrays[f"{name}_{part}"] for part in _PARTS)) for name in ("pool", "check")
        )
        ground = Ground(
            facts.schema,
            pool,
            facts.stored,
            check,
            arrays["check_weights"],
            facts.metric,
            facts.weights,
            None if facts.folder is None else Path(facts.folder),
            facts.overhead_s,
        )
    return ground, facts.recipe


def main(folder: Path) -> None:
    # Before it listens for its parent's end, so that a killed parent leaves no samples behind.
    try:
        ground, recipe = _take_over(folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):  # when Linux runs out of memory, a trial goes before the coordinator
        Path("/proc/self/oom_score_adj").write_text("1000")
    parent: Parent[Order] = Parent(Order)
    importlib.import_module("siftline_central.training.learners")  # on no trial's time
    parent.reply(True)
    for order in parent.requests():
        parent.reply(run_trial(ground, recipe, order))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
