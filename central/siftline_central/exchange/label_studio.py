"""Tasks for Label Studio, and the annotations that come back. Each task holds its sample."""

import base64
import codecs
import itertools
import json
import math
import mmap
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote
from xml.etree import ElementTree

import msgspec
import numpy as np

from siftline_central.exchange.entries import Entry
from siftline_central.exchange.ids import MODEL_LABELLED, Stamp
from siftline_central.exchange.listing import Filter, Listed, known_labels, pages
from siftline_central.exchange.writing import ID, cell_of, drafted, png_of
from siftline_central.store.categories import category_names
from siftline_central.store.database import Store
from siftline_common.errors import InputError
from siftline_common.release.runtime import Model
from siftline_common.samples.labels import label_text
from siftline_common.samples.sheets import read_text
from siftline_common.samples.svmlight import line_of
from siftline_common.schema import Array, Clips, Images, Layout, Sequences, Sparse, Table

CONFIG = "config.xml"
_OBJECT, _CONTROL, _STEP = "sample", "label", "step"
_FILE_BYTES, _FILE_TASKS = 40_000_000, 100_000  # within what Label Studio takes in one upload


def export_tasks(store: Store, path: Path, wanted: Filter) -> int:
    """Write a folder with the labelling config and files of tasks. Returns the count."""
    layout, tasks, count = store.identity.layout, _tasks(store, wanted), 0
    with drafted(path) as folder:
        folder.mkdir()
        (folder / CONFIG).write_text(_config(layout, known_labels(store)), "utf-8")
        for number, first in enumerate(tasks, 1):
            with (folder / f"tasks-{number}.json").open("wb") as file:
                file.write(b"[\n" + first)
                count += 1
                for task in itertools.islice(tasks, _FILE_TASKS - 1):
                    file.write(b",\n" + task)
                    count += 1
                    if file.tell() > _FILE_BYTES:
                        break
                file.write(b"\n]\n")
    return count


def _choice(label: str) -> str:
    """Label Studio reads `$name` as a field of the task, and XML holds no control characters."""
    special = r"\$(?=[\w\[\].{}])|%(?=[0-9A-Fa-f]{2})|[\x00-\x1f\ufffe\uffff]"
    return re.sub(special, lambda found: quote(found[0]), label)


def _config(layout: Layout, labels: tuple[str, ...]) -> str:
    view = ElementTree.Element("View")
    tag = {Table: "Table", Sparse: "Text", Sequences: "TimeSeries"}.get(type(layout), "Image")
    shown = ElementTree.SubElement(view, tag, name=_OBJECT, value=f"${_OBJECT}")
    if isinstance(layout, Sequences):
        shown.attrib |= {"valueType": "json", "timeColumn": _STEP}
        for channel in _channels(layout):
            ElementTree.SubElement(shown, "Channel", column=channel, legend=channel)
    choices = ElementTree.SubElement(
        view, "Choices", name=_CONTROL, toName=_OBJECT, choice="single"
    )
    for label in labels:
        ElementTree.SubElement(choices, "Choice", value=_choice(label))
    ElementTree.indent(view)
    return ElementTree.tostring(view, "unicode") + "\n"


def _channels(layout: Sequences) -> list[str]:
    return [f"channel{place + 1}" for place in range(math.prod(layout.shape[1:]))]


def _tasks(store: Store, wanted: Filter) -> Iterator[bytes]:
    release, layout, names = store.history.current(), store.identity.layout, category_names(store)
    model = None if release.blank else Model(store.history.model(release.number))
    for page in pages(store, wanted):
        # An audit sample goes without a guess, which would sway the label that judges the model.
        predictions = {
            each.id: _prediction(each.label, _origin(each))
            for each in page
            if each.label and not each.audit
        }
        if model and (asked := [each for each in page if not (each.label or each.audit)]):
            inputs = np.empty((len(asked), *layout.shape), layout.dtype)
            for row, each in enumerate(asked):
                inputs[row] = each.sample
            for each, chances in zip(asked, model.run(inputs)[0], strict=True):
                guess = _prediction(release.classes[chances.argmax()], f"release {release.number}")
                predictions[each.id] = guess | {"score": round(float(chances.max()), 4)}
        for each in page:
            data = {
                ID: str(each.stamp),
                "site": each.site,
                _OBJECT: _shown(layout, each.sample, names),
            }
            guesses = [predictions[each.id]] if each.id in predictions else []
            yield msgspec.json.encode({"data": data, "predictions": guesses})


