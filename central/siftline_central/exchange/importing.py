"""An import: all of a file is checked and staged on disk, and only then goes to the store.

A label is taken if a person has changed it since the export. One that merely came back changes
nothing, so it neither undoes later work nor passes a model's label off as a person's. Nor does a
file that is imported again undo a correction from the Labelling page.
"""

import functools
import secrets
import sqlite3
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock

from siftline_central import project
from siftline_central.exchange import entries
from siftline_central.exchange.contents import Contents, was_deleted
from siftline_central.exchange.entries import Entry, UnreadableImageError
from siftline_central.exchange.ids import SampleId, label_hash
from siftline_central.exchange.label_studio import annotation_entries
from siftline_central.exchange.listing import known_labels
from siftline_central.store.commands import Import
from siftline_central.store.database import Store
from siftline_central.store.edits import Mark
from siftline_central.store.samples import LabelledBy
from siftline_common.errors import InputError
from siftline_common.samples.labels import class_names, respelled
from siftline_common.samples.open_categories import names_in, open_places
from siftline_common.schema import MAX_CLASSES, Sparse, Table, from_bytes, sample_bytes

_PAGE_SAMPLES, _PAGE_BYTES = 10_000, 8_000_000
_NAMED_SKIPS = 20
_TABLES = """
PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;
CREATE TABLE labels (
    position INTEGER PRIMARY KEY, label TEXT, model INTEGER, place TEXT, new INTEGER);
CREATE TABLE samples (raw BLOB, label TEXT, model INTEGER);
"""


@dataclass(frozen=True)
class Manner:
    label: str | None = None  # the column
    confirm: bool = False  # take labels that are as exported too, as a person's
    model_labelled: bool = False
    as_new: bool = False  # pay no heed to ids, or to what was deleted
    dry_run: bool = False


@dataclass
class Imported:
    """Counts of samples. `kept` were relabelled after the export.

    Those that are `gone` have ids, and those that are `barred` are known by their bytes.
    """

    added: int = 0
    labelled: int = 0
    cleared: int = 0
    unchanged: int = 0
    kept: int = 0
    gone: int = 0
    barred: int = 0
    unreadable: int = 0
    new_labels: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)


def import_path(folder: Path, path: Path, manner: Manner) -> Imported:
    with (
        project.open_store(folder) as store,
        FileLock(folder / "import.lock"),  # or two at once would each find a sample new
        closing(sqlite3.connect("")) as staged,  # a file that is gone however the process ends
    ):
        staging = _Staging(store, staged, manner)
        try:
            for entry in _entries(store, path, staging.known, manner, staging.result.notes):
                staging.take(entry)
        except InputError as error:
            raise InputError(f"{path}: {error}; nothing was imported") from None
        if not manner.dry_run:
            for command in staging.commands():
                project.run_command(folder, command)
        return staging.result


def _entries(
    store: Store, path: Path, known: tuple[str, ...], manner: Manner, notes: list[str]
) -> Iterator[Entry]:
    layout, name = store.identity.layout, path.name.lower()
    if path.is_file() and name.removesuffix(".gz").endswith((".csv", ".tsv")):
        return entries.table_entries(path, layout, known, manner.label, notes)
    if manner.label and path.exists():
        raise InputError("--label is for .csv and .tsv files only")
    if path.is_dir():
        return entries.folder_entries(path, layout, known, notes)
    if path.is_file() and name.endswith(".json"):
        return annotation_entries(path, notes)
    return entries.array_entries(path, layout, notes)


