"""Reading a project's store while the coordinator writes on."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from siftline_central.store.database import FILE, Store


@contextmanager
def snapshot(folder: Path) -> Iterator[Store]:
    """The store as it is at one moment, for reading only."""
    with closing(Store(folder / FILE)) as store:
        store.transaction.execute("PRAGMA query_only = ON")
        store.transaction.execute("BEGIN")
        yield store
