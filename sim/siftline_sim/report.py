"""A run's report: one HTML file that needs nothing else."""

import itertools
from collections.abc import Callable
from pathlib import Path

from siftline_sim import charts, gallery
from siftline_sim.charts import Curve, Figure
from siftline_sim.pages import write_page
from siftline_sim.results import Decision, Outcome, Result, Round


def write_report(outcome: Outcome, path: Path) -> None:
    result = outcome.result
    write_page(
        "report.html",
        path,
        title=outcome.title,
        result=result,
        figures=_figures(result),
        log=_log(result),
        cards=[gallery.card(each, outcome.layout, result.selector) for each in outcome.gallery],
    )


def _figures(result: Result) -> dict[str, Figure | None]:
    tested = result.score is not None

    def by_round(x: Callable[[Round], float]) -> list[Curve]:
        points = [(x(each), each.score if tested else each.stream_score) for each in result.rounds]
        name = "On the test data" if tested else "On the stream so far"
        return [Curve(name, [(at, accuracy) for at, accuracy in points if accuracy is not None])]

    stretches = [
        Curve("As served", [(each.end_s, each.score) for each in result.timeline]),
        Curve(
            "Never updating",
            [(each.end_s, each.initial_score) for each in result.timeline],
            reference=True,
        ),
    ]
    return {
        "uplink": charts.against_bytes(by_round(lambda each: each.uplink_bytes), "Bytes sent up"),
        "both": charts.against_bytes(
            by_round(lambda each: each.uplink_bytes + each.downlink_bytes), "Bytes up and down"
        ),
        "rounds": charts.against_time(by_round(lambda each: each.time_s), steps=tested),
        "timeline": charts.against_time(stretches),
        "choices": charts.events(_lanes(result)),
    }


def _lanes(result: Result) -> dict[str, list[float]]:
    def times(*kinds: str) -> list[float]:
        return [each.time_s for each in result.decisions if each.kind in kinds]

    return {
        "Scenario": [time_s for time_s, _ in result.changes],
        "Drift alarms": times("drift"),
        "Retrains": times("retrain"),
        "Oracle's retrains": result.oracle_retrains_s,
        "Recalls": times("recall"),
        "Rejections": times("reject"),
        "Rollbacks": times("rollback"),
    }


def _log(result: Result) -> list[tuple[Decision, int]]:
    """Each entry and how many it stands for: of keeps that the oracle shares, only a run's last."""
    changes = [Decision(time_s, "scenario", 0, what) for time_s, what in result.changes]
    rows = []
    entries = sorted([*changes, *result.decisions], key=lambda each: each.time_s)
    for agreed, group in itertools.groupby(entries, lambda e: e.kind == e.oracle == "keep"):
        run = list(group)
        rows += [(run[-1], len(run))] if agreed else [(each, 1) for each in run]
    return rows
