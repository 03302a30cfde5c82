"""What the files of an import say, sample by sample."""

import functools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np

from siftline_central.exchange.ids import MODEL_LABELLED, SampleId, Stamp, label_hash
from siftline_central.exchange.writing import BY, ID, STAMP, WAS, label_column
from siftline_common.errors import InputError
from siftline_common.samples.cells import is_missing, list_names, read_number
from siftline_common.samples.folders import folder_label, folder_names, walk_images
from siftline_common.samples.images import prepare_image
from siftline_common.samples.readers import other_kind, read_data
from siftline_common.samples.sheets import Sheet, read_sheets, read_text
from siftline_common.samples.tables import cell_labels, find_column, sheet_inputs
from siftline_common.schema import Array, Images, Layout, Table


class Entry(NamedTuple):
    """`untouched` is whether the label is as it was exported, or None if that is not known.

    `sample` gives the prepared sample, where the file holds it. `exported` is the hash of the label
    that it had at the export.
    """

    place: str
    label: str | None
    id: SampleId | None = None
    untouched: bool | None = None
    model_labelled: bool = False
    sample: Callable[[], Array] | None = None
    exported: str | None = None

    @classmethod
    def stamped(
        cls, place: str, label: str | None, text: str, sample: Callable[[], Array]
    ) -> "Entry":
        if (stamp := Stamp.find(text)) is None:
            return cls(place, label, sample=sample)
        untouched = None if stamp.label_hash is None else stamp.label_hash == label_hash(label)
        model_labelled = stamp.model_labelled and bool(untouched)
        return cls(place, label, stamp.id, untouched, model_labelled, sample, stamp.label_hash)


class UnreadableImageError(InputError):
    """One such file is skipped, and stops no import."""


def folder_entries(
    root: Path, layout: Layout, known: tuple[str, ...], notes: list[str]
) -> Iterator[Entry]:
    if not isinstance(layout, Images):
        raise other_kind("a folder of images", layout)
    shortened = {name: label for label, name in folder_names(known).items()}
    label_of = functools.lru_cache(4096)(lambda name: shortened.get(name) or folder_label(name))
    for path, folder in walk_images(root, notes):
        place, sample = str(path.relative_to(root)), functools.partial(_image, path, layout)
        if folder is None:  # outside the class folders, it neither gives a label nor takes one away
            stamp = Stamp.find(path.name)
            yield Entry(place, None, stamp.id if stamp else None, sample=sample)
        else:
            yield Entry.stamped(place, label_of(folder), path.name, sample)


def _image(path: Path, layout: Images) -> Array:
    try:
        return prepare_image(path, layout)
    except InputError as error:
        raise UnreadableImageError(str(error)) from None


def array_entries(path: Path, layout: Layout, notes: list[str]) -> Iterator[Entry]:
    """Of an .npz or .svm file, which must fit in memory."""
    try:
        data = read_data(path, layout=layout)
    except InputError as error:
        raise InputError(str(error).removeprefix(f"{path}: ")) from None
    if data.test is not None:
        notes.append("its test samples are left out")
    if path.suffix.lower() == ".npz":
        with np.load(path) as archive:
            stamps = archive[STAMP].astype(str).tolist() if STAMP in archive else []
    else:
        lines = (line.partition("#") for line in read_text(path, "UTF-8"))
        stamps = [comment for row, _, comment in lines if row.strip()]
    if stamps and len(stamps) != len(data.train):
        raise InputError(f"{STAMP} has {len(stamps):,} values for {len(data.train):,} samples")
    for row, label in enumerate(data.train.labels):
        sample = functools.partial(data.train.inputs.__getitem__, row)
        yield Entry.stamped(f"sample {row}", label, stamps[row] if stamps else "", sample)


def table_entries(
    path: Path, layout: Layout, known: tuple[str, ...], label: str | None, notes: list[str]
) -> Iterator[Entry]:
    inputs = [column.name for column in layout.columns] if isinstance(layout, Table) else []
    labels = [label] if label else [label_column(layout), *{"label"}.difference(inputs)]
    for sheet in read_sheets(path, [ID, WAS, BY, *labels, *inputs]):
        yield from _Page(sheet, layout, known, labels, inputs, asked=bool(label)).entries()
        notes += [note for note in sheet.notes if note not in notes]


