"""Filling the templates, and how figures are written on pages and in the terminal."""

from pathlib import Path

import jinja2
from plotly.offline import get_plotlyjs

from siftline_common.units import format_duration, format_size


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
        "counted": counted,
        "number": "{:,.0f}".format,
    }
    page = environment.get_template(template).render(plotly_js=get_plotlyjs, **values)
    path.parent.mkdir(parents=True, exist_ok=True)
    # The name of the data need not be valid Unicode.
    path.write_text(page, encoding="utf-8", errors="backslashreplace")


def format_accuracy(accuracy: float | None) -> str:
    return "–" if accuracy is None else f"{accuracy:.2%}"


def format_points(difference: float) -> str:
    """A difference between accuracies, in percentage points."""
    return f"{100 * difference:+z.2f}".replace("-", "−")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _format_share(part: float, whole: float) -> str:
    if not whole:
        return "–"
    return "under 0.1%" if 0 < part / whole < 0.001 else f"{part / whole:.1%}"
