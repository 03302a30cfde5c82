"""NumPy's .npz archives."""

import zipfile
import zlib
from pathlib import Path

import numpy as np
from numpy.lib.npyio import NpzFile

from siftline_common.errors import InputError
from siftline_common.samples.cells import list_names
from siftline_common.samples.dataset import Data, Dataset
from siftline_common.samples.labels import label_text
from siftline_common.samples.prepare import prepare_batch
from siftline_common.schema import Array, Clips, Column, Images, Layout, Sequences, Table, plural

_NAMES = ("x_train", "y_train", "site_train", "x_test", "y_test")


def read_arrays(path: Path, layout: Layout | None, *, unlabelled: bool = False) -> Data:
    arrays, names = _load(path)
    for name in ("x_train",) if layout or unlabelled else ("x_train", "y_train"):
        if name not in arrays:
            raise InputError(f"there is no array named {name}; it has {list_names(names)}")
    if "y_test" in arrays and "x_test" not in arrays:
        raise InputError(f"there is y_test but no x_test; it has {list_names(names)}")
    notes = []
    if unused := [name for name in names if name not in _NAMES]:
        notes.append(f"these arrays are not used: {list_names(unused)}")
    train = _part(arrays, "train", layout)
    if not len(train):
        raise InputError("x_train has no samples")
    test = _part(arrays, "test", train.layout) if "x_test" in arrays else None
    for name in ("x_train", "x_test"):
        if name in arrays and arrays[name].dtype.kind == "f" and np.isinf(arrays[name]).any():
            notes.append(f"{name} has infinite values, which are read as missing")
    return Data(train, test, notes=notes)


def _load(path: Path) -> tuple[dict[str, Array], list[str]]:
    arrays = {}
    name = "the archive"
    try:
        with path.open("rb") as file, NpzFile(file, allow_pickle=False) as archive:
            for name in _NAMES:
                if name in archive.files:
                    arrays[name] = np.asarray(archive[name])
            return arrays, archive.files
    except MemoryError:
        raise InputError(f"{name} does not fit in memory") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError) as error:
        if "allow_pickle" in str(error):
            raise InputError(
                f"{name} holds Python objects, which are unsafe to load; "
                "save it as an array of numbers or of text, with '' for no label"
            ) from None
        raise InputError(f"{name} is damaged, or not from numpy.savez ({error})") from None


def _infer_layout(inputs: Array) -> Layout:
    shape = inputs.shape[1:]
    if len(shape) == 1:
        return Table(tuple(Column(f"x{place}") for place in range(shape[0])))
    if inputs.dtype == np.uint8 and (len(shape) == 2 or (len(shape) == 3 and shape[2] <= 4)):
        return Images(shape)
    if inputs.dtype == np.uint8 and len(shape) == 4 and shape[3] <= 4:
        return Clips(shape)
    if inputs.dtype.kind == "f" and len(shape) == 2:
        return Sequences(shape)
    raise InputError(
        f"it is {inputs.dtype} of the shape {inputs.shape}; save images as uint8 N×H×W or "
        "N×H×W×C and clips as uint8 N×T×H×W×C, with 1 to 4 channels last, sequences as float "
        "N×T×C, and tables as N×D"
    )


def _part(arrays: dict[str, Array], part: str, layout: Layout | None) -> Dataset:
    inputs = arrays[f"x_{part}"]
    try:
        if inputs.dtype.kind not in "biuf" or inputs.ndim < 2 or 0 in inputs.shape[1:]:
            raise InputError(
                f"it is {inputs.dtype} of the shape {inputs.shape}; "
                "it must hold numbers, with one sample after another along the first axis"
            )
        layout = layout or _infer_layout(inputs)
        if inputs.ndim == 5 and not isinstance(layout, Clips):
            raise InputError(f"it holds clips, and the model takes {plural(layout)}")
        ready = inputs.dtype == np.uint8 == layout.dtype and inputs.shape[1:] == layout.shape
        inputs = np.ascontiguousarray(inputs) if ready else prepare_batch(layout, inputs)
    except InputError as error:
        raise InputError(f"x_{part}: {error}") from None
    labels = _texts(arrays, f"y_{part}", len(inputs))
    sites = _texts(arrays, f"site_{part}", len(inputs))
    if sites is not None and None in sites:
        raise InputError(f"site_{part}: sample {sites.tolist().index(None)} has no site")
    return Dataset(layout, inputs, np.full(len(inputs), None) if labels is None else labels, sites)


def _texts(arrays: dict[str, Array], name: str, count: int) -> Array | None:
    if name not in arrays:
        return None
    values = arrays[name]
    if values.shape not in ((count,), (count, 1)):
        one_hot = values.ndim == 2 and len(values) == count
        raise InputError(
            f"{name} has the shape {values.shape}, and needs one value for each of {count:,} "
            "samples" + ("; if it is one-hot, save its argmax(axis=1)" if one_hot else "")
        )
    distinct, places = np.unique(values.ravel(), return_inverse=True)
    try:
        return np.array([label_text(value) for value in distinct], object)[places]
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
