"""Stored samples, written out in the forms that Siftline reads."""

import csv
import math
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

import numpy as np
from PIL import Image

from siftline_central.store.database import Store
from siftline_common.errors import InputError
from siftline_common.samples.folders import UNLABELLED_FOLDER
from siftline_common.samples.svmlight import line_of
from siftline_common.schema import Array, Column, Images, Sparse, Table, from_bytes
from siftline_common.site_settings import LOSSLESS
from siftline_common.spreadsheets import text_cell

Row = tuple[int, str, str, Array, str]  # position, site, label, sample, fidelity


def export_samples(store: Store, path: Path) -> int:
    """Write .npz, .csv or .svm if `path` ends so, and else class folders. Returns the count."""
    layout = store.identity.layout
    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
        raise InputError(f"{path} exists already; choose a new name")
    if isinstance(layout, Sparse):
        return _write_sparse(_rows(store), path)
    if path.suffix.lower() == ".npz":
        return _write_arrays(list(_rows(store)), path)
    if isinstance(layout, Table) and path.suffix.lower() == ".csv":
        return _write_table(_rows(store), layout, path)
    if isinstance(layout, Images) and path.suffix.lower() != ".csv":
        return _write_folders(_rows(store), path)
    other = {Table: " or a .csv file", Images: " or a folder"}.get(type(layout), "")
    raise InputError(f"{path}: this project's samples go to a .npz file{other}")


def _rows(store: Store) -> Iterator[Row]:
    names = {site.number: site.name for site in store.sites.all()}
    for stored in store.samples.after():
        sample = from_bytes(store.identity.layout, stored.sample.raw)[0]
        yield (
            stored.position,
            names.get(stored.site, "initial"),
            stored.sample.label or "",
            sample,
            stored.sample.fidelity,
        )


def _write_arrays(rows: list[Row], path: Path) -> int:
    _, sites, labels, samples, fidelities = zip(*rows, strict=True)
    with path.open("wb") as file:
        np.savez_compressed(
            file, x_train=np.stack(samples), y_train=labels, site_train=sites, fidelity=fidelities
        )
    return len(rows)


def _write_table(rows: Iterator[Row], layout: Table, path: Path) -> int:
    header = [column.name for column in layout.columns] + [layout.label_column or "label"]
    site_column = "site"
    while site_column in (name.lower() for name in header):
        site_column += "_"
    count = 0
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(text_cell, [*header, site_column]))
        for _, site, label, sample, _ in rows:
            cells = map(_cell, layout.columns, sample)
            writer.writerow([*cells, text_cell(label), text_cell(site)])
            count += 1
    return count


def _write_sparse(rows: Iterator[Row], path: Path) -> int:
    if path.suffix.lower() != ".svm":
        raise InputError(f"{path}: this project's samples go to a .svm file")
    count = 0
    with path.open("w", encoding="utf-8") as file:
        for _, site, label, sample, _ in rows:
            file.write(f"{line_of(label, sample)} # {site}\n")
            count += 1
    return count


def _cell(column: Column, value: np.float32) -> str:
    if math.isnan(value):
        return ""
    if column.categories is None:
        return str(value)
    return text_cell(column.categories[int(value)]) if 0 <= value < len(column.categories) else ""


def _write_folders(rows: Iterator[Row], path: Path) -> int:
    count = 0
    for position, _, label, sample, fidelity in rows:
        folder = path / (_file_name(label) or UNLABELLED_FOLDER)
        folder.mkdir(parents=True, exist_ok=True)
        pixels = sample[..., 0] if sample.shape[2:] == (1,) else sample
        note = "" if fidelity == LOSSLESS else f" ({fidelity})"
        Image.fromarray(pixels).save(folder / f"{position:08}{note}.png")
        count += 1
    return count


def _file_name(label: str) -> str:
    """A label as one visible file name: it came from a site, and must not steer a path."""
    name = "".join(c if c.isalnum() or c in " ,+()&'" else quote(c, safe="") for c in label)
    return "%2E" + name[1:] if name.startswith(".") else name
