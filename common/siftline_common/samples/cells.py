"""A table's cells as the numbers that a model takes. Files and live rows both come through here."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from siftline_common.errors import InputError
from siftline_common.samples.labels import fold, scalar_text, tidy
from siftline_common.samples.open_categories import code_of
from siftline_common.schema import Array, Column

_MISSING = frozenset(
    {"", "-", "--", "–", "—", "?", ".", "na", "n/a", "n.a.", "<na>", "nan", "null", "\\n"}
    | {"#n/a", "#div/0!", "#value!", "#num!", "#ref!", "#name?", "#null!"}
)
_CURRENCY = re.compile(r"^([-+]?)[$€£¥₹] ?| ?[$€£¥₹]$")
_NUMBER = {
    mark: re.compile(
        rf"[-+]?(?:\d*|[1-9]\d{{0,2}}(?:[{group} '\u2019]\d{{3}})+)"
        rf"(?:[{mark}]\d*)?(?:[eE][-+]?\d+)?"
    )
    for mark, group in (".,", ",.")
}
_FULL_WIDTH = {ord(c) + 0xFEE0: c for c in "+-.,%0123456789"}
_AS_PYTHON = {
    ".": str.maketrans("", "", ", '\u2019"),
    ",": str.maketrans(",", ".", ". '\u2019"),
}


def is_missing(text: str) -> bool:
    """Whether a tidy cell says "no value". "None" does not: it is often a category."""
    return text.lower() in _MISSING


def read_number(text: str, mark: str) -> float | None:
    """A number as spreadsheets show it, with this decimal mark. NaN if missing, None if text.

    >>> read_number("1.234,5", ","), read_number("$1,200", "."), read_number("5%", ".")
    (1234.5, 1200.0, 0.05)
    """
    if "_" in text:  # Python reads the code "1_2" as twelve.
        return None
    if mark == "." or "." not in text:
        try:
            return float(text)
        except ValueError:
            pass
    text = tidy(text).replace("−", "-").translate(_FULL_WIDTH)
    if is_missing(text) or text.lower() == "none":
        return math.nan
    divisor = 1
    if text[0] == "(" and text[-1] == ")":
        text, divisor = text[1:-1], -1
    if text.endswith("%"):
        text, divisor = text[:-1].rstrip(), divisor * 100
    text = _CURRENCY.sub(r"\1", text)
    if not _NUMBER[mark].fullmatch(text):
        return None
    try:
        return float(text.translate(_AS_PYTHON[mark])) / divisor
    except ValueError:
        return None


def cell_number(value: Any) -> float:
    """The number in a cell that stands alone, with no file around it to show the decimal mark."""
    if value is None:
        return math.nan
    if not isinstance(value, str):
        try:
            return float(value)
        except OverflowError:
            return math.nan
        except (TypeError, ValueError):
            value = scalar_text(value)
    point = read_number(value, ".")
    if point is not None and "," not in value:
        return point
    comma = read_number(value, ",")
    if point is not None and comma is not None:
        raise InputError(f"the comma in {value!r} could mark decimals or thousands; pass a number")
    number = comma if point is None else point
    if number is None:
        raise InputError(f"{value[:40]!r} is not a number")
    return number


class Categories:
    """Positions among a column's categories, or an open column's codes. Any other is NaN."""

    def __init__(self, column: Column) -> None:
        names, self._open = column.categories or (), bool(column.room)
        self._positions = {fold(name): float(place) for place, name in enumerate(names)}

    def position(self, value: object) -> float:
        text = scalar_text(value)
        if self._open:
            return math.nan if is_missing(text) else float(code_of(text))
        return self._positions.get(fold(text), math.nan)


def finite_float32(values: Any) -> Array:
    """A fresh array in which whatever is infinite, or too large for float32, is missing."""
    with np.errstate(over="ignore"):
        numbers = np.array(values, np.float32, order="C")
    numbers[np.isinf(numbers)] = np.nan
    return numbers


def list_names(names: Sequence[str], most: int = 20) -> str:
    """Long lists keep both ends, since the label is usually first or last."""
    names = [name for name in names if name]
    if len(names) > most:
        names = [*names[: most // 2], f"({len(names) - most} more)", *names[-most // 2 :]]
    return ", ".join(names) or "none"