class _Page:
    def __init__(
        self,
        sheet: Sheet,
        layout: Layout,
        known: tuple[str, ...],
        labels: list[str],
        inputs: list[str],
        *,
        asked: bool,
    ) -> None:
        self._sheet, self._layout, self._known = sheet, layout, known
        self._names = [column.name for column in sheet.columns]
        self._holds_samples = any(find_column(name, self._names) is not None for name in inputs)
        self._ids = find_column(ID, self._names)
        if self._ids is None:  # the column may have been renamed
            firsts = (Stamp.find(column.texts[0]) for column in sheet.columns)
            self._ids = next((place for place, first in enumerate(firsts) if first), None)
        found = (find_column(name, self._names, inputs) for name in labels)
        self._labels = next((place for place in found if place is not None), None)
        columns = f"the columns are {list_names(self._names)}"
        if self._ids is None and not self._holds_samples:
            raise InputError(
                f"there is no column {ID!r} of sample ids, as `export` writes"
                + (f", and no column {inputs[0]!r}; {columns}" if inputs else f"; {columns}")
            )
        if self._labels is None and (asked or self._ids is not None):
            raise InputError(f"there is no column {labels[0]!r}; name it with --label; {columns}")
        if self._labels is None:
            sheet.notes.append(f"there is no column {labels[0]!r}, so the rows are unlabelled")

    def entries(self) -> Iterator[Entry]:
        lines = self._sheet.columns[0].lines.tolist()
        was_place = find_column(WAS, self._names)
        ids, makers = self._texts(self._ids), self._texts(find_column(BY, self._names))
        labels, exported = self._label_cells(self._labels), self._label_cells(was_place)
        for row, (line, text, label) in enumerate(zip(lines, ids, labels, strict=True)):
            stamp = Stamp.find(text) if text else None
            if stamp is None and (text.strip() or not self._holds_samples):
                raise InputError(
                    f"line {line}: {text[:40]!r} is not a sample id, as `export` writes"
                )
            untouched = None if was_place is None or stamp is None else label == exported[row]
            if label and label not in self._known and is_missing(label):
                label, untouched = None, None  # a failed look-up must not take a label away
            if not (stamp or label) and np.isnan(self._inputs[row]).all():
                continue  # as a row of dashes, or of units that only the other columns have
            yield Entry(
                f"line {line}",
                label,
                stamp.id if stamp else None,
                untouched,
                makers[row].strip().lower() == MODEL_LABELLED and untouched is not False,
                functools.partial(self._sample, row) if self._holds_samples else None,
                None if was_place is None else label_hash(exported[row]),
            )

    def _texts(self, place: int | None) -> list[str]:
        if place is None:
            return [""] * len(self._sheet.columns[0].lines)
        column = self._sheet.columns[place]
        return [column.texts[code] for code in column.codes.tolist()]

    def _label_cells(self, place: int | None) -> list[str | None]:
        if place is None:
            return [None] * len(self._sheet.columns[0].lines)
        column = self._sheet.columns[place]
        labels = [label and self._restored(label) for label in cell_labels(column)]
        return [labels[code] for code in column.codes.tolist()]

    def _restored(self, label: str) -> str:
        """A spreadsheet saves the class 007 as 7, and 0.50 as 0.5 or 0,5.

        Label Studio's own CSV has the names as its config spells them.
        """
        if label in self._known or not re.search(r"\d", label):
            return label
        if unquote(label) in self._known:
            return unquote(label)
        number = read_number(label, "," if "," in label else ".")
        equal = [name for name in self._known if number == read_number(name, ".")]
        return equal[0] if number is not None and len(equal) == 1 else label

    def _sample(self, row: int) -> Array:
        return np.asarray(self._inputs[row])

    @functools.cached_property
    def _inputs(self) -> Array:
        """Only new rows need them, so what a spreadsheet did to other rows' cells harms nothing."""
        assert isinstance(self._layout, Table)
        return sheet_inputs(self._sheet, self._layout, self._sheet.notes)