def _origin(each: Listed) -> str:
    return MODEL_LABELLED if each.labelled_by == MODEL_LABELLED else "stored label"


def _prediction(label: str, version: str) -> dict[str, Any]:
    value = {"choices": [_choice(label)]}
    result = {"from_name": _CONTROL, "to_name": _OBJECT, "type": "choices", "value": value}
    return {"model_version": version, "result": [result]}


def _shown(layout: Layout, sample: Array, names: dict[int, str]) -> object:
    match layout:
        case Table():
            cells = zip(layout.columns, sample, strict=True)
            return {column.name: cell_of(column, value, names) for column, value in cells}
        case Sparse():
            return line_of("", sample).partition(" ")[2]
        case Sequences():
            channels = sample.reshape(len(sample), -1).T.astype(str).astype(float).tolist()
            series = dict(zip(_channels(layout), channels, strict=True))
            return {_STEP: list(range(len(sample)))} | series
        case Images() | Clips():
            pixels = np.concatenate(sample, axis=1) if isinstance(layout, Clips) else sample
            return f"data:image/png;base64,{base64.b64encode(png_of(pixels)).decode()}"


class _Choices(msgspec.Struct):
    choices: list[Any] = []


class _Result(msgspec.Struct):
    from_name: str = ""
    value: _Choices | None = None


class _Annotation(msgspec.Struct):
    result: list[_Result] | None = None
    was_cancelled: bool = False
    ground_truth: bool = False


class _Data(msgspec.Struct):
    siftline_id: str = ""


class _Task(_Data):
    """Of the full JSON, or one annotation of JSON-MIN. What is not named here is never built."""

    data: _Data | None = None
    annotations: list[_Annotation] = []
    label: str | int | float | _Choices | None = None

    def choices(self) -> list[Any]:
        if self.data is None:
            given = self.label
            return given.choices if isinstance(given, _Choices) else [given]
        done = [each for each in self.annotations if not each.was_cancelled]
        chosen = [each for each in done if each.ground_truth] or done
        results = [result for each in chosen for result in each.result or ()]
        ours = [result for result in results if result.from_name == _CONTROL] or results
        return [choice for result in ours if result.value for choice in result.value.choices]


def annotation_entries(path: Path, notes: list[str]) -> Iterator[Entry]:
    """Predictions are never read: only an annotation is a person's word."""
    given: dict[Stamp, tuple[int, set[str]]] = {}
    for number, task in enumerate(_read_tasks(path), 1):
        if (stamp := Stamp.find((task.data or task).siftline_id)) is None:
            raise InputError(f"task {number} has no {ID}; use the tasks of `export --label-studio`")
        try:
            labels = [label_text(unquote(c) if isinstance(c, str) else c) for c in task.choices()]
        except InputError as error:
            raise InputError(f"task {number}: {error}") from None
        given.setdefault(stamp, (number, set()))[1].update(filter(None, labels))
    for stamp, (number, chosen) in given.items():
        label = min(chosen) if len(chosen) == 1 else None
        untouched = False if label else None
        yield Entry(f"task {number}", label, stamp.id, untouched, exported=stamp.label_hash)
    if count := sum(not chosen for _, chosen in given.values()):
        notes.append(f"tasks without a choice in {_CONTROL!r} change nothing: {count:,}")
    if split := [number for number, chosen in given.values() if len(chosen) > 1]:
        notes.append(
            f"tasks whose annotations disagree change nothing: {len(split):,}, such as task "
            f"{split[0]}; delete one annotation, or mark one as ground truth"
        )


def _read_tasks(path: Path) -> list[_Task]:
    """The file is mapped, not read, since it holds every picture."""
    with path.open("rb") as file:
        head = file.read(4)
        if not head:
            raise InputError("the file is empty")
        try:
            if json.detect_encoding(head) not in ("utf-8", "utf-8-sig"):
                return _decoded(read_text(path, "UTF-8").read())
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
                skipped = len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8)
                with memoryview(mapped) as whole, whole[skipped:] as content:
                    return _decoded(content)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise InputError(f"it is not Label Studio's JSON or JSON-MIN: {error}") from None


def _decoded(content: str | memoryview) -> list[_Task]:
    tasks: list[_Task] | _Task = msgspec.json.decode(content, type=list[_Task] | _Task)
    return tasks if isinstance(tasks, list) else [tasks]
