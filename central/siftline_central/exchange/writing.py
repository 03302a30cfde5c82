"""Stored samples and labels, written out in forms that Siftline reads again."""

import csv
import functools
import io
import itertools
import json
import math
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy
from PIL import Image

from siftline_central.exchange.listing import Filter, Listed, known_labels, pages
from siftline_central.logbook import moment
from siftline_central.store.categories import category_names
from siftline_central.store.database import Store
from siftline_common.errors import InputError
from siftline_common.samples.folders import UNLABELLED_FOLDER, folder_names
from siftline_common.samples.open_categories import category_name
from siftline_common.samples.svmlight import line_of
from siftline_common.samples.tables import OWN_PREFIX
from siftline_common.schema import Array, Column, Images, Layout, Sparse, Table
from siftline_common.site_settings import LOSSLESS
from siftline_common.spreadsheets import text_cell

ID, BY, WAS, STAMP = (f"{OWN_PREFIX}{name}" for name in ("id", "labelled_by", "was", "stamp"))
_PAGE = 10_000

Writer = Callable[[Store, Iterator[Listed], Path], int]


def export_samples(store: Store, path: Path, wanted: Filter) -> int:
    """Write .npz, .csv or .svm if `path` ends so, and else class folders. Returns the count."""
    layout, suffix = store.identity.layout, path.suffix.lower()
    writers: dict[str, Writer] = {".npz": _write_arrays}
    if isinstance(layout, Sparse):
        writers = {".svm": _write_sparse}
    elif isinstance(layout, Table):
        writers[".csv"] = _write_table
    elif isinstance(layout, Images):
        writers[""] = _write_folders
    form = suffix if suffix in (".npz", ".csv", ".svm") else ""
    if form not in writers:
        forms = " or ".join(f"a {each} file" if each else "a folder" for each in writers)
        hint = "; --labels writes their labels alone as CSV" * (form == ".csv")
        raise InputError(f"{path}: this project's samples go to {forms}{hint}")
    return _export(store, path, wanted, writers[form])


def export_labels(store: Store, path: Path, wanted: Filter) -> int:
    if path.suffix.lower() != ".csv":
        raise InputError(f"{path}: labels go to a .csv file")
    return _export(store, path, wanted, _write_csv)


def label_column(layout: Layout) -> str:
    return (layout.label_column if isinstance(layout, Table) else None) or "label"


def png_of(pixels: Array) -> bytes:
    """Photos have few repeats, so seeking only runs takes a third of the time for the same size."""
    picture = Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
    picture.save(file := io.BytesIO(), "PNG", compress_type=zlib.Z_RLE)
    return file.getvalue()


def cell_of(column: Column, value: np.float32, names: dict[int, str]) -> str:
    if column.categories is not None:
        return category_name(column, float(value), names)
    return "" if math.isnan(value) else str(value)


@contextmanager
def drafted(path: Path) -> Iterator[Path]:
    """A place to write to, which becomes `path` once all is written."""
    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
        raise InputError(f"{path} exists already; choose a new name")
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".siftline-") as scratch:
        yield (draft := Path(scratch, path.name))
        if path.is_dir() and draft.is_dir():  # it may be a mount, or someone's working folder
            for child in list(draft.iterdir()):
                child.rename(path / child.name)
        else:
            draft.rename(path)


def _export(store: Store, path: Path, wanted: Filter, write: Writer) -> int:
    with drafted(path) as draft:
        return write(store, itertools.chain.from_iterable(pages(store, wanted)), draft)


def _write_table(store: Store, listed: Iterator[Listed], path: Path) -> int:
    assert isinstance(store.identity.layout, Table)
    return _write_csv(store, listed, path, store.identity.layout.columns)


def _write_csv(
    store: Store, listed: Iterator[Listed], path: Path, columns: tuple[Column, ...] = ()
) -> int:
    names, count = category_names(store), 0
    text, when = functools.lru_cache(4096)(text_cell), functools.lru_cache(1)(moment)
    header = [ID, *(column.name for column in columns), label_column(store.identity.layout), BY]
    header += [f"{OWN_PREFIX}site", f"{OWN_PREFIX}received", WAS]
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(text_cell, header))
        for each in listed:
            cells = [
                cell_of(c, value, names) if c.categories is None else text(cell_of(c, value, names))
                for c, value in zip(columns, each.sample, strict=False)
            ]
            label, site, at = text(each.label or ""), text(each.site), when(each.received_at)
            writer.writerow([each.id, *cells, label, each.labelled_by, site, at, label])
            count += 1
    return count


def _write_sparse(_: Store, listed: Iterator[Listed], path: Path) -> int:
    count = 0
    with path.open("w", encoding="utf-8") as file:
        for each in listed:
            file.write(f"{line_of(each.label or '', each.sample)} # {each.stamp} {each.site}\n")
            count += 1
    return count


def _write_folders(store: Store, listed: Iterator[Listed], path: Path) -> int:
    """Every class gets a folder, to sort into."""
    folders, count = folder_names(known_labels(store)), 0
    for name in (UNLABELLED_FOLDER, *folders.values()):
        (path / name).mkdir(parents=True)
    for each in listed:
        if each.label and each.label not in folders:  # it has come meanwhile
            folders[each.label] = folder_names([*folders, each.label])[each.label]
            (path / folders[each.label]).mkdir()
        folder = path / (folders[each.label] if each.label else UNLABELLED_FOLDER)
        note = "" if each.fidelity == LOSSLESS else f" ({each.fidelity.replace('/', ' of ')})"
        (folder / f"{each.stamp}{note}.png").write_bytes(png_of(each.sample))
        count += 1
    return count


def _write_arrays(store: Store, listed: Iterator[Listed], path: Path) -> int:
    """An array's header gives its length, so each waits in a file until that is known."""
    layout, count = store.identity.layout, 0
    widths = dict.fromkeys(["y_train", "site_train", "fidelity", STAMP], 1)
    with ExitStack() as stack:
        inputs, *waiting = (
            stack.enter_context(tempfile.TemporaryFile(dir=path.parent))
            for _ in range(1 + len(widths))
        )
        for each in listed:
            inputs.write(each.sample.tobytes())
            texts = each.label or "", each.site, each.fidelity, str(each.stamp)
            for name, file, text in zip(widths, waiting, texts, strict=True):
                file.write(f"{json.dumps(text)}\n".encode())
                widths[name] = max(widths[name], len(text))
            count += 1
        archive = stack.enter_context(zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED))
        for file in (inputs, *waiting):
            file.seek(0)
        with _array(archive, "x_train", np.dtype(layout.dtype).str, (count, *layout.shape)) as out:
            shutil.copyfileobj(inputs, out)
        for (name, width), file in zip(widths.items(), waiting, strict=True):
            with _array(archive, name, f"<U{width}", (count,)) as out:
                while lines := list(itertools.islice(file, _PAGE)):
                    out.write(np.array(list(map(json.loads, lines)), f"<U{width}").tobytes())
    return count


@contextmanager
def _array(
    archive: zipfile.ZipFile, name: str, kind: str, shape: tuple[int, ...]
) -> Iterator[IO[bytes]]:
    with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
        npy.write_array_header_1_0(file, {"descr": kind, "fortran_order": False, "shape": shape})
        yield file
