"""A table's rows as a caller passes them: by column name, or by position."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from siftline_common.errors import InputError
from siftline_common.samples.cells import Categories, cell_number, finite_float32, list_names
from siftline_common.samples.labels import tidy
from siftline_common.schema import Array, Table


class RowCoder:
    """The look-up tables of one layout, built once."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self._names = [column.name for column in table.columns]
        self._readers: list[Callable[[Any], float]] = [
            cell_number if column.categories is None else Categories(column).position
            for column in table.columns
        ]
        self._positions = [
            (place, frozenset(map(float, range(len(column.categories)))))
            for place, column in enumerate(table.columns)
            if column.categories is not None and not column.room
        ]

    def code(self, rows: Sequence[Any]) -> Array:
        """N×D prepared rows."""
        return finite_float32([self._numbers(row) for row in rows]).reshape(-1, len(self._names))

    def forget_unknown(self, batch: Array) -> None:
        """In rows that came coded, turn what is not a category's position into NaN."""
        for place, positions in self._positions:
            if len(batch) > 1:
                batch[~np.isin(batch[:, place], list(positions)), place] = math.nan
            elif len(batch) and batch.item(place) not in positions:
                batch[0, place] = math.nan

    def _numbers(self, row: Any) -> Any:
        if hasattr(row, "keys"):
            cells = self._by_name(row if type(row) is dict else dict(row))
        else:
            cells = self._by_position(row)
            if isinstance(cells, np.ndarray) and cells.dtype.kind in "biuf":
                coded = finite_float32(cells[None])
                self.forget_unknown(coded)
                return coded[0]
        numbers: list[float] = []
        try:
            for read, cell in zip(self._readers, cells, strict=True):
                numbers.append(read(cell))
        except InputError as error:
            raise InputError(f"column {self._names[len(numbers)]!r}: {error}") from None
        return numbers

    def _by_name(self, row: dict[Any, Any]) -> Any:
        try:
            return [row[name] for name in self._names]
        except KeyError:
            row = {tidy(str(key)): value for key, value in row.items()}
        spare = {key.casefold(): key for key in row.keys() - self._names}
        keys = [name if name in row else spare.get(name.casefold()) for name in self._names]
        if None in keys:
            raise InputError(
                f"the row has no column {self._names[keys.index(None)]!r} (pass None for a "
                f"missing value); it has {list_names(list(row))}"
            )
        return [row[key] for key in keys]

    def _by_position(self, row: Any) -> Any:
        if hasattr(row, "__array__"):
            row = np.asarray(row)
            shape = row.shape
        elif isinstance(row, Sequence) and not isinstance(row, str | bytes):
            shape = (len(row),)
        else:
            raise InputError(
                f"a row is a mapping by column name, a list or an array, not a {type(row).__name__}"
            )
        if shape != (len(self._names),):
            raise InputError(
                f"a row has {len(self._names)} values ({list_names(self._names)}), "
                f"and this one has the shape {shape}"
            )
        return row
