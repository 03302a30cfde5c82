"""The names of open categories, as sites have told them."""

import msgspec

from siftline_central.store.database import Store
from siftline_common.samples.open_categories import MOST_NAMES

_NAME = "categories"


def category_names(store: Store) -> dict[int, str]:
    saved = store.journal.memory(_NAME)
    return msgspec.msgpack.decode(saved, type=dict[int, str]) if saved else {}


def note_categories(store: Store, names: dict[int, str]) -> None:
    """The first spelling stands, and so do the first names once there are too many."""
    if names and len(known := category_names(store)) < MOST_NAMES:
        new = [pair for pair in names.items() if pair[0] not in known]
        known.update(new[: MOST_NAMES - len(known)])
        save_categories(store, known)


def save_categories(store: Store, names: dict[int, str]) -> None:
    store.journal.remember(_NAME, msgspec.msgpack.encode(names))
