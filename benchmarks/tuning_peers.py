"""The tuner's peers, on its own space. Each maximises `objective` for a number of trials.

All start from the incumbent, and have log scales wherever the tuner does.
"""

import warnings
from collections.abc import Callable

import numpy as np
import optuna
import skopt

from siftline_central.tuning.records import Choice
from siftline_central.tuning.space import DEPTH, KEEP, WARM, Space

PEERS = ("gp_hedge", "optuna_tpe", "optuna_gp", "random")
INITIAL = 10  # random trials before a model chooses: each library's default

Objective = Callable[[Choice], float]


def run_peer(peer: str, space: Space, objective: Objective, trials: int, seed: int) -> None:
    ranges = {column: ends for column, ends in space.ranges.items() if ends.least < ends.most}
    options = {column: each for column, each in space.options.items() if len(each) > 1}
    columns, start = [*ranges, *options], space.point(space.incumbent)
    first = [start[column] if column == KEEP else int(start[column]) for column in columns]

    def score(values: list[float]) -> float:
        point = np.zeros((1, WARM + 1))
        point[0, columns] = values
        return objective(space.choice(space.snapped(point)[0]))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if peer == "gp_hedge":
            dimensions = [
                (skopt.space.Real if column == KEEP else skopt.space.Integer)(
                    *ends, prior="uniform" if column == DEPTH else "log-uniform"
                )
                for column, ends in ranges.items()
            ] + [skopt.space.Categorical(each) for each in options.values()]
            skopt.gp_minimize(
                lambda values: -score(values),
                dimensions,
                acq_func="gp_hedge",
                n_calls=trials,
                n_initial_points=min(INITIAL, trials) - 1,
                x0=first,
                xi=0.001,  # its default of 0.01 is more than the Scores of good choices differ by
                random_state=seed,
            )
            return

        def suggested(trial: optuna.Trial) -> float:
            values = [
                (trial.suggest_float if column == KEEP else trial.suggest_int)(
                    str(column), *ends, log=column != DEPTH
                )
                for column, ends in ranges.items()
            ]
            return score(
                values + [trial.suggest_categorical(str(c), o) for c, o in options.items()]
            )

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        study = optuna.create_study(direction="maximize", sampler=_sampler(peer, seed))
        study.enqueue_trial(dict(zip(map(str, columns), first, strict=True)))
        study.optimize(suggested, trials)


def _sampler(peer: str, seed: int) -> optuna.samplers.BaseSampler:
    if peer == "optuna_tpe":
        return optuna.samplers.TPESampler(seed=seed, n_startup_trials=INITIAL, multivariate=True)
    if peer == "optuna_gp":
        return optuna.samplers.GPSampler(seed=seed, n_startup_trials=INITIAL)
    return optuna.samplers.RandomSampler(seed=seed)
