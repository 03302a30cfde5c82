"""What moved, in plain words. Every `before` and `after` holds the shares of a histogram's bins."""

from collections.abc import Sequence

import numpy as np

from siftline_common.protocol.reports import CONFIDENCE_BINS
from siftline_common.schema import Array
from siftline_common.summaries.views import has_direction


def of_view(before: Array, after: Array, name: str) -> str:
    return f"{name} {_direction(before, after) if has_direction(name) else 'changed'}"


def of_predictions(before: Array, after: Array, classes: Sequence[str]) -> str:
    """With more classes than bins, class c is counted in bin c modulo the bins."""
    moved = int(np.abs(np.sqrt(after) - np.sqrt(before)).argmax())
    first, *others = classes[moved :: len(before)] or ["a new class"]
    more = f" and {len(others)} more" if others else ""
    return f"answers of “{first}”{more} {_change(before[moved], after[moved])}"


def of_confidence(before: Array, after: Array) -> str:
    if _direction(before, after) == "changed":
        return "confidence changed"
    middles = (np.arange(len(before)) + 0.5) / CONFIDENCE_BINS
    return f"confidence {_change((before * middles).sum(), (after * middles).sum())}"


def of_errors(before: Array, after: Array) -> str:
    """The bins are right answers and wrong ones."""
    return f"errors {_change(before[1], after[1])}"


def _direction(before: Array, after: Array) -> str:
    # The share that crossed each edge upwards. Where these differ in sign, the spread changed.
    crossed = (before - after).cumsum()
    if abs(crossed.sum()) <= 0.5 * np.abs(crossed).sum():
        return "changed"
    return "rose" if crossed.sum() > 0 else "fell"


def _change(before: float, after: float) -> str:
    digits = 0 if abs(after - before) >= 0.02 else 1 if abs(after - before) >= 0.002 else 3
    return f"{'rose' if after > before else 'fell'} from {before:.{digits}%} to {after:.{digits}%}"
