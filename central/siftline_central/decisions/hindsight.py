"""Stored periods as CARA's staleness matrix, and what its oracle makes of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from siftline_central.decisions.cara import oracle
from siftline_central.decisions.staleness import completed
from siftline_central.store.journal import Period
from siftline_common.schema import Array


@dataclass(frozen=True)
class Matrix:
    """A release trained before the first period has an empty row of its own ahead of them."""

    staleness: Array
    columns: dict[int, int]  # by release
    first_row: int  # of a period


def matrix_of(periods: Sequence[Period], trained_after: Mapping[int, int]) -> Matrix:
    """`trained_after` gives, by release, the last period that had ended when it was trained."""
    first = periods[0].number
    releases = sorted({n for period in periods for n in (period.release, *period.rivals)})
    # Of two releases from one period, the later gets its column.
    owners = {trained_after.get(n, 0): n for n in releases}
    placed = {n: number - first for number, n in owners.items() if number >= first}
    earlier = [n for n in releases if n not in placed]
    columns = {n: i for i, n in enumerate(earlier)}
    columns |= {n: len(earlier) + row for n, row in placed.items()}
    staleness = np.full((len(earlier) + len(periods),) * 2, np.nan)
    for release, column in columns.items():
        if trained_after.get(release, -1) >= first - 1 and column < len(staleness) - 1:
            staleness[column, column] = 0
    for row, period in enumerate(periods, len(earlier)):
        for release, cost in {**period.rivals, period.release: period.staleness}.items():
            if columns[release] < row:
                staleness[row, columns[release]] = cost
    return Matrix(staleness, columns, len(earlier))


def oracle_retrains(periods: Sequence[Period], trained_after: Mapping[int, int]) -> list[Period]:
    """The periods after which retraining would have cost least, on the measured staleness."""
    if not periods:
        return []
    matrix = matrix_of(periods, trained_after)
    cost = float(np.mean([period.retrain_cost for period in periods]))
    rows = oracle(completed(matrix.staleness), cost).retrains
    return [periods[row - matrix.first_row] for row in rows if row >= matrix.first_row]
