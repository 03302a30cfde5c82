"""A run's report: one HTML file that needs nothing else."""

import itertools
from collections.abc import Callable
from pathlib import Path

import jinja2
from plotly.offline import get_plotlyjs

from siftline_common.units import format_duration, format_size
from siftline_sim import charts, gallery
from siftline_sim.charts import Curve, Figure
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


def write_page(template: str, path: Path, **values: object) -> None:
    """Fill a template that extends page.html. Every value is escaped."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("siftline_sim"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "size": format_size,
        "duration": format_duration,
        "percent": format_accuracy,
        "points": format_points,
        "share": _format_share,
        "number": "{:,.0f}".format,
    }
    page = environment.get_template(template).render(plotly_js=get_plotlyjs, **values)
    path.parent.mkdir(parents=True, exist_ok=True)
    # The name of a skipped file need not be valid Unicode.
    path.write_text(page, encoding="utf-8", errors="backslashreplace")


def format_accuracy(accuracy: float | None) -> str:
    return "–" if accuracy is None else f"{accuracy:.2%}"


def format_points(difference: float) -> str:
    """A difference between accuracies, in percentage points."""
    return f"{100 * difference:+z.2f}".replace("-", "−")


def _format_share(part: float, whole: float) -> str:
    if not whole:
        return "–"
    return "under 0.1%" if 0 < part / whole < 0.001 else f"{part / whole:.1%}"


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
