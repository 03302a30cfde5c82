"""What the Labelling page's order and its list of probably wrong labels are worth.

FOLDER holds mnist.npz and watch.npz. The data's own labels stand in for a person's answers.
Release 1 is trained on 100 samples, and 3,000 more arrive. All settings are the defaults.

`order`: they have no labels. The test accuracy after 200 are labelled, from the queue or at random.

`doubts`: 5% of their labels are wrong. How many of the listed labels are wrong, and how many of
the wrong ones are listed, before and after a retrain on them.
"""

import json
import logging
import random
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import click
import numpy as np
from options import benchmark_options

from siftline_central import project
from siftline_central.config import ProjectSettings
from siftline_central.jobs import plan_job
from siftline_central.labelling.background import Upkeep
from siftline_central.store.database import Store
from siftline_central.store.records import Rollout
from siftline_central.training.job import run_job
from siftline_common.protocol.parcels import Sample
from siftline_common.release.runtime import Model
from siftline_common.release.scoring import score
from siftline_common.samples.readers import Dataset, read_data
from siftline_common.schema import Array

_INITIAL, _SENT, _LABELS, _NOISE = 100, 3000, 200, 0.05
_FIRST_SENT = _INITIAL + 1  # its position in the store

Figures = dict[str, float]


@click.command(help=__doc__)
@benchmark_options("order", "doubts")
def main(data: Path, quick: bool, only: tuple[str, ...], out: Path) -> None:
    logging.disable(logging.CRITICAL)
    means = {}
    for name in ("mnist", "watch"):
        loaded, runs = read_data(data / f"{name}.npz"), []
        for seed in range(1 if quick else 3):
            rng = np.random.default_rng(seed)
            rows = rng.permutation(len(loaded.train))
            initial, sent = map(loaded.train.take, np.split(rows[: _INITIAL + _SENT], [_INITIAL]))
            with tempfile.TemporaryDirectory(prefix="siftline-") as scratch:
                project.create_project(
                    first := Path(scratch, "first"), initial, ProjectSettings(), 0
                )
                run = _order(first, sent, loaded.test) if "order" in only else {}
                runs.append(run := run | (_doubts(first, sent, rng) if "doubts" in only else {}))
            click.echo(f"{name}, seed {seed}: " + ", ".join(f"{k} {x:.1%}" for k, x in run.items()))
        means |= {f"{name}_{key}": np.mean([run[key] for run in runs]) for key in runs[0]}
    click.echo(json.dumps(means))


def _order(first: Path, sent: Dataset, test: Dataset) -> Figures:
    figures = {}
    for arm in ("queue", "random"):
        with _having(first, arm, sent.inputs, [None] * _SENT) as store:
            shuffled = range(_FIRST_SENT, _FIRST_SENT + _LABELS)
            chosen = store.guesses.queue(_LABELS) if arm == "queue" else shuffled
            with store.transaction:
                store.samples.label((each, sent.labels[each - _FIRST_SENT]) for each in chosen)
            _retrain(store)
            figures[arm] = score(Model(store.history.model(2)), test.inputs, test.labels)
    return figures


def _doubts(first: Path, sent: Dataset, rng: np.random.Generator) -> Figures:
    classes, labels, figures = np.unique(sent.labels), sent.labels.copy(), {}
    for row in (wrong := rng.choice(_SENT, round(_NOISE * _SENT), replace=False)):
        labels[row] = rng.choice(classes[classes != labels[row]])
    with _having(first, "doubts", sent.inputs, labels) as store:
        for when in ("before", "after"):
            if when == "after":
                _retrain(store)
                _catch_up(store)
            found = np.isin(store.guesses.doubted(_SENT), wrong + _FIRST_SENT)
            figures[f"{when}_listed_wrong"] = found.sum() / max(1, len(found))
            figures[f"{when}_wrong_listed"] = found.sum() / len(wrong)
    return figures


@contextmanager
def _having(first: Path, name: str, inputs: Array, labels: Array | list[None]) -> Iterator[Store]:
    """A copy of the project, with these samples and its guesses for them."""
    with project.open_store(shutil.copytree(first, first.with_name(name))) as store:
        with store.transaction:
            samples = (Sample(k, row.tobytes(), labels[k]) for k, row in enumerate(inputs))
            store.samples.add(1, 1, samples, 0)
        _catch_up(store)
        yield store


def _catch_up(store: Store) -> None:
    upkeep = Upkeep(store, Model, random.Random(0), lambda: 0)
    next(now for now in count() if upkeep.step(now) is None)


def _retrain(store: Store) -> None:
    trained = run_job(store, plan_job(project.read_settings(store.folder), 2, base=1))
    with store.transaction:
        store.history.add_release(trained)
        store.history.save_rollout(Rollout(2))


if __name__ == "__main__":
    main()
