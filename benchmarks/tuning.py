"""The tuner: its speed against four peers, and how well it predicts a deployment.

FOLDER holds mnist.npz, watch.npz and air.csv.gz. A figure without a data set in its name is the
worst of the three. The peers' runs are cached in --out, for as long as the trainer is the same.
"""

import json
import logging
import math
from pathlib import Path

import click
from options import benchmark_options
from threadpoolctl import threadpool_limits
from tuning_forecasts import forecast_figures
from tuning_grounds import DATA
from tuning_race import race_figures

# Seeds and trials. A peer's first ten trials are random.
_RACE, _QUICK_RACE = (range(5), 30), (range(1), 12)
_FORECASTS, _QUICK_FORECASTS = (range(3), 15), (range(1), 4)
_HEADLINES = ("time_ratio", "time_error", "accuracy_error")


@click.command(help=__doc__)
@benchmark_options("race", "forecasts")
def main(data: Path, quick: bool, only: tuple[str, ...], out: Path) -> None:
    logging.disable(logging.CRITICAL)
    threadpool_limits(1)
    figures = {}
    for name in DATA:
        own = {}
        if "race" in only:
            own |= race_figures(data, out, name, *(_QUICK_RACE if quick else _RACE))
        if "forecasts" in only:
            own |= forecast_figures(data, name, *(_QUICK_FORECASTS if quick else _FORECASTS))
        figures |= {f"{name}_{key}": value for key, value in own.items()}
    for key in (key for key in _HEADLINES if key in own):
        figures[key] = max(figures[f"{name}_{key}"] for name in DATA)
    click.echo(json.dumps({key: x if math.isfinite(x) else None for key, x in figures.items()}))


if __name__ == "__main__":
    main()
