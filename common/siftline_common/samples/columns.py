"""What a file's columns of text hold: numbers, categories, or nothing that a model can use."""

import math
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from siftline_common.errors import InputError
from siftline_common.samples.cells import Categories, finite_float32, is_missing, read_number
from siftline_common.samples.labels import natural_order, scalar_text, usual_spellings
from siftline_common.samples.open_categories import MAX_CATEGORY_CHARACTERS
from siftline_common.samples.sheets import TextColumn
from siftline_common.schema import Array, Column

MAX_CATEGORIES = 100

# With fewer distinct values than this, a column says too little about itself to be an identifier.
_MANY = 20
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE_OR_TIME = re.compile(
    rf"(?:[a-z]+,? )?(?:\d{{4}}([-/.])\d\d?\1\d\d?|\d\d?([-/.])\d\d?\2(?:\d\d){{1,2}}"
    rf"|\d\d?\.?[- ]{_MONTH}[- ]\d{{2,4}}|{_MONTH} \d\d?,? \d{{4}})(?:,?[ T].*)?"
    r"|\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[ap]m)?",
    re.IGNORECASE,
)
_NUMBER_WITH_UNIT = re.compile(r"[-+<>~']?\d[\d.,]* ?[^\d]{0,6}|[A-Z]{3} \d[\d.,]*")
_IDENTIFIER_NAME = re.compile(r"(?i:(.*[ _.-])?(id|uuid|serial)|index|row|unnamed: 0)|.*[a-z]I[dD]")


def decimal_marks(columns: Sequence[TextColumn], delimiter: str) -> list[str]:
    """Each column's decimal mark. Where "1,234" fits both, the other columns decide."""
    texts = (text for column in columns for text in column.texts if "," in text)
    # Spreadsheets write semicolons where the comma marks decimals, so there "1.234" is in doubt.
    if delimiter != ";" and all(read_number(text, ",") is None for text in texts):
        return ["."] * len(columns)
    evidence = [_weigh_marks(column) for column in columns]
    proven = {mark for mark, _ in evidence if mark}
    marks = []
    for column, (mark, unclear) in zip(columns, evidence, strict=True):
        if mark or unclear is None:
            marks.append(mark or ".")
        elif len(proven) == 1:
            marks.append(min(proven))
        elif not proven and delimiter == ",":
            marks.append(".")
        else:
            raise InputError(
                f"{column.place(unclear)}: {column.texts[unclear]!r} could have decimals or "
                "thousands; save the file with commas between cells, decimal points and no "
                "thousands separators"
            )
    return marks


def _weigh_marks(column: TextColumn) -> tuple[str | None, int | None]:
    """The mark that most cells demand, if any does, and the first cell that fits both."""
    votes: Counter[str] = Counter()
    unclear = None
    for code, text in enumerate(column.texts):
        if "," in text or "." in text:
            point, comma = read_number(text, "."), read_number(text, ",")
            if (point is None) != (comma is None):
                votes["," if point is None else "."] += 1
            elif point is not None and not math.isnan(point) and unclear is None:
                unclear = code
    return (votes.most_common(1)[0][0] if votes else None), unclear


def column_values(cells: TextColumn, column: Column, mark: str, notes: list[str]) -> Array:
    """One prepared value for each row, for a column whose kind is known."""
    if column.categories is None:
        numbers = [read_number(text, mark) for text in cells.texts]
        if None in numbers:
            raise _not_a_number(cells, numbers.index(None), needed=True)
        return _numbers(cells, numbers, notes)
    positions = list(map(Categories(column).position, cells.texts))
    return np.array(positions, np.float32).take(cells.codes)


def infer_column(cells: TextColumn, mark: str, notes: list[str]) -> tuple[Column, Array] | None:
    """The column and its prepared values, or None, with a note, if it is left out."""
    numbers = [read_number(text, mark) for text in cells.texts]
    if None not in numbers or _meant_as_numbers(cells, numbers, notes):
        values = _numbers(cells, numbers, notes)
        if doubt := _doubt(cells.name, np.array(numbers).take(cells.codes)):
            notes.append(f"column {cells.name!r} {doubt}; leave it out with {_ignore(cells)}")
        return Column(cells.name), values
    categories = _categories(cells, notes)
    if not categories:
        return None
    column = Column(cells.name, categories)
    return column, column_values(cells, column, mark, notes)


