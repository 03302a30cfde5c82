"""A project that starts without labels: what its samples will look like, and when it retrains."""

import re
from collections import Counter

from siftline_central.store.database import Store
from siftline_central.store.records import Release
from siftline_common.errors import InputError
from siftline_common.learning.model_settings import ModelSettings
from siftline_common.samples.columns import MAX_CATEGORIES
from siftline_common.samples.dataset import Dataset
from siftline_common.samples.labels import tidy
from siftline_common.samples.open_categories import open_places
from siftline_common.schema import (
    MAX_SAMPLE_BYTES,
    Clips,
    Column,
    Images,
    Layout,
    Sequences,
    Sparse,
    Table,
    sample_bytes,
)
from siftline_common.units import format_size

_FORMS = "images, images:96x96x3, clips:8x32x32x3, sequences:100x6 or table:speed,load,mode=text"
_SIDES = re.compile(r"[1-9]\d{0,8}( *[x×,] *[1-9]\d{0,8})*", re.IGNORECASE)
_ROOM = 32  # categories; each is an input of the first layer, so each adds to a release
_MOST_COLUMNS = 100_000
_NAME = "cold start"
_GROWTH = 1.25
_YOUNG_LABELS, _YOUNG_LABELS_EACH = 500, 50  # in all, and for each class


def parse_shape(text: str, frame: Images, label: str | None = None) -> Layout:
    """`frame` is the size of images for which none is given.

    >>> parse_shape("images", Images((64, 64))), parse_shape("sequences:100x6", Images((64, 64)))
    (Images(shape=(64, 64, 3), cropped=False, deep_bits=16), Sequences(shape=(100, 6)))
    """
    try:
        layout = _layout(text.strip(), frame, label)
        if sample_bytes(layout) > MAX_SAMPLE_BYTES:
            raise InputError(f"a sample may take {format_size(MAX_SAMPLE_BYTES)} at most")
        if label and not isinstance(layout, Table):
            raise InputError("--label is for tables only")
    except InputError as error:
        raise InputError(f"--shape {text[:60]}: {error}") from None
    return layout


def _layout(text: str, frame: Images, label: str | None) -> Layout:
    named = re.fullmatch(r"(image|clip|sequence|table)s?(?: *: *(.*))?", text, re.I | re.S)
    kind, rest = (named[1].lower(), named[2] or "") if named else ("", text)
    sides = tuple(map(int, re.findall(r"\d+", rest))) if _SIDES.fullmatch(rest) else ()
    if kind == "image" and not rest:
        return Images((*frame.shape, 3), frame.cropped)
    match kind, sides:
        case ("image", (_, _)) | ("image" | "", (_, _, 1 | 2 | 3 | 4)):
            return Images(sides, frame.cropped)
        case "clip" | "", (_, _, _, 1 | 2 | 3 | 4):
            return Clips(sides)
        case "sequence", (steps, *channels) if len(channels) <= 1:
            return Sequences((steps, *(channels or [1])))
        case "table" | "", (count,) if count <= _MOST_COLUMNS:
            return _table([f"x{place}" for place in range(count)], label)
        case "table" | "", () if "," in rest or (kind and rest):
            return _table(rest.split(","), label)
        case "", (_, _):
            raise InputError(f"write images:{text} for grey images, or sequences:{text}")
        case "image" | "clip" | "", (_, _, _, *_):
            raise InputError("the last number is the channels, from 1 to 4")
    raise InputError(f"write such as {_FORMS}")


def _table(parts: list[str], label: str | None) -> Table:
    columns, label = [_column(part) for part in parts], tidy(label or "label")
    taken = {label.casefold()}
    for column in columns:
        if column.name.casefold() in taken:
            raise InputError(f"{column.name!r} is named twice, or is the label's column")
        taken.add(column.name.casefold())
    return Table(tuple(columns), label)


def _column(part: str) -> Column:
    name, _, kind = map(tidy, part.partition("="))
    if not name:
        raise InputError("a column has no name")
    if kind.lower() in ("", "number"):
        return Column(name)
    text = re.fullmatch(r"text([1-9]\d{0,8})?", kind.lower())
    if not text or (room := int(text[1] or _ROOM)) > MAX_CATEGORIES:
        raise InputError(
            f"write {name} for numbers, {name}=text for up to {_ROOM} categories, or up to "
            f"{name}=text{MAX_CATEGORIES} for more"
        )
    return Column(name, (), room)


def check_cold_start(model: ModelSettings, data: Dataset) -> None:
    if isinstance(data.layout, Sparse):
        raise InputError("sparse rows need labelled samples of two classes or more to start from")
    if model.built_in or model.is_linear or isinstance(data.layout, Images | Clips):
        return
    if open_places(data.layout):
        raise InputError(f"{model.name} needs its categories from the start; give --data")
    if not len(data) and (model.weights or not model.is_own):
        raise InputError(
            f"{model.name} takes the stand-ins for missing values from the first samples; give "
            "--data, which needs no labels"
        )


def note_cold_start(store: Store) -> None:
    store.journal.remember(_NAME, b"1")


class FirstLabels:
    """A policy needs measured mistakes, and a young project has next to none. Each quarter more
    labels still teach much, and whoever gives them is waiting to see that."""

    def __init__(self, store: Store, least: int) -> None:
        self._store = store
        self._least = max(1, least)
        self._cold = bool(store.journal.memory(_NAME))
        self._tried = 0  # so that a job that fails is not begun again at once

    def reason(self, serving: Release, learnt: int) -> str:
        """Why to retrain now, or nothing. `learnt` is the count of labels at the last job."""
        young = learnt < max(_YOUNG_LABELS, _YOUNG_LABELS_EACH * len(serving.classes))
        if not (self._cold and (young or serving.blank)):
            return ""
        taken, before = self._store.samples.labels_taken(), max(learnt, self._tried)
        if taken < max(before + self._least, _GROWTH * before):
            return ""
        # The Labelling page asks for audit samples first, and those are held out from training.
        teaching = Counter(self._store.samples.label_counts())
        teaching -= Counter(self._store.samples.measuring().labels)
        if len(teaching) < 2 or teaching.total() < self._least:
            return ""
        self._tried = taken
        if serving.blank:
            return f"the first {taken:,} labels have come"
        return f"the project is young, and its labels have grown from {learnt:,} to {taken:,}"
