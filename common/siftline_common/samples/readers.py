"""Data on disk as prepared samples: image folders, .npz archives, tables and sparse rows."""

from collections.abc import Sequence
from pathlib import Path

from siftline_common.errors import InputError
from siftline_common.samples.arrays import read_arrays
from siftline_common.samples.cells import list_names
from siftline_common.samples.dataset import Data, Dataset
from siftline_common.samples.folders import read_folder
from siftline_common.samples.labels import class_names
from siftline_common.samples.svmlight import read_svmlight
from siftline_common.samples.tables import read_table, read_table_as
from siftline_common.schema import (
    MAX_SAMPLE_BYTES,
    Images,
    Layout,
    Sparse,
    Table,
    plural,
    sample_bytes,
)
from siftline_common.units import format_size

__all__ = ["Data", "Dataset", "class_names", "read_data"]


def read_data(
    path: Path,
    *,
    label: str | None = None,
    site_column: str | None = None,
    ignore: Sequence[str] = (),
    layout: Layout | None = None,
    image_size: int | Images = 64,
    unlabelled: bool = False,
) -> Data:
    """Read `path`. Every error and note starts with it.

    Without `layout`, one is inferred from the training part, which must have labels unless it may
    be `unlabelled`. With it, the data is prepared to that layout, and labels and sites may be
    absent. `image_size` is what larger or mixed images are brought to: the side of a square, or a
    grey layout.
    """
    try:
        data = _read(Path(path), label, site_column, ignore, layout, image_size, unlabelled)
        notes = data.notes + (_check_new(data, unlabelled) if layout is None else [])
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except OSError as error:
        raise InputError(f"{error.filename or path}: {error.strerror or error}") from None
    test = data.test
    if test is not None and not any(test.labels):
        notes.append("the test samples have no labels, and are left out")
        test = None
    return Data(data.train, test, data.skipped, [f"{path}: {note}" for note in notes])


def _read(
    path: Path,
    label: str | None,
    site_column: str | None,
    ignore: Sequence[str],
    layout: Layout | None,
    image_size: int | Images,
    unlabelled: bool,
) -> Data:
    if not path.exists():
        raise InputError("there is no such file or folder")
    name = path.name.lower()
    if not path.is_dir():
        if name.removesuffix(".gz").endswith((".csv", ".tsv")):
            if layout is None:
                return read_table(path, label, site_column, ignore, unlabelled=unlabelled)
            if not isinstance(layout, Table):
                raise other_kind("a table", layout)
            return read_table_as(path, layout, label, site_column)
        if not name.endswith((".npz", ".svm", ".svm.gz")):
            raise InputError(
                "this kind of file is not supported; give a folder of images, an .npz file, "
                "a table saved as .csv or .tsv, or sparse rows as .svm; the last three may be .gz"
            )
    if layout is None and (label or site_column or ignore):
        raise InputError("--label, --site-column and --ignore are for .csv and .tsv files only")
    if not path.is_dir() and not name.endswith(".npz"):
        if layout is not None and not isinstance(layout, Sparse):
            raise other_kind("a file of sparse rows", layout)
        return read_svmlight(path, layout)
    if not path.is_dir():
        return read_arrays(path, layout, unlabelled=unlabelled)
    if layout is not None and not isinstance(layout, Images):
        raise other_kind("a folder of images", layout)
    return read_folder(path, layout, image_size, unlabelled=unlabelled)


def other_kind(found: str, layout: Layout) -> InputError:
    return InputError(f"this is {found}, and the model takes {plural(layout)}")


def _check_new(data: Data, unlabelled: bool) -> list[str]:
    """Refuse data that no project can start from, and note what is merely odd."""
    size = sample_bytes(data.train.layout)
    if size > MAX_SAMPLE_BYTES:
        raise InputError(
            f"one sample takes {format_size(size)}, and the limit is "
            f"{format_size(MAX_SAMPLE_BYTES)}; make the samples smaller"
        )
    classes = class_names(data.train.labels)
    if not (classes or unlabelled):
        raise InputError("no sample has a label")
    tested = () if data.test is None else class_names(data.test.labels)
    if classes and (untaught := [name for name in tested if name not in classes]):
        return [f"these classes have test samples only: {list_names(untaught)}"]
    return []
