"""Arms that ran on the same seeds, side by side, with paired intervals."""

import csv
import math
from collections.abc import Callable
from pathlib import Path
from statistics import fmean, stdev
from typing import Literal

import msgspec
from rich import box
from rich.table import Column, Table
from rich.text import Text
from scipy import stats

from siftline_common.spreadsheets import text_cell
from siftline_common.units import format_size
from siftline_sim import charts
from siftline_sim.charts import Curve
from siftline_sim.pages import format_accuracy, format_points, write_page
from siftline_sim.results import Result, Round

FORMAT = 1

Metric = Literal["score", "stream_score"]
Arms = dict[str, list[Result]]


class Summary(msgspec.Struct, frozen=True, kw_only=True):
    """One arm's means over its seeds.

    `difference` is this arm's metric less the baseline's, paired by seed, and `interval` is its 95%
    t interval. An arm that is its own baseline has neither, and one seed gives no interval. `mean`
    is None when a run had no labels to measure against.
    """

    arm: str
    seeds: int
    metric: str
    mean: float | None
    uplink_bytes: float
    downlink_bytes: float
    samples_sent: float
    baseline: str
    difference: float | None
    interval: tuple[float, float] | None


def write_comparison(arms: Arms, out: Path) -> list[Summary]:
    """Write results.csv, comparison.json and report.html. Each arm has one result for each seed."""
    seeds = _shared_seeds(arms)
    tested = all(result.score is not None for results in arms.values() for result in results)
    metric: Metric = "score" if tested else "stream_score"
    summaries = [_summarise(arms, arm, metric) for arm in arms]

    def curves(spent: Callable[[Round], int]) -> list[Curve]:
        return [Curve(arm, _mean_curve(results, metric, spent)) for arm, results in arms.items()]

    out.mkdir(parents=True, exist_ok=True)
    _write_rounds(arms, out / "results.csv")
    document = msgspec.json.encode({"format": FORMAT, "seeds": seeds, "arms": summaries})
    (out / "comparison.json").write_bytes(msgspec.json.format(document) + b"\n")
    write_page(
        "comparison.html",
        out / "report.html",
        title="Comparison",
        seeds=seeds,
        metric_name=summaries[0].metric,
        summaries=summaries,
        uplink=charts.against_bytes(curves(lambda each: each.uplink_bytes), "Bytes sent up"),
        both=charts.against_bytes(
            curves(lambda each: each.uplink_bytes + each.downlink_bytes), "Bytes up and down"
        ),
    )
    return summaries


def comparison_table(summaries: list[Summary]) -> Table:
    # Headers on two lines leave room for the arms' names in 80 columns.
    numbers: tuple[Text | str, ...] = (
        Text(summaries[0].metric.replace(" ", "\n", 1)),
        "Samples\nsent",
        "Up",
        "Down",
    )
    table = Table(
        Column("Arm", overflow="fold"),
        *(Column(header, justify="right") for header in numbers),
        Column("Difference in points\n(95% interval)", overflow="fold"),
        box=box.SIMPLE_HEAD,
        pad_edge=False,
        collapse_padding=True,
    )
    for summary in summaries:
        cells = (
            summary.arm,
            format_accuracy(summary.mean),
            f"{summary.samples_sent:,.0f}",
            format_size(summary.uplink_bytes),
            format_size(summary.downlink_bytes),
            _describe_difference(summary),
        )
        # Rich would read markup in a plain string.
        table.add_row(*map(Text, cells))
    return table


def _describe_difference(summary: Summary) -> str:
    if summary.difference is None:
        return "baseline" if summary.baseline == summary.arm else "–"
    text = format_points(summary.difference)
    if summary.interval is not None:
        low, high = summary.interval
        text += f" ({format_points(low)} to {format_points(high)})"
    return f"{text}\nvs {summary.baseline}"


def _shared_seeds(arms: Arms) -> list[int]:
    seeds = sorted({result.seed for results in arms.values() for result in results})
    if not seeds:
        raise ValueError("there are no results to compare")
    for arm, results in arms.items():
        if sorted(result.seed for result in results) != seeds:
            raise ValueError(f"the arm {arm!r} needs exactly one result for each of seeds {seeds}")
    return seeds


def _baseline(arms: Arms, arm: str) -> str:
    for name, (result, *_) in arms.items():
        if result.selector == "random" and result.limit == arms[arm][0].limit:
            return name
    return next(iter(arms))


def _summarise(arms: Arms, arm: str, metric: Metric) -> Summary:
    results, baseline = arms[arm], _baseline(arms, arm)
    ours, theirs = _by_seed(results, metric), _by_seed(arms[baseline], metric)
    differences = []
    if ours and theirs and baseline != arm:
        differences = [ours[seed] - theirs[seed] for seed in ours]
    return Summary(
        arm=arm,
        seeds=len(results),
        metric=f"{'Test' if metric == 'score' else 'Stream'} {results[0].metric}",
        mean=fmean(ours.values()) if ours else None,
        uplink_bytes=fmean(result.uplink_bytes for result in results),
        downlink_bytes=fmean(result.downlink_bytes for result in results),
        samples_sent=fmean(result.samples_sent for result in results),
        baseline=baseline,
        difference=fmean(differences) if differences else None,
        interval=_interval(differences),
    )


def _by_seed(results: list[Result], metric: Metric) -> dict[int, float] | None:
    values = {result.seed: getattr(result, metric) for result in results}
    return None if None in values.values() else values


def _interval(differences: list[float]) -> tuple[float, float] | None:
    count = len(differences)
    if count < 2:
        return None
    margin = float(stats.t.ppf(0.975, count - 1)) * stdev(differences) / math.sqrt(count)
    return fmean(differences) - margin, fmean(differences) + margin


def _mean_curve(
    results: list[Result], metric: Metric, spent: Callable[[Round], int]
) -> list[tuple[float, float]]:
    """A seed with fewer rounds stays at its last, so that every point averages the same seeds."""
    runs = [result.rounds for result in results if result.rounds]
    points = []
    for index in range(max(map(len, runs), default=0)):
        rounds = [run[min(index, len(run) - 1)] for run in runs]
        accuracies = [getattr(each, metric) for each in rounds]
        if None not in accuracies:
            points.append((fmean(map(spent, rounds)), fmean(accuracies)))
    return points


def _write_rounds(arms: Arms, path: Path) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(("arm", "selector", "limit", "seed", *Round.__struct_fields__))
        for arm, results in arms.items():
            for result in results:
                names = [text_cell(text) for text in (arm, result.selector, result.limit)]
                for each in result.rounds:
                    writer.writerow((*names, result.seed, *msgspec.structs.astuple(each)))