def _ignore(cells: TextColumn) -> str:
    return f"--ignore {cells.name if cells.name.isidentifier() else repr(cells.name)}"


def _numbers(cells: TextColumn, numbers: list[float | None], notes: list[str]) -> Array:
    if None in numbers:
        raise _not_a_number(cells, numbers.index(None))
    values = finite_float32(numbers)
    lost = np.flatnonzero(np.isnan(values) & ~np.isnan(np.array(numbers)))
    if len(lost):
        notes.append(f"{cells.place(lost[0])}: infinite values are read as missing")
    return values.take(cells.codes)


def _not_a_number(cells: TextColumn, code: int, *, needed: bool = False) -> InputError:
    other = "" if needed else f", or leave the column out with {_ignore(cells)}"
    return InputError(
        f"{cells.place(code)}: {cells.texts[code][:40]!r} is not a plain number, in a column of "
        f"numbers; correct or empty the cell{other}"
    )


def _meant_as_numbers(cells: TextColumn, numbers: list[float | None], notes: list[str]) -> bool:
    """For a column with some text: is the text a mistake, or are the numbers names?"""
    counts = cells.counts()
    found = {code: n for code, n in enumerate(numbers) if n is not None and not math.isnan(n)}
    words = [code for code, number in enumerate(numbers) if number is None]
    with_units = [code for code in words if _NUMBER_WITH_UNIT.fullmatch(cells.texts[code].strip())]
    if any(_DATE_OR_TIME.fullmatch(cells.texts[code].strip()) for code in with_units):
        with_units = []
    if len(with_units) > max(_MANY, 0.9 * len(words)):
        return True
    if not found and len(with_units) < len(words):
        return False
    number_cells, word_cells = (sum(counts[code] for code in codes) for codes in (found, words))
    # Doors that count 2, 3, 4 and "5 or more" are categories; one "broken" among readings is not.
    few_and_whole = len(found) <= _MANY and all(n.is_integer() for n in found.values())
    if few_and_whole:
        strays = word_cells <= max(1, 0.05 * number_cells) and word_cells <= number_cells
    else:
        strays = len(found) >= len(words)
    if not strays:
        notes.append(
            f"column {cells.name!r} has text such as {cells.texts[words[0]][:40]!r}, "
            "so it is read as categories, not numbers"
        )
    return strays


def _categories(cells: TextColumn, notes: list[str]) -> tuple[str, ...]:
    spellings: Counter[str] = Counter()
    for text, count in zip(map(scalar_text, cells.texts), cells.counts(), strict=True):
        if not is_missing(text):
            spellings[text] += count
    first = list(spellings)[:200]
    if sum(bool(_DATE_OR_TIME.fullmatch(text)) for text in first) > 0.8 * len(first):
        notes.append(f"column {cells.name!r} holds dates or times, and is left out")
        return ()
    counts: Counter[str] = Counter()
    for text, usual in usual_spellings(spellings).items():
        if len(usual) <= MAX_CATEGORY_CHARACTERS:
            counts[usual] += spellings[text]
    if not counts or (len(counts) > _MANY and len(counts) > 0.5 * spellings.total()):
        notes.append(
            f"column {cells.name!r} looks like an identifier or free text, and is left out, "
            f"as with {_ignore(cells)}"
        )
        return ()
    if len(counts) > MAX_CATEGORIES:
        notes.append(
            f"column {cells.name!r} has {len(counts):,} different values, and all but the "
            f"{MAX_CATEGORIES} most frequent count as unknown; if it is an identifier, "
            f"leave it out with {_ignore(cells)}"
        )
    elif _IDENTIFIER_NAME.fullmatch(cells.name):
        notes.append(
            f"column {cells.name!r} looks like an identifier; leave it out with {_ignore(cells)}"
        )
    return tuple(sorted(dict(counts.most_common(MAX_CATEGORIES)), key=natural_order))


def _doubt(name: str, values: Array) -> str | None:
    """Why a column of numbers may teach a model nothing that lasts."""
    values = values[np.isfinite(values)]
    if not len(values):
        return "is empty"
    if _IDENTIFIER_NAME.fullmatch(name):
        return "looks like an identifier"
    if name.casefold() in ("date", "time", "datetime", "timestamp"):
        return "looks like a point in time, which later samples will not share"
    if len(values) > _MANY and values[0] < values[-1] and (np.diff(values) >= 0).all():
        return "only ever rises, like an identifier or a time"
    return None
