"""The tuner against its peers: how soon it has the Score that the best of them ends with.

A search's Score is the highest that any of its trials measured. Its time is CPU time, and counts
suggesting, training and measuring.
"""

import functools
import hashlib
import math
import sys
from pathlib import Path
from statistics import median
from time import process_time

import click
import msgspec
import numpy as np
from tuning_grounds import ground_for, recipe_for, settings_for
from tuning_peers import PEERS, run_peer

from siftline_central.training.learners import learner_for
from siftline_central.tuning.records import Choice, Trial
from siftline_central.tuning.score import Score, score_for
from siftline_central.tuning.space import Space
from siftline_central.tuning.study import Study
from siftline_central.tuning.trials import Ground, measure, run_trial
from siftline_common import learning
from siftline_common.learning.course import Course
from siftline_common.learning.settings import Recipe


class Lap(msgspec.Struct):
    """A trial that was done, and the seconds that its search had taken by then."""

    trial: Trial
    score: float
    spent_s: float


def race_figures(data: Path, out: Path, name: str, seeds: range, trials: int) -> dict[str, float]:
    """`time_ratio` is against the best peer of each seed, and the others against one peer.

    A ratio is infinite if the tuner is not there by the time that the slowest peer took.
    """
    ends = [
        {peer: _end(peer_laps(data, out / "cache", name, seed, peer, trials)) for peer in PEERS}
        for seed in seeds
    ]
    ratios, against = [], {peer: [] for peer in PEERS}
    for seed, peers in zip(seeds, ends, strict=True):
        best = max(PEERS, key=lambda peer: peers[peer].score)
        most_s = max(end.spent_s for end in peers.values())
        laps = own_laps(data, name, seed, peers[best].score, most_s)
        for peer, end in peers.items():
            reached_s = next((lap.spent_s for lap in laps if lap.score >= end.score), math.inf)
            against[peer].append(reached_s / end.spent_s)
        ratios.append(against[best][-1])
        click.echo(
            f"{name:<6} seed {seed}  {best:<10} {peers[best].score:.4f} in "
            f"{peers[best].spent_s:4.1f} s   tuner {_end(laps).score:.4f} in "
            f"{laps[-1].spent_s:4.1f} s   ratio {ratios[-1]:.2f}"
        )
    figures = {"time_ratio": median(ratios)}
    for peer in PEERS:
        figures[f"{peer}_score"] = median(peers[peer].score for peers in ends)
        figures[f"{peer}_seconds"] = median(peers[peer].spent_s for peers in ends)
        figures[f"{peer}_time_ratio"] = median(against[peer])
    return figures


def own_laps(folder: Path, name: str, seed: int, goal: float, most_s: float) -> list[Lap]:
    """The study is told of neither `goal` nor `most_s`, which only end it."""
    ground, recipe, settings = ground_for(folder, name, seed), recipe_for(name), settings_for(name)
    score, laps = score_for(settings), list[Lap]()
    _warm_up(folder, name)
    began = process_time()
    study = Study(ground, recipe, settings, seed=seed)
    while process_time() - began < most_s and (order := study.ask()):
        study.tell(trial := run_trial(ground, recipe, order, process_time))
        if trial.state == "done":
            laps.append(_lap(trial, score, began))
            if laps[-1].score >= goal:
                break
    return laps


def peer_laps(folder: Path, cache: Path, name: str, seed: int, peer: str, trials: int) -> list[Lap]:
    recipe, settings = recipe_for(name), settings_for(name)
    described = msgspec.json.encode([recipe, settings, trials])
    digest = hashlib.sha256(_trainer_source() + described).hexdigest()[:12]
    path = cache / f"{name}-{seed}-{peer}-{digest}.json"
    if not path.exists():
        print(f"running {peer} on {name}, seed {seed}", file=sys.stderr)
        ground, score = ground_for(folder, name, seed), score_for(settings)
        space, rng = Space(ground, recipe, settings), np.random.default_rng(seed)
        laps: list[Lap] = []

        def objective(choice: Choice) -> float:
            trial = _plain_trial(ground, recipe, choice, int(rng.integers(2**31)))
            laps.append(_lap(trial, score, began))
            return laps[-1].score

        _warm_up(folder, name)
        began = process_time()
        run_peer(peer, space, objective, trials, seed)
        cache.mkdir(parents=True, exist_ok=True)
        path.write_bytes(msgspec.json.encode(laps))
    return msgspec.json.decode(path.read_bytes(), type=list[Lap])


def _lap(trial: Trial, score: Score, began: float) -> Lap:
    worth = float(score(np.array(trial.accuracy), np.array(trial.seconds)))
    return Lap(trial, worth, process_time() - began)


def _end(laps: list[Lap]) -> Lap:
    """The best of them, with the time of all."""
    return msgspec.structs.replace(max(laps, key=lambda lap: lap.score), spent_s=laps[-1].spent_s)


def _plain_trial(ground: Ground, recipe: Recipe, choice: Choice, seed: int) -> Trial:
    """A peer does not pay for the watching by which the tuner stops trials."""
    began, recipe = process_time(), choice.apply(recipe)
    course = Course.drawn(ground.pool, recipe.synopsis, seed)
    learnt = learner_for(recipe).learn(course, ground.schema, seed=seed, weights=None)
    seconds = process_time() - began
    accuracy, loss = measure(ground, learnt.probabilities(ground.check.inputs))
    return Trial(choice, "done", accuracy, loss, seconds, process_time() - began)


@functools.cache
def _warm_up(folder: Path, name: str) -> None:
    """What torch and the peers load on first use is on nobody's time."""
    ground, recipe = ground_for(folder, name, 0), recipe_for(name)
    space = Space(ground, recipe, settings_for(name))
    for point in space.sample(np.random.default_rng(0), 8):
        choice = msgspec.structs.replace(space.choice(point), steps=2)
        _plain_trial(ground, recipe, choice, 0)
    run_peer("optuna_gp", space, lambda choice: choice.epochs, 11, 0)


@functools.cache
def _trainer_source() -> bytes:
    return b"".join(map(Path.read_bytes, sorted(Path(learning.__file__).parent.glob("*.py"))))