class _Staging:
    def __init__(self, store: Store, staged: sqlite3.Connection, manner: Manner) -> None:
        self._store = store
        self._staged = staged
        self._manner = manner
        self.known = known = known_labels(store)
        self._spelled = functools.lru_cache(4096)(lambda label: respelled([label], known)[0])
        self._page = min(_PAGE_SAMPLES, 1 + _PAGE_BYTES // sample_bytes(store.identity.layout))
        self._contents = functools.cache(lambda labels: Contents(store, self._page, labels=labels))
        self._rows = isinstance(store.identity.layout, Table | Sparse)
        self.result = Imported()
        staged.executescript(_TABLES)

    def take(self, entry: Entry) -> None:
        label = self._spelled(entry.label)
        model = self._manner.model_labelled or (entry.model_labelled and not self._manner.confirm)
        if (label, model) != (entry.label, entry.model_labelled):
            entry = entry._replace(label=label, model_labelled=model)
        if entry.id and not (self._manner.as_new and entry.sample):
            if entry.id.project != self._store.identity.project:
                hint = "; --as-new adds its samples to this one" * bool(entry.sample)
                raise InputError(f"{entry.place}: it was exported from another project{hint}")
            self._relabel(entry.id.position, entry)
            return
        assert entry.sample is not None
        try:
            raw = entry.sample().tobytes()
        except UnreadableImageError as error:
            self.result.unreadable += 1
            if self.result.unreadable <= _NAMED_SKIPS:
                self.result.notes.append(f"skipped {error}")
            return
        if position := self._match(raw, entry):
            self._relabel(position, entry._replace(id=None, untouched=None, exported=None))
        elif not self._manner.as_new and was_deleted(self._store, raw):
            self.result.barred += 1
        else:
            row = raw, entry.label, entry.model_labelled
            self._staged.execute("INSERT INTO samples VALUES (?, ?, ?)", row)
            self.result.added += 1
            self._note_label(entry.label)

    def commands(self) -> Iterator[Import]:
        """Each is small enough for one step of the coordinator."""
        layout = self._store.identity.layout
        rows = self._staged.execute("SELECT position, label, model FROM labels WHERE new")
        while page := rows.fetchmany(_PAGE_SAMPLES):
            yield Import(labels=[(position, label, bool(by)) for position, label, by in page])
        rows = self._staged.execute("SELECT raw, label, model FROM samples")
        while page := rows.fetchmany(self._page):
            raws = b"".join(raw for raw, _, _ in page) if open_places(layout) else b""
            yield Import(
                first_id=2**32 + secrets.randbits(62),
                samples=[(raw, label, bool(by)) for raw, label, by in page],
                categories=names_in(layout, from_bytes(layout, raws)) if raws else {},
            )

    def _match(self, raw: bytes, entry: Entry) -> int | None:
        """Equal rows may be different events, so a row never takes another's label away."""
        if not (self._rows and entry.label) or entry.model_labelled:
            return self._contents(False).match(raw)
        contents = self._contents(True)
        return contents.match(raw, entry.label) or contents.match(raw)

    def _relabel(self, position: int, entry: Entry) -> None:
        store, result = self._store, self.result
        found = store.transaction.execute(
            "SELECT site, id, label, labelled_by, audit_level IS NOT NULL OR label_revision > 0, "
            "mark FROM samples LEFT JOIN marks USING (position) WHERE position = ?",
            [position],
        ).fetchone()
        if found and entry.id and entry.id != SampleId.of(entry.id.project, position, *found[:2]):
            found = None
        if not found or found[-1] == Mark.DELETED:
            result.gone += 1
            return
        label, by, reserved, mark = found[2:]
        same = entry.label == label
        untouched = (same or not entry.label) if entry.untouched is None else entry.untouched
        if untouched and not (self._manner.confirm and (entry.label or entry.untouched)):
            outdated = bool(entry.untouched) and not same
            result.kept += outdated
            result.unchanged += not outdated
            return
        corrected = mark == Mark.CHECKED and entry.exported != label_hash(label)
        if corrected and not (same or self._manner.confirm):
            result.kept += 1
            return
        if entry.model_labelled:  # it replaces only another model's label
            new = not (same or reserved) and bool(entry.label) and by in (None, LabelledBy.TEACHER)
        else:
            new = not same or by == LabelledBy.TEACHER
        if self._is_first(position, entry, new=new) and new:
            result.labelled += bool(entry.label)
            result.cleared += not entry.label
            self._note_label(entry.label)
        else:
            result.unchanged += 1

    def _is_first(self, position: int, entry: Entry, *, new: bool) -> bool:
        query = "SELECT label, place FROM labels WHERE position = ?"
        if earlier := self._staged.execute(query, [position]).fetchone():
            if earlier[0] != entry.label:
                raise InputError(
                    f"{earlier[1]} and {entry.place} give one sample different labels, "
                    f"{earlier[0] or ''!r} and {entry.label or ''!r}; remove one"
                )
            return False
        place = entry.place.encode(errors="replace").decode()
        row = position, entry.label, entry.model_labelled, place, new
        self._staged.execute("INSERT INTO labels VALUES (?, ?, ?, ?, ?)", row)
        return True

    def _note_label(self, label: str | None) -> None:
        if label and label not in self.known:
            self.result.new_labels[label] += 1
            if len(self.result.new_labels) + len(self.known) > MAX_CLASSES:
                class_names([*self.known, *self.result.new_labels])  # refuses so many
