"""A file of a model's classes, in the order of its outputs, in the forms that people save."""

import codecs
import json
import re
from collections import Counter
from pathlib import Path

from siftline_common.errors import InputError
from siftline_common.samples.labels import label_text
from siftline_common.schema import MAX_CLASSES


def read_classes(path: Path) -> tuple[str, ...]:
    try:
        content = path.read_bytes()
        is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        names = [
            label_text(name)
            for name in _names(content.decode("utf-16" if is_wide else "utf-8-sig"))
        ]
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text; give one class a line") from error
    except ValueError as error:
        raise InputError(f"{path}: {error}") from error
    if None in names:
        raise InputError(f"{path}: class {names.index(None) + 1} has no name")
    if not 2 <= len(names) <= MAX_CLASSES:
        raise InputError(f"{path}: give 2 to {MAX_CLASSES:,} classes, one a line or as a JSON list")
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{path}: {twice[0]!r} is listed twice; give each class its own name")
    return tuple(map(str, names))


def _names(text: str) -> list[object]:
    if re.match(r'\s*(\[\s*["\d\]]|\{)', text):
        listed = json.loads(text)
        return listed if isinstance(listed, list) else _in_order(listed)
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    numbered = [re.fullmatch(rf"{place}[\s:,]+(.+)", line) for place, line in enumerate(lines)]
    return [match[1] for match in numbered if match] if all(numbered) else [*lines]


def _in_order(pairs: dict[str, object]) -> list[object]:
    """From a map of names to places, as ImageFolder has, or of places to names."""
    places = [str(place) for place in range(len(pairs))]
    by_name = {str(place): name for name, place in pairs.items() if isinstance(place, int)}
    for names in (by_name, pairs):
        if names.keys() == set(places):
            return [names[place] for place in places]
    raise ValueError("give a JSON list, or a map between the names and the numbers from 0")
