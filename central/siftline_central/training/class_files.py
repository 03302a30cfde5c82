"""A file of a model's classes, in the order of its outputs, in the forms that people save."""

import codecs
import csv
import json
import os
import re
from collections import Counter
from collections.abc import Sequence
from itertools import dropwhile
from pathlib import Path

from siftline_common.errors import InputError
from siftline_common.samples.labels import label_text, scalar_text
from siftline_common.schema import MAX_CLASSES

_NO_NAME = re.compile(r'```|[\[{]\s*("|$)|0[,;\t](?!\d)')  # a part of a table, or of JSON


def is_list(text: str) -> bool:
    """Whether `--classes` gives the names themselves."""
    return "," in text and not os.path.isfile(text)  # noqa: PTH113 (Path raises for a long name)


def listed_classes(text: str) -> tuple[str, ...]:
    """
    >>> listed_classes('ok, "scratch, deep",dent')
    ('ok', 'scratch, deep', 'dent')
    """
    try:
        (names,) = csv.reader([" ".join(text.splitlines())], skipinitialspace=True)
        return _checked(list(map(label_text, names)), "with commas between them")
    except (InputError, csv.Error) as error:
        raise InputError(f"--classes: {error}") from None


def read_classes(path: Path) -> tuple[str, ...]:
    try:
        content = path.read_bytes()
        is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        names = [
            label_text(name)
            for name in _names(content.decode("utf-16" if is_wide else "utf-8-sig"))
        ]
        return _checked(names, "one a line or as a JSON list")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text; give one class a line") from error
    except (ValueError, InputError, csv.Error) as error:
        raise InputError(f"{path}: {error}") from error


def _checked(names: list[str | None], form: str) -> tuple[str, ...]:
    if None in names:
        raise InputError(f"class {names.index(None) + 1} has no name")
    if not 2 <= len(names) <= MAX_CLASSES:
        raise InputError(f"give 2 to {MAX_CLASSES:,} classes, {form}")
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{twice[0]!r} is listed twice; give each class its own name")
    return tuple(map(str, names))


def _names(text: str) -> list[object]:
    if re.match(r'\s*(\[\s*["\d\]]|\{)', text):
        listed = json.loads(text)
        if names := listed if isinstance(listed, list) else _in_order([*listed.items()]):
            return names
        raise ValueError("give a JSON list, or a map between the names and the numbers from 0")
    lines = [line.strip() for line in text.splitlines() if line.strip(" \t,;")]
    tables = [_rows(lines, separator) for separator in ",;\t"]
    for rows in tables:
        body = list(dropwhile(_is_heading, rows))
        if all(len(row) == 2 for row in body) and (names := _in_order(body)):
            return names
    numbered = [re.fullmatch(rf"{place}[\s:,]+(.+)", line) for place, line in enumerate(lines)]
    if all(numbered):
        return [match[1] for match in numbered if match]
    if odd := next(filter(_NO_NAME.match, lines), None):
        raise ValueError(
            f"{odd[:40]!r} is no name; give one class a line, two columns of numbers from 0 and "
            "names, or JSON alone"
        )
    # A name may hold commas without quotes, as ImageNet's do.
    return [cells[0] for cells in tables[0]] if {*map(len, tables[0])} == {1} else [*lines]


def _is_heading(row: list[str]) -> bool:
    return not any(scalar_text(cell).isdigit() for cell in row)


def _rows(lines: list[str], separator: str) -> list[list[str]]:
    rows = csv.reader((f"{line}\n" for line in lines), delimiter=separator, skipinitialspace=True)
    return [[cell for cell in row if cell] for row in rows]


def _in_order(pairs: Sequence[Sequence[object]]) -> list[object]:
    """From pairs of a place and a name, either way round. Empty unless they count from 0."""
    places = [str(place) for place in range(len(pairs))]
    # ImageFolder's map has names that may look like places, and places that are no text.
    sides = (1, 0) if all(isinstance(second, int) for _, second in pairs) else (0, 1)
    for side in sides:
        names = {scalar_text(pair[side]): pair[1 - side] for pair in pairs}
        if names.keys() == set(places):
            return [names[place] for place in places]
    return []
