"""Labels as text, so that 7, 7.0 and " 7 " are one class wherever they come from."""

import re
import unicodedata
from collections.abc import Iterable, Mapping

import numpy as np

from siftline_common.errors import InputError
from siftline_common.schema import MAX_CLASSES, MAX_LABEL_CHARACTERS, Array

UNLABELLED = -1
UNKNOWN_CLASS = -2

_CONTROLS = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0e-\x1b\x7f]")  # with terminals' colours
_WHOLE_NUMBER = re.compile(r"-?\d+\.0+")


def tidy(text: str) -> str:
    """Without the differences that nobody can see: stray spaces, and how accents are composed."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", text).replace("\ufeff", "").replace("\u200b", "")
    return " ".join((text if text.isprintable() else _CONTROLS.sub("", text)).split())


def scalar_text(value: object) -> str:
    """The name that a value stands for. It is empty for None and NaN."""
    if value is None or (isinstance(value, float | np.floating) and value != value):
        return ""
    text = tidy(value.decode(errors="replace") if isinstance(value, bytes) else str(value))
    # Data frames turn a column of integers into floats as soon as one cell is empty.
    return text.partition(".")[0] if "." in text and _WHOLE_NUMBER.fullmatch(text) else text


def label_text(label: object) -> str | None:
    """The class name for a label, or None for no label.

    >>> label_text(7), label_text(7.0), label_text(" 7 "), label_text(float("nan"))
    ('7', '7', '7', None)
    """
    if label is None:
        return None
    if not isinstance(label, str | int | float | bytes | np.generic):
        if getattr(label, "shape", None) != ():
            raise InputError(f"a label is one text or number, not a {type(label).__name__}")
        label = np.asarray(label).item()
    text = scalar_text(label)
    if len(text) > MAX_LABEL_CHARACTERS:
        raise InputError(
            f"the label {text[:30]!r}... has {len(text)} characters; "
            f"the limit is {MAX_LABEL_CHARACTERS}"
        )
    if not text.isascii():
        # A file name that is not UTF-8 holds surrogates, which no message or database accepts.
        text = text.encode(errors="replace").decode()
    return text or None


def natural_order(text: str) -> tuple[list[str | int], str]:
    """A sort key that puts "2" before "10"."""
    parts = re.split(r"(\d{1,100})", text.casefold())
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], text


def class_names(labels: Iterable[str | None]) -> tuple[str, ...]:
    """The distinct labels in natural order.

    >>> class_names(["10", None, "2", "10"])
    ('2', '10')
    """
    names = {str(label) for label in set(labels) if label is not None}
    if len(names) > MAX_CLASSES:
        raise InputError(
            f"there are {len(names):,} different labels, and the limit is {MAX_CLASSES:,} classes; "
            "is the label a measurement or an identifier?"
        )
    return tuple(sorted(names, key=natural_order))


def fold(text: str) -> str:
    """Equal for texts that differ only in letter case, letter width or a final full stop.

    "a" and "A" stay apart, because they are different classes in an alphabet.
    """
    if len(text) < 2:
        return text
    return unicodedata.normalize("NFKC", text).casefold().removesuffix(".")


def usual_spellings(counts: Mapping[str, int]) -> dict[str, str]:
    """For each text, the most frequent of those that fold to the same."""
    usual: dict[str, str] = {}
    for text in sorted(counts, key=lambda text: -counts[text]):
        usual.setdefault(fold(text), text)
    return {text: usual[fold(text)] for text in counts}


def respelled(labels: Iterable[str | None], classes: tuple[str, ...]) -> list[str | None]:
    """Labels that fold to the same as a class take the class's spelling.

    >>> respelled(["OK", None, "dent"], ("ok", "scratch"))
    ['ok', None, 'dent']
    """
    labels = list(labels)
    strangers = {label for label in set(labels).difference(classes) if label}
    folded = {fold(name): name for name in classes} if strangers else {}
    spelling = {label: folded.get(fold(label), label) for label in strangers}
    return [label and spelling.get(label, label) for label in labels]


def positions(labels: Iterable[str | None], classes: tuple[str, ...]) -> Array:
    """
    >>> positions(["b", None, "z"], ("a", "b")).tolist() == [1, UNLABELLED, UNKNOWN_CLASS]
    True
    """
    position: dict[str | None, int] = {name: i for i, name in enumerate(classes)}
    position[None] = UNLABELLED
    return np.array([position.get(label, UNKNOWN_CLASS) for label in labels], np.int64)
