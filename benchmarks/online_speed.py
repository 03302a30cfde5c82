"""Rows learnt a second, all by PA-II with C = 1 on the same shuffled rows.

Each learner is handed its own form of input ready made, and the best of three passes counts. Ours
ends by computing the reservoir's mean.
"""

import functools
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from online_tasks import TASKS, Rows, read_task
from river.linear_model import PAClassifier
from sklearn.linear_model import SGDClassifier

from siftline_common.learning.linear import OnlineClassifier

BATCH = 1000
CLASSES = [False, True]


def _ours(batches: list[Rows], *, mean_each_batch: bool = False) -> None:
    model = OnlineClassifier("pac", C=1, size=64)
    for batch in batches:
        model.partial_fit(batch.x, batch.y)
        if mean_each_batch or batch is batches[-1]:
            _ = model.coef_


def _river(rows: list[tuple[dict, bool]]) -> None:
    model = PAClassifier(C=1, mode=2)
    for x, y in rows:
        model.learn_one(x, y)


def _compiled(batches: list[Rows]) -> None:
    model = SGDClassifier(loss="hinge", penalty=None, learning_rate="pa2", eta0=1, shuffle=False)
    for batch in batches:
        model.partial_fit(batch.x, batch.y, classes=CLASSES)


def _seconds(learn: Callable[[list], None], inputs: list) -> float:
    began = time.process_time()
    learn(inputs)
    return time.process_time() - began


def speed_figures(folder: Path, *, quick: bool) -> dict:
    rates = {}
    for name in TASKS[:2] if quick else TASKS:
        rows = read_task(folder, name)[0].shuffled(0)
        rows.x.indices, rows.x.indptr = (
            a.astype(np.int32) for a in (rows.x.indices, rows.x.indptr)
        )
        batches = [rows.take(slice(i, i + BATCH)) for i in range(0, len(rows), BATCH)]
        singles = [rows.take(slice(i, i + 1)) for i in range(len(rows))]
        dicts = [
            (dict(zip(row.x.indices.tolist(), row.x.data.tolist(), strict=True)), row.y.item())
            for row in singles
        ]
        learners = {
            "siftline": (_ours, batches),
            "siftline_mean_each_batch": (functools.partial(_ours, mean_each_batch=True), batches),
            "siftline_row_by_row": (_ours, singles),
            "river": (_river, dicts),
            "sklearn": (_compiled, batches),
        }
        passes = [[_seconds(*learner) for learner in learners.values()] for _ in range(3)]
        rates[name] = dict(zip(learners, (len(rows) / np.min(passes, 0)).tolist(), strict=True))
        print(f"{name:<22}", *(f"{key} {rate:,.0f}/s  " for key, rate in rates[name].items()))
    return {
        "speedup_vs_river": min(each["siftline"] / each["river"] for each in rates.values()),
        "rows_per_s": rates,
    }
