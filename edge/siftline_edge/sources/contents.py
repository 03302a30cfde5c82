"""The bytes of a file or a message, as samples or labels. Every input reads them through here."""

import io
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from siftline_common.errors import InputError
from siftline_common.samples.cells import is_missing, list_names
from siftline_common.samples.folders import IMAGE_SUFFIXES
from siftline_common.samples.labels import label_text
from siftline_common.samples.prepare import prepare, prepare_batch
from siftline_common.samples.readers import read_data
from siftline_common.samples.sheets import Sheet, TextColumn, read_sheet
from siftline_common.schema import Array, Images, Layout, Sparse, Table

TABLES = (".csv", ".tsv", ".csv.gz", ".tsv.gz")
_ARRAYS = (".npy", ".npz")
_JPEG, _PNG = b"\xff\xd8\xff", b"\x89PNG"
_BLANK_END = bytes(4096)
_HEAD_BYTES = 65_536


@dataclass(frozen=True)
class Samples:
    """Prepared samples. `single` is false for anything that could have held several."""

    inputs: Array
    labels: list[object] | None = None
    ids: list[object] | None = None
    single: bool = False


def suffixes_for(layout: Layout) -> tuple[str, ...]:
    if isinstance(layout, Sparse):
        return ".svm", ".svm.gz"
    if isinstance(layout, Images):
        return *sorted(IMAGE_SUFFIXES), *_ARRAYS
    return (*TABLES, *_ARRAYS) if isinstance(layout, Table) else _ARRAYS


def read_samples(
    content: bytes,
    suffix: str,
    layout: Layout,
    id_column: str,
    check_count: Callable[[int], None] = lambda _: None,
) -> Samples:
    """`check_count` may refuse an array's samples before they are enlarged to the layout's size."""
    if suffix in IMAGE_SUFFIXES:
        if _lacks_its_end(content):
            raise InputError("the image is cut short")
        return Samples(prepare(layout, content), single=True)
    if suffix == ".npy":
        return _array(content, layout, check_count)
    with _as_file(content, suffix) as path:
        data = read_data(path, layout=layout).train
        ids = None
        if isinstance(layout, Table) and suffix in TABLES and _may_have(content, suffix, id_column):
            sheet = read_sheet(path, [id_column, *(column.name for column in layout.columns)])
            ids = _cells(column) if (column := _column(sheet, id_column)) else None
    return Samples(data.inputs, data.labels.tolist(), ids)


def read_labels(
    content: bytes, suffix: str, layout: Layout, id_column: str
) -> list[tuple[object, object]]:
    """(id, label) pairs from a table. Rows without a label are left out."""
    own = layout.label_column if isinstance(layout, Table) else None
    id_names, label_names = [id_column, "id"], ["label", *([own] if own else [])]
    with _as_file(content, suffix) as path:
        sheet = read_sheet(path, id_names + label_names)
    ids, labels = _column(sheet, *id_names), _column(sheet, *label_names)
    if ids is None or labels is None:
        found = list_names([column.name[:40] for column in sheet.columns])
        raise InputError(f"labels need a header with {id_column} and label; this has {found}")
    pairs: list[tuple[object, object]] = []
    for line, id_, cell in zip(ids.lines, _cells(ids), _cells(labels), strict=True):
        try:
            label = label_text(cell)
            if label and not id_:
                raise InputError("the row has a label and no id")
        except InputError as error:
            raise InputError(f"line {line}: {error}") from None
        if label and (label in ("Na", "-") or not is_missing(label)):
            pairs.append((id_, label))
    return pairs


def may_be_unwritten(content: bytes) -> bool:
    """Some writers give a file its whole size first. Only JPEG and PNG mark where they end."""
    return content.endswith(_BLANK_END) and not content.startswith((_JPEG, _PNG))


def _lacks_its_end(content: bytes) -> bool:
    """Decoders forgive that, and fill in the rest."""
    if content.startswith(_PNG):
        return content.rfind(b"IEND\xaeB`\x82") < 0
    if not content.startswith(_JPEG):
        return False
    # The segments before the picture may hold a thumbnail, which has an end marker of its own.
    at = 2
    while content[at : at + 1] == b"\xff" and content[at + 1 : at + 2] not in (b"\xda", b"\xff"):
        at += 2 + int.from_bytes(content[at + 2 : at + 4])
    return content.rfind(b"\xff\xd9", at) < 0


def _array(content: bytes, layout: Layout, check_count: Callable[[int], None]) -> Samples:
    try:
        array = np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)
    except Exception as error:  # its header is parsed as Python, which fails in many ways
        raise InputError(f"not an array of numbers from numpy.save ({error})") from None
    if array.size == 0:
        raise InputError("the array is empty")
    if is_one_sample(array.shape, layout):
        return Samples(prepare(layout, array), single=True)
    check_count(len(array))
    return Samples(prepare_batch(layout, array))


def is_one_sample(shape: tuple[int, ...], layout: Layout) -> bool:
    """Whether an array is one sample, or a batch."""
    if isinstance(layout, Images):
        return len(shape) < 3 or (len(shape) == 3 and shape[2] <= 4)
    return len(shape) <= max(1, len(layout.shape))


@contextmanager
def _as_file(content: bytes, suffix: str) -> Iterator[Path]:
    """The readers take a path, and a file that is still growing cannot be given to them."""
    with tempfile.NamedTemporaryFile(suffix=suffix) as file:
        file.write(content)
        file.flush()
        try:
            yield Path(file.name)
        except InputError as error:
            cause = str(error).removeprefix(f"{file.name}: ")
            # A site cannot choose the columns, so that part of the advice is not for it.
            raise InputError(re.sub(r", or [\w ]+ --ignore .*", "", cause)) from None


def _may_have(content: bytes, suffix: str, name: str) -> bool:
    """It saves reading most tables a second time."""
    head = content[:_HEAD_BYTES].replace(b"\0", b"").decode(errors="replace")
    found = re.search(rf"(?<![^\W_]){re.escape(name)}(?!\w)", head, re.IGNORECASE)
    return bool(name and (found or suffix.endswith(".gz") or not name.isascii()))


def _column(sheet: Sheet, *names: str) -> TextColumn | None:
    columns = {column.name.casefold(): column for column in sheet.columns}
    return next((columns[n.casefold()] for n in names if n and n.casefold() in columns), None)


def _cells(column: TextColumn) -> list[object]:
    texts = [text.strip() or None for text in column.texts]
    return [texts[code] for code in column.codes.tolist()]
