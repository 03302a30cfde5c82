"""The classes from which people and the teacher choose."""

import msgspec

from siftline_central.store.database import Store
from siftline_central.store.edits import NameClass
from siftline_common.errors import InputError
from siftline_common.samples.labels import fold, label_text, respelled
from siftline_common.schema import MAX_CLASSES

_NAME = "added classes"


def _added(store: Store) -> list[str]:
    saved = store.journal.memory(_NAME)
    return msgspec.msgpack.decode(saved, type=list[str]) if saved else []


def offered_classes(store: Store) -> tuple[str, ...]:
    """Those of the newest release, then those that were added, then other labels in the store."""
    names = store.history.newest().classes
    counts = store.samples.label_counts()
    taken, more = {fold(name) for name in names}, []
    for name in (*_added(store), *sorted(counts, key=lambda name: -counts[name])):
        if fold(name) not in taken:
            taken.add(fold(name))
            more.append(name)
    return (*names, *more)[:MAX_CLASSES]


def name_class(store: Store, command: NameClass) -> None:
    """Adding a class that is there changes nothing."""
    classes, added = offered_classes(store), _added(store)
    (name,) = respelled([label_text(command.name)], classes)
    if name is None:
        raise InputError("a class needs a name")
    if not command.offered:
        if name in store.history.newest().classes:
            raise InputError(f"a release has learnt {name!r}, so it stays")
        if name in respelled(store.samples.labels(), classes):
            raise InputError(f"samples are labelled {name!r}; relabel them first")
        added = [each for each in added if each != name]
    elif name not in classes:
        if len(classes) >= MAX_CLASSES:
            raise InputError(f"a project has at most {MAX_CLASSES:,} classes")
        added.append(name)
    store.journal.remember(_NAME, msgspec.msgpack.encode(added))
