"""A CSV file as columns of text: which line is the header, and which lines are rows.

The csv module does the parsing. Automatic dialect detection is not used, because with a title line
or ragged rows it gives up or loses rows. The caller knows some column names, and the delimiter and
the header are the ones that show those names.
"""

import csv
import gzip
import io
import itertools
import json
import math
import re
import zlib
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import numpy as np

from siftline_common.errors import InputError
from siftline_common.samples.labels import tidy
from siftline_common.schema import Array
from siftline_common.spreadsheets import cell_text

_DELIMITERS = ",;\t|"
_HEAD_ROWS = 50
_CHUNK_ROWS = 256
_PAGE_CELLS = 200_000
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?|summe|gesamt", re.IGNORECASE)


@dataclass(frozen=True)
class TextColumn:
    """Row i holds `texts[codes[i]]`, so each distinct text is kept and interpreted only once.

    `texts` are in order of first appearance, and `lines` has each row's line in the file.
    """

    name: str
    texts: list[str]
    codes: Array
    lines: Array

    def counts(self) -> list[int]:
        counts: list[int] = np.bincount(self.codes, minlength=len(self.texts)).tolist()
        return counts

    def place(self, code: int) -> str:
        """Where a text first appears, for a message."""
        return f"line {self.lines[np.argmax(self.codes == code)]}, column {self.name!r}"


@dataclass(frozen=True)
class Sheet:
    columns: list[TextColumn]
    delimiter: str
    notes: list[str]


def read_sheet(path: Path, known_names: Sequence[str]) -> Sheet:
    (sheet,) = read_sheets(path, known_names, math.inf)
    return sheet


def read_sheets(
    path: Path, known_names: Sequence[str], most_cells: float = _PAGE_CELLS
) -> Iterator[Sheet]:
    """The file a page at a time. The pages share one list of notes."""
    with _opened(path, '"CSV UTF-8"') as text:
        known = {tidy(name).casefold() for name in known_names}
        guesses = {delimiter: _find_header(text, delimiter, known) for delimiter in _DELIMITERS}
        delimiter = max(guesses, key=lambda delimiter: guesses[delimiter][0])
        rows = _rows(text, delimiter)
        head = list(itertools.islice(rows, guesses[delimiter][1] + 1))
        if not head:
            raise InputError("the file is empty")
        header_line, header = head[-1]
        notes = []
        if len(head) > 1:
            notes.append(f"the header is on line {header_line}; the lines above it are left out")
        body = _body(rows, header, delimiter, notes)
        if (columns := _page(header, body, most_cells)) is None:
            raise InputError(f"there are no rows under the header on line {header_line}")
        while following := _page(header, body, most_cells):
            yield Sheet(columns, delimiter, notes)
            columns = following
    _refuse_footer(columns)
    yield Sheet(columns, delimiter, notes)


def _page(
    header: list[str], body: Iterator[tuple[int, list[str]]], most_cells: float
) -> list[TextColumn] | None:
    codes_of: list[dict[str, int]] = [defaultdict(itertools.count().__next__) for _ in header]
    codes = [array("i") for _ in header]
    lines = array("i")
    while len(lines) * len(header) < most_cells and (
        chunk := list(itertools.islice(body, _CHUNK_ROWS))
    ):
        lines.extend([line for line, _ in chunk])
        for place, cells in enumerate(zip(*[row for _, row in chunk], strict=True)):
            codes[place].fromlist(list(map(codes_of[place].__getitem__, cells)))
    if not lines:
        return None
    return [
        TextColumn(
            tidy(cell_text(name)),
            list(map(cell_text, texts)),
            np.asarray(column),
            np.asarray(lines),
        )
        for name, texts, column in zip(header, codes_of, codes, strict=True)
    ]


def read_text(path: Path, form: str) -> io.StringIO:
    """`form` is what to save the file as, if it is in another encoding."""
    with _opened(path, form) as text:
        return io.StringIO(text.read())


