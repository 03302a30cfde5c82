"""The body of a request or an MQTT message, as samples or as labels."""

import base64
import binascii
from typing import Any

import numpy as np

from siftline_common.errors import InputError
from siftline_common.samples.images import MAX_PIXELS, pixels_in
from siftline_common.samples.labels import label_text
from siftline_common.samples.prepare import prepare, prepare_batch
from siftline_common.schema import Array, Clips, Images, Layout, Sparse, Table, plural, sample_bytes
from siftline_edge.sources.contents import Samples, is_one_sample, read_labels, read_samples
from siftline_edge.sources.json_body import TooLargeError, is_json, parse_json

MAX_BODY_BYTES = 32_000_000
MAX_SAMPLES = 10_000
MAX_PREPARED_BYTES = 32_000_000
MAX_PIXELS_IN_ALL = 1_000_000_000  # a few kB of PNG can take a second to decode

Pairs = list[tuple[object, object]]
_NPY = b"\x93NUMPY"
_ONE, _MANY = ("sample", "image"), ("samples", "images")


def read_json(body: bytes, layout: Layout) -> Any:
    # For a table, an array of numbers would give categories by position, and a list by name.
    return parse_json(body, () if isinstance(layout, Table | Sparse) else _ONE + _MANY)


def check_count(count: int, layout: Layout) -> None:
    most = max(1, min(MAX_SAMPLES, MAX_PREPARED_BYTES // sample_bytes(layout)))
    if count > most:
        raise TooLargeError(f"{count:,} samples are too many at once; send up to {most:,}")


def prepare_all(samples: list[Any], layout: Layout) -> Array:
    parts = (part for each in samples for part in (each if isinstance(each, list) else [each]))
    files = [p for p in parts if isinstance(p, bytes)] if isinstance(layout, Images | Clips) else []
    may_exceed = len(files) * MAX_PIXELS > MAX_PIXELS_IN_ALL
    if may_exceed and sum(map(pixels_in, files)) > MAX_PIXELS_IN_ALL:
        raise TooLargeError(f"the images have over {MAX_PIXELS_IN_ALL:,} pixels in all; send fewer")
    return prepare_batch(layout, samples)


def samples_in(body: bytes, layout: Layout, id_column: str) -> Samples:
    if not body:
        raise InputError(f"the body is empty; this model takes {plural(layout)}")
    if is_json(body):
        return samples_in_json(read_json(body, layout), layout, id_column)
    if body.startswith(_NPY):
        return read_samples(body, ".npy", layout, id_column, lambda n: check_count(n, layout))
    if isinstance(layout, Images):
        return read_samples(body, ".jpg", layout, id_column)
    if not isinstance(layout, Table | Sparse):
        raise InputError(f"this model takes {plural(layout)}; send JSON, or a .npy file")
    check_count(max(body.count(b"\n"), body.count(b"\r")) // 2, layout)  # before the work
    try:
        samples = read_samples(
            body, ".csv" if isinstance(layout, Table) else ".svm", layout, id_column
        )
    except InputError as error:
        raise InputError(f"this model takes {plural(layout)}, as JSON or text: {error}") from None
    check_count(len(samples.inputs), layout)
    return samples


def samples_in_json(value: Any, layout: Layout, id_column: str) -> Samples:
    labels = ids = None
    if isinstance(value, dict) and (key := _key(value, _MANY, layout)):
        items, labels, ids = value[key], value.get("labels"), value.get("ids")
        if not isinstance(items, list | np.ndarray):
            raise InputError(f"{key} must be a list")
    elif isinstance(value, list | np.ndarray) and _is_batch(value, layout):
        items = value
    else:
        sample, label, id_ = _unwrapped(value, layout, id_column)
        return Samples(prepare(layout, sample), [label], [id_], single=True)
    check_count(len(items), layout)
    parts = []
    for place, item in enumerate(items):
        try:
            parts.append(_unwrapped(item, layout, id_column))
        except InputError as error:
            raise InputError(f"sample {place}: {error}") from None
    return Samples(
        prepare_all([sample for sample, _, _ in parts], layout),
        [label for _, label, _ in parts] if labels is None else labels,
        [id_ for _, _, id_ in parts] if ids is None else list(map(_id, _list(ids, "ids"))),
    )


def is_labels(value: Any, layout: Layout, id_column: str) -> bool:
    """Whether a message holds labels and no sample."""
    first = value[0] if isinstance(value, list) and value else value
    if not isinstance(first, dict):
        return False
    keys, id_column = set(map(_folded, first)), _folded(id_column)
    has_label = bool(keys & {"label", "labels", _folded(_label_key(layout))})
    has_id = bool(keys & {"id", "ids", id_column}) or keys == {"labels"}
    if not (has_label and has_id):
        return False
    columns = {_folded(c.name) for c in layout.columns} if isinstance(layout, Table) else set()
    entries = isinstance(layout, Sparse) and any(key.isdecimal() for key in keys)
    return not (entries or keys & {*_ONE, *_MANY, *columns - {id_column}})


def labels_in(body: bytes, layout: Layout, id_column: str) -> tuple[Pairs, bool]:
    """The pairs, and whether the body was of the form that holds just one."""
    if is_json(body):
        return labels_in_json(parse_json(body), layout, id_column)
    return read_labels(body, ".csv", layout, id_column), False


def labels_in_json(value: Any, layout: Layout, id_column: str) -> tuple[Pairs, bool]:
    single = isinstance(value, dict) and "labels" not in value
    items = [value] if single else value
    if isinstance(items, dict):
        items, ids = items["labels"], items.get("ids")
        if isinstance(items, dict):
            items = [list(pair) for pair in items.items()]
        elif ids is not None:
            if len(_list(ids, "ids")) != len(_list(items, "labels")):
                raise InputError(f"{len(ids):,} ids came with {len(items):,} labels")
            items = [list(pair) for pair in zip(ids, items, strict=True)]
    pairs: Pairs = []
    for place, item in enumerate(_list(items, "labels")):
        if isinstance(item, dict):
            item = [_field(item, "id", id_column), _field(item, "label", _label_key(layout))]
        try:
            id_, label = item if isinstance(item, list) and len(item) == 2 else (None, None)
            if _id(id_) is None or label_text(label) is None:
                raise InputError('a label is {"id": ID, "label": CLASS}, and neither may be empty')
        except InputError as error:
            raise InputError(str(error) if single else f"label {place}: {error}") from None
        pairs.append((id_, label))
    return pairs, single


def _is_batch(items: Any, layout: Layout) -> bool:
    if isinstance(items, np.ndarray):
        return not is_one_sample(items.shape, layout)
    if not items or isinstance(items[0], dict):
        return True
    if isinstance(layout, Sparse):
        return isinstance(items[0], str)
    shape, inner = [], items
    while isinstance(inner, list) and inner:
        shape.append(len(inner))
        inner = inner[0]
    if isinstance(inner, str) and isinstance(layout, Images | Clips):
        return len(shape) > isinstance(layout, Clips)
    return not is_one_sample(tuple(shape), layout)


def _unwrapped(item: Any, layout: Layout, id_column: str) -> tuple[object, object, object]:
    """A sample, its label and its id. A row may carry both among its columns, as in a file."""
    label = id_ = None
    if isinstance(item, dict) and (key := _key(item, _ONE, layout)):
        item, label, id_ = item[key], _field(item, "label"), _field(item, "id")
    if isinstance(item, dict):
        if not isinstance(layout, Table | Sparse):
            raise InputError(f'this model takes {plural(layout)}; give one as {{"sample": ...}}')
        others = _beside_inputs(item, layout)
        label = _field(others, _label_key(layout), "label") if label is None else label
        id_ = item.get(id_column, _field(others, id_column)) if id_ is None else id_
        if isinstance(layout, Sparse):
            own = "label", _folded(id_column)
            item = {k: v for k, v in item.items() if k not in others or _folded(k) not in own}
    elif isinstance(layout, Images):
        item = _picture(item)
    elif isinstance(layout, Clips) and isinstance(item, list):
        item = list(map(_picture, item))
    return item, label, _id(id_)


def _beside_inputs(row: dict[str, Any], layout: Table | Sparse) -> dict[str, Any]:
    if isinstance(layout, Sparse):
        return {key: value for key, value in row.items() if not key.isdecimal()}
    if len(row) <= len(layout.columns):
        return {}
    return {key: row[key] for key in row.keys() - {column.name for column in layout.columns}}


def _field(item: dict[str, Any], *names: str) -> Any:
    """The first of `names` that it has. Letter case is forgiven, as in a file's header."""
    if names[0] in item or not item:
        return item.get(names[0])
    folded = {_folded(key): value for key, value in item.items()}
    return next((folded[name] for name in map(_folded, names) if name in folded), None)


def _folded(key: str) -> str:
    return key.strip().casefold()


def _picture(item: object) -> object:
    """Text must never reach `prepare`, which would take it for a path on this machine."""
    if not isinstance(item, str):
        return item
    text = item.partition(",")[2] if item.startswith("data:") else item
    try:
        return base64.b64decode(text.replace("\n", "").replace("\r", ""), validate=True)
    except (binascii.Error, ValueError):
        raise InputError("an image in JSON is a file in base64, or an array of pixels") from None


def _key(item: dict[str, Any], keys: tuple[str, ...], layout: Layout) -> str | None:
    """The first of `keys` that `item` has, and not as one of a table's columns."""
    columns = layout.columns if isinstance(layout, Table) else ()
    return next((k for k in keys if k in item and all(c.name != k for c in columns)), None)


def _label_key(layout: Layout) -> str:
    return (isinstance(layout, Table) and layout.label_column) or "label"


def _id(id_: object) -> object:
    if isinstance(id_, list | dict | bool):
        raise InputError("an id is a text or a number")
    if isinstance(id_, str) and id_.encode(errors="replace").decode() != id_:
        raise InputError("an id holds half of a surrogate pair")
    return None if id_ == "" else id_


def _list(value: object, what: str) -> list[Any]:
    if not isinstance(value, list):
        raise InputError(f"{what} must be a list")
    return value
