"""Tables in CSV files: which column is the label, the site or an input."""

import difflib
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from siftline_common.errors import InputError
from siftline_common.samples.cells import is_missing, list_names
from siftline_common.samples.columns import column_values, decimal_marks, infer_column
from siftline_common.samples.dataset import Data, Dataset
from siftline_common.samples.labels import label_text, tidy, usual_spellings
from siftline_common.samples.sheets import Sheet, TextColumn, read_sheet
from siftline_common.schema import Array, Table

OWN_PREFIX = "siftline_"  # of the columns that an export adds; one of them repeats the label


def read_table(
    path: Path,
    label: str | None,
    site: str | None,
    ignore: Sequence[str],
    *,
    unlabelled: bool = False,
) -> Data:
    """Read a file, and infer its layout."""
    sheet = read_sheet(path, [name for name in (label, site, *ignore) if name])
    names = [column.name for column in sheet.columns]
    if not label and (not unlabelled or find_column("label", names) is not None):
        raise InputError(f"name the label column with --label; the columns are {list_names(names)}")
    label_place = _place(label, names, "--label") if label else None
    site_place = _place(site, names, "--site-column") if site else None
    if label and label_place == site_place:
        raise InputError(f"column {label!r} cannot be both the label and the site")
    unused = {label_place, site_place}
    unused.update(place for place, name in enumerate(names) if name.startswith(OWN_PREFIX))
    for name in ignore:
        # A name that the header repeats can still be ignored.
        twins = [place for place, other in enumerate(names) if other == name]
        unused.update(twins or [_place(name, names, "--ignore")])

    notes = list(sheet.notes)
    inputs = []
    for place, cells in enumerate(sheet.columns):
        if place not in unused and cells.name:
            find_column(cells.name, names)  # Refuses a name that is there twice.
            inputs.append(cells)
        elif place not in unused and any(map(str.strip, cells.texts)):
            notes.append(f"column {place + 1} has no name, and is left out")
    inferred = [
        found
        for cells, mark in zip(inputs, decimal_marks(inputs, sheet.delimiter), strict=True)
        if (found := infer_column(cells, mark, notes))
    ]
    if not inferred:
        raise InputError("; ".join(["no column is left to learn from", *notes]))
    if label_place is None:
        notes.append("the rows are unlabelled; if a column holds labels, name it with --label")
    label = "label" if label_place is None else names[label_place]
    layout = Table(tuple(column for column, _ in inferred), label)
    values = np.stack([values for _, values in inferred], axis=1)
    return _data(sheet, layout, values, label_place, site_place, notes)


def read_table_as(path: Path, layout: Table, label: str | None, site: str | None) -> Data:
    """Read a file that has the columns of a known layout, with or without labels and sites."""
    wanted = [column.name for column in layout.columns]
    label = label or layout.label_column
    sheet = read_sheet(path, [name for name in (label, site, *wanted) if name])
    names, notes = [column.name for column in sheet.columns], list(sheet.notes)
    values = sheet_inputs(sheet, layout, notes)
    label_place = find_column(label, names, wanted) if label else None
    if label and label_place is None:
        notes.append(f"there is no column {label!r}, so the rows are unlabelled")
    site_place = find_column(site, names) if site else None
    return _data(sheet, layout, values, label_place, site_place, notes)


def sheet_inputs(sheet: Sheet, layout: Table, notes: list[str]) -> Array:
    """The prepared rows."""
    wanted, names = [c.name for c in layout.columns], [c.name for c in sheet.columns]
    inputs = []
    for name in wanted:
        place = find_column(name, names, wanted)
        if place is None:
            raise InputError(
                f"there is no column {name!r}, which the model needs; "
                f"the columns are {list_names(names)}"
            )
        inputs.append(sheet.columns[place])
    marks = decimal_marks(inputs, sheet.delimiter)
    values = [
        column_values(cells, column, mark, notes)
        for cells, column, mark in zip(inputs, layout.columns, marks, strict=True)
    ]
    return np.stack(values, axis=1)


def find_column(name: str, names: Sequence[str], taken: Sequence[str] = ()) -> int | None:
    """The place of `name` among tidy `names`.

    Letter case is forgiven, except towards a name that `taken` lists as another column's.
    """
    name = tidy(name)
    places = [place for place, other in enumerate(names) if other == name] or [
        place
        for place, other in enumerate(names)
        if other.casefold() == name.casefold() and other not in taken
    ]
    if len(places) > 1:
        raise InputError(
            f"columns {places[0] + 1} and {places[1] + 1} are both named {name!r}; rename one"
        )
    return places[0] if places else None


def _place(name: str, names: Sequence[str], option: str) -> int:
    place = find_column(name, names)
    if place is not None:
        return place
    by_folded = {other.casefold(): other for other in names}
    near = difflib.get_close_matches(name.casefold(), by_folded, 1)
    hint = f"the nearest is {by_folded[near[0]]!r}" if near else f"it has {list_names(names)}"
    raise InputError(f"{option}: there is no column {name!r}; {hint}")


def _data(
    sheet: Sheet,
    layout: Table,
    inputs: Array,
    label_place: int | None,
    site_place: int | None,
    notes: list[str],
) -> Data:
    labels = np.full(len(inputs), None)
    if label_place is not None:
        labels = _labels(sheet.columns[label_place], notes)
    sites = None if site_place is None else _sites(sheet.columns[site_place], notes)
    return Data(Dataset(layout, inputs, labels, sites), notes=notes)


def cell_labels(cells: TextColumn) -> list[str | None]:
    names = []
    for code, text in enumerate(cells.texts):
        try:
            names.append(label_text(re.sub(r"^\s*(-?\d+),00?\s*$", r"\1", text)))
        except InputError as error:
            raise InputError(f"{cells.place(code)}: {error}") from None
    return names


def _for_each_row(cells: TextColumn, names: list[str | None], notes: list[str]) -> Array:
    counts: Counter[str] = Counter()
    for name, count in zip(names, cells.counts(), strict=True):
        if name:
            counts[name] += count
    usual = usual_spellings(counts)
    if merged := [f"{name!r} as {usual[name]!r}" for name in usual if name != usual[name]]:
        notes.append(f"column {cells.name!r} is read with {list_names(merged, 6)}")
    return np.array([name and usual[name] for name in names], object).take(cells.codes)


def _labels(cells: TextColumn, notes: list[str]) -> Array:
    names = cell_labels(cells)
    # These look like marks of a missing value, but "Na" is sodium, and "-" is a class beside "+".
    spared = {"Na", "-"} if "+" in names else {"Na"}
    marks = {name for name in names if name and is_missing(name)} - spared
    classes = {name for name in names if name} - marks
    if "NA" in marks and len(classes) > 1 and all(re.fullmatch("[A-Z]{2}", c) for c in classes):
        raise InputError(
            f"{cells.place(names.index('NA'))}: among labels such as {min(classes)!r}, 'NA' could "
            "be a class or mean no label; rename the class, or empty these cells"
        )
    if marks:
        listed = list_names(sorted(map(repr, marks)))
        notes.append(f"rows with {listed} in column {cells.name!r} are read as unlabelled")
    return _for_each_row(cells, [None if name in marks else name for name in names], notes)


def _sites(cells: TextColumn, notes: list[str]) -> Array:
    names = cell_labels(cells)
    if None in names:
        raise InputError(f"{cells.place(names.index(None))}: the row names no site")
    return _for_each_row(cells, names, notes)
