"""Sparse rows in svmlight format: LABEL INDEX:VALUE INDEX:VALUE... # comment

scikit-learn's reader is not at sites, takes only numeric labels, and names no line in its errors.
"""

import re
from pathlib import Path
from urllib.parse import quote, unquote

import numpy as np

from siftline_common.errors import InputError
from siftline_common.samples.dataset import Data, Dataset
from siftline_common.samples.labels import label_text
from siftline_common.samples.sheets import read_text
from siftline_common.samples.sparse import Entries, batch_of, row_from_words
from siftline_common.schema import Array, Sparse

_UNLABELLED = "?"
_SIGNED = re.compile(r"\+[\d.]+")
_NUMBER = re.compile(r"-?[\d.]+")
_LIST = re.compile(r"[-+\d.]+(,[-+\d.]+)+")


def read_svmlight(path: Path, layout: Sparse | None) -> Data:
    rows, labels = [], []
    bare: dict[str | None, int] = {}  # the first line on which each label stands alone
    for number, line in enumerate(read_text(path, "UTF-8"), 1):
        if words := line.partition("#")[0].split():
            try:
                labels.append(None if ":" in words[0] else _label(words.pop(0)))
                rows.append(row_from_words(words[1:] if "qid:" in "".join(words[:1]) else words))
            except InputError as error:
                raise InputError(f"line {number}: {error}") from None
            if not words:
                bare.setdefault(labels[-1], number)
    inputs, notes = batch_of(rows), []
    if not len(indexes := Entries.of(inputs).indexes):
        raise InputError("it has no rows such as: 1 3:1 17:0.5")
    _refuse_titles(bare, {label for label, row in zip(labels, rows, strict=True) if len(row) > 1})
    if layout is None:
        layout = Sparse(-(-len(indexes) // len(rows)), first_index=min(1, int(indexes.min())))
        if indexes.min() > 1:
            notes.append("no row has the index 0, so a matrix's first column stands for index 1")
    return Data(Dataset(layout, inputs, np.array(labels, object)), notes=notes)


def line_of(label: str, row: Array) -> str:
    """
    >>> line_of("not spam", row_from_words(["17:0.5", "3:1"]))
    'not%20spam 3:1 17:0.5'
    """
    name = re.sub(r"[\s%#:,?]|^\+", lambda match: quote(match[0], safe=""), label)
    pairs = [f"{int(index)}:{str(value).removesuffix('.0')}" for index, value in row[:-1]]
    return " ".join([name or _UNLABELLED, *(pairs or ["1:0"])])


def _refuse_titles(bare: dict[str | None, int], usual: set[str | None]) -> None:
    """A row of zeros is its label alone, and so is a title or a line of CSV."""
    for label, number in bare.items():
        if label and label not in usual and not _NUMBER.fullmatch(label):
            raise InputError(
                f"line {number}: {label[:40]!r} is no row, nor the label of another; "
                "put # before a title, or 1:0 after the label of an empty row"
            )


def _label(word: str) -> str | None:
    if _LIST.fullmatch(word):
        raise InputError(f"{word[:40]!r} is several labels, and a row may have one")
    if word == _UNLABELLED:
        return None
    return label_text(word[1:] if _SIGNED.fullmatch(word) else unquote(word))
