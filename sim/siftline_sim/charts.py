"""Charts, as the plain data that plotly.js draws."""

import html
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from siftline_common.units import format_duration, format_size

Figure = dict[str, Any]

# Okabe and Ito's colours, which stay apart under colour blindness, less their faint yellow.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#1c2530")
_DASHES = ("solid", "dash", "dashdot")
_GREY = "#8793a1"
_GRID = "#e8ecf0"
_MOST_MARKERS = 30
_LEGEND_ROW_PX = 20


@dataclass(frozen=True)
class Curve:
    """Accuracies from 0 to 1 against bytes or seconds. A `reference` is drawn in the background."""

    name: str
    points: Sequence[tuple[float, float]]
    reference: bool = False


def against_bytes(curves: Sequence[Curve], x_title: str) -> Figure | None:
    """None when there is nothing to draw."""
    ends = [curve.points[-1][0] for curve in curves if curve.points]
    if not ends:
        return None
    traces = _traces(curves)
    for trace in traces:
        trace["text"] = [format_size(x) for x in trace["x"]]
    axis: dict[str, Any] = {"tickformat": "~s", "ticksuffix": "B", "nticks": 6}
    # A curve that sends everything would otherwise squeeze the others against the axis.
    if 0 < 10 * min(ends) < max(ends):
        axis |= {"type": "log", "dtick": 1}
        x_title += " (log scale)"
    elif max(ends) == 0:
        axis["range"] = [0, 1000]  # left alone, plotly would count in thousandths of a byte
    else:
        axis["rangemode"] = "tozero"
    return _figure(traces, x_title, axis)


def against_time(curves: Sequence[Curve], *, steps: bool = False) -> Figure | None:
    """With `steps`, each value holds until the next. None when there is nothing to draw."""
    ends = [curve.points[-1][0] for curve in curves if curve.points]
    if not ends:
        return None
    unit, unit_s = _time_unit(max(ends))
    traces = _traces(curves)
    for trace in traces:
        trace["text"] = [format_duration(x) for x in trace["x"]]
        trace["x"] = [x / unit_s for x in trace["x"]]
        trace["line"]["shape"] = "hv" if steps else "linear"
    return _figure(traces, f"Time ({unit})", {"rangemode": "tozero"})


def events(lanes: Mapping[str, Sequence[float]]) -> Figure | None:
    """A row of marks for each lane that has any times. None when none has."""
    lanes = {name: times_s for name, times_s in lanes.items() if times_s}
    if not lanes:
        return None
    unit, unit_s = _time_unit(max(map(max, lanes.values())))
    traces = [
        {
            "type": "scatter",
            "x": [time_s / unit_s for time_s in times_s],
            "y": [name] * len(times_s),
            "text": [format_duration(time_s) for time_s in times_s],
            "mode": "markers",
            "marker": {"symbol": "line-ns-open", "size": 14, "color": colour, "line": {"width": 2}},
            "cliponaxis": False,
            "hovertemplate": "%{text}<extra></extra>",
        }
        for (name, times_s), colour in zip(lanes.items(), itertools.cycle(_COLOURS))
    ]
    figure = _figure(traces, f"Time ({unit})", {"rangemode": "tozero"}, {"autorange": "reversed"})
    figure["layout"] |= {"height": 70 + 30 * len(lanes), "showlegend": False}
    return figure


def _time_unit(longest_s: float) -> tuple[str, int]:
    units = (("days", 86_400), ("hours", 3600), ("minutes", 60))
    return next((each for each in units if longest_s >= 3 * each[1]), ("seconds", 1))


def _traces(curves: Sequence[Curve]) -> list[dict[str, Any]]:
    styles = itertools.cycle(itertools.product(_DASHES, _COLOURS))
    traces = []
    for curve in curves:
        # An empty curve uses up its style, so that a name has one colour in every chart.
        dash, colour = ("dot", _GREY) if curve.reference else next(styles)
        if not curve.points:
            continue
        count = len(curve.points)
        marked = count == 1 or (count <= _MOST_MARKERS and not curve.reference)
        traces.append(
            {
                "type": "scatter",
                # Plotly reads tags, links included, in every label.
                "name": html.escape(curve.name, quote=False),
                "x": [x for x, _ in curve.points],
                "y": [y for _, y in curve.points],
                "mode": "lines+markers" if marked else "lines",
                "line": {"color": colour, "dash": dash, "width": 2},
                "marker": {"size": 6},
                "cliponaxis": False,
                "hovertemplate": "%{y:.2%} at %{text}",
            }
        )
    return traces


def _accuracy_range(traces: list[dict[str, Any]]) -> list[float]:
    """Plotly's own range passes 100% around a flat curve."""
    values = [y for trace in traces for y in trace["y"]]
    margin = max(0.06 * (max(values) - min(values)), 0.001)
    return [max(0, min(values) - margin), min(1, max(values) + margin)]


def _figure(
    traces: list[dict[str, Any]],
    x_title: str,
    x_axis: dict[str, Any],
    y_axis: dict[str, Any] | None = None,
) -> Figure:
    # Fixed ranges leave a finger free to scroll the page.
    axis = {"gridcolor": _GRID, "zeroline": False, "fixedrange": True, "automargin": True}
    return {
        "data": traces,
        "layout": {
            "height": 280 + _LEGEND_ROW_PX * len(traces),
            "margin": {"l": 44, "r": 16, "t": 8, "b": 44},
            "font": {"family": "system-ui, sans-serif", "size": 12, "color": "#46525f"},
            "xaxis": axis
            | x_axis
            | {"title": {"text": x_title, "standoff": 8, "font": {"size": 12}}},
            "yaxis": axis | (y_axis or {"tickformat": ".2~%", "range": _accuracy_range(traces)}),
            "showlegend": len(traces) > 1,
            "legend": {"orientation": "h", "x": 0, "y": 1.02, "yanchor": "bottom"},
            "hoverlabel": {"namelength": -1},
            "dragmode": False,
        },
    }
