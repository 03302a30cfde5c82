"""Stored samples, as a download."""

import shutil
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Query
from fastapi.responses import FileResponse

from siftline_central.exchange.listing import Filter
from siftline_central.exchange.writing import export_samples
from siftline_central.web.routing import Snapshot
from siftline_common.errors import InputError
from siftline_common.schema import Images, Sparse, Table, sample_bytes

router = APIRouter(tags=["Fleet"])
_MOST_SAMPLES, _MOST_BYTES = 10_000, 100_000_000
_SUFFIXES = {Images: "", Table: ".csv", Sparse: ".svm"}
_downloads = threading.BoundedSemaphore(2)


def _scratch() -> Iterator[Path]:
    """It lasts until the answer has been sent."""
    if not _downloads.acquire(blocking=False):
        raise HTTPException(429, "two downloads are under way already; try again after them")
    try:
        with tempfile.TemporaryDirectory(prefix="siftline-") as scratch:
            yield Path(scratch)
    finally:
        _downloads.release()


class _Download(FileResponse):
    media_type = "application/octet-stream"


@router.get("/export", response_class=_Download, status_code=200)
def download_samples(
    store: Snapshot,
    scratch: Annotated[Path, Depends(_scratch)],
    site: Annotated[str | None, Query(description="Only this site's.")] = None,
    last: Annotated[int | None, Query(ge=1, description="By default, as many as allowed.")] = None,
) -> FileResponse:
    """The latest stored samples, 10,000 or 100 MB at most: class folders in a `.zip` file for
    images, `.csv` for tables, `.svm` for sparse rows, and else `.npz`."""
    layout = store.identity.layout
    most = max(1, min(_MOST_SAMPLES, _MOST_BYTES // sample_bytes(layout)))
    if last and last > most:
        raise InputError(f"a download has {most:,} samples at most; use `siftline-central export`")
    path = scratch / f"samples{_SUFFIXES.get(type(layout), '.npz')}"
    wanted = Filter(sites=() if site is None else (site,), last=last or most)
    count = export_samples(store, path, wanted)
    if path.is_dir():
        path = Path(shutil.make_archive(str(path), "zip", path))
    return _Download(path, filename=f"latest-{count}-{path.name}", media_type=_Download.media_type)