@contextmanager
def _opened(path: Path, form: str) -> Iterator[TextIO]:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            # The standard library's one call that tells UTF-8, UTF-16 and UTF-32 apart.
            encoding = json.detect_encoding(file.read(4))
            file.seek(0)
            with io.TextIOWrapper(file, encoding) as text:
                try:
                    yield text
                except UnicodeDecodeError:
                    text.seek(0)
                    text.reconfigure(errors="replace")
                    line = next((n for n, each in enumerate(text, 1) if "\ufffd" in each), 1)
                    raise InputError(
                        f"line {line} is not UTF-8 text; save the file as {form}"
                    ) from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"it is damaged, or not a gzip file ({error})") from None


def _rows(text: TextIO, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, each with the line on which it starts."""
    text.seek(0)
    # Without `strict`, a quote that is never closed swallows the rest of the file.
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for row in reader:
            if row and (row[0].strip() or "".join(row).strip()):
                if reader.line_num > line:
                    _refuse_swallowed_rows(row, delimiter)
                yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"line {line}: a quoted cell does not end where it should ({error}); "
            'close the quote, and write a quote inside a cell as ""'
        ) from None


def _refuse_swallowed_rows(row: list[str], delimiter: str) -> None:
    if any("\n" in cell and cell.count(delimiter) >= max(2, len(row) - 1) for cell in row):
        raise csv.Error("it takes in what looks like the next row")


def _find_header(text: TextIO, delimiter: str, known: set[str]) -> tuple[tuple[int, int, int], int]:
    """How well this delimiter fits, and the number of rows above the header."""
    rows = []
    try:
        for _, row in itertools.islice(_rows(text, delimiter), _HEAD_ROWS):
            rows.append([name for cell in row if (name := tidy(cell).casefold())])
    except InputError:
        pass  # Either the wrong delimiter, or a fault that reading the rows will report.
    if not rows:
        return (0, 0, 0), 0
    usual_width = Counter(map(len, rows)).most_common(1)[0][0]
    matches = [len(known.intersection(row)) if 2 * len(row) > usual_width else -1 for row in rows]
    above = matches.index(max(matches))
    width = len(rows[above])
    agreeing = sum(len(row) == width for row in rows) if width > 1 else 0
    return (matches[above], agreeing, width), above


def _body(
    rows: Iterator[tuple[int, list[str]]], header: list[str], delimiter: str, notes: list[str]
) -> Iterator[tuple[int, list[str]]]:
    """The rows under the header, each as wide as it is."""
    width = len(header)
    named = max(place for place, name in enumerate(header, 1) if name.strip())
    short, repeats = [], []
    for line, row in rows:
        if row == header:
            repeats.append(line)
            continue
        if len(row) > named and "".join(row[named:]).strip():
            raise InputError(
                f"line {line} has {len(row)} cells, and the header names {named}; "
                f"name every column, and put quotes around a cell that contains {delimiter!r}"
            )
        if len(row) != width:
            if len(row) == 1 and named > 2:
                raise InputError(
                    f"line {line} has one cell, {row[0][:40]!r}, and the header has {named}; "
                    "if it is not a row of data, remove it"
                )
            if len(row) < named:
                short.append(line)
            row = (row + [""] * width)[:width]
        yield line, row
    if short:
        notes.append(
            f"rows shorter than the header end in empty cells: {len(short):,}, "
            f"the first on line {short[0]}"
        )
    if repeats:
        notes.append(f"repeats of the header are left out, the first on line {repeats[0]}")


def _refuse_footer(columns: list[TextColumn]) -> None:
    """A row of totals would pass for a sample, with values far beyond all the others."""
    for column in columns:
        code = column.codes[-1]
        text = tidy(column.texts[code])
        if _TOTAL.fullmatch(text) and np.count_nonzero(column.codes == code) == 1:
            raise InputError(f"{column.place(code)}: {text!r} starts a row of totals; remove it")
        if text:
            return
