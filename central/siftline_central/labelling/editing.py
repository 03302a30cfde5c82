"""Carrying out people's edits, as a part of the coordinator's core.

A change names the label that its maker saw. If someone else has changed the sample since, that
stands and the change is a conflict, so a bulk accept never overwrites a colleague's correction. A
change that is already made is no conflict, so a repeat is harmless. A teacher's label never stands
in the way. An undo, likewise, leaves alone what has changed since.
"""

from msgspec.structs import replace

from siftline_central.labelling.classes import name_class, offered_classes
from siftline_central.store.database import Store
from siftline_central.store.edits import (
    KEPT_EDITS,
    Action,
    Change,
    Edit,
    Editing,
    EditSamples,
    Mark,
    NameClass,
    State,
    Step,
    UndoEdit,
)
from siftline_central.store.samples import OPERATOR_REVISION, LabelledBy
from siftline_common.config import suggest
from siftline_common.errors import InputError
from siftline_common.samples.labels import label_text, respelled
from siftline_common.units import format_duration

RESTORABLE_S = 600.0  # after that, a deleted sample is removed for good
_SUGGESTED = 20


def carry_out(store: Store, number: int, command: Editing, wall: float) -> None:
    match command:
        case EditSamples(changes):
            _edit(store, number, _spelled(store, changes), wall)
        case UndoEdit(edit):
            _undo(store, edit, wall)
        case NameClass():
            name_class(store, command)


def _spelled(store: Store, changes: list[Change]) -> list[Change]:
    """All are checked before any is made."""
    classes = offered_classes(store)
    labels = respelled((label_text(change.label) for change in changes), classes)
    for change, label in zip(changes, labels, strict=True):
        if (label is None) == (change.action is Action.LABEL):
            need = "needs a label" if label is None else "takes no label"
            raise InputError(f"sample {change.position}: the action '{change.action}' {need}")
        if label and label not in classes:
            hint = f"; {suggest(label, classes)}" if len(classes) <= _SUGGESTED else ""
            raise InputError(f"{label!r} is no class, so add it first{hint}")
    if len({change.position for change in changes}) < len(changes):
        raise InputError("an edit may name each sample only once")
    return [replace(change, label=label) for change, label in zip(changes, labels, strict=True)]


def _edit(store: Store, number: int, changes: list[Change], wall: float) -> None:
    steps, conflicts = [], []
    store.samples.keep_taught_from_measuring()
    for change in changes:
        before = store.edits.state(change.position)
        if before and _is_made(change, before):
            continue
        if before is None or _collides(change, before):
            conflicts.append(change.position)
            continue
        _make(store, change, before, wall)
        after = store.edits.state(change.position)
        assert after is not None
        steps.append(Step(change.position, before, after))
    store.edits.save(number, Edit(wall, steps, conflicts))


def _is_made(change: Change, state: State) -> bool:
    if change.action is not Action.LABEL:
        return state.mark is (Mark.SKIPPED if change.action is Action.SKIP else Mark.DELETED)
    confirms = change.was == change.label and state.mark is not Mark.CHECKED
    by_model = state.labelled_by == LabelledBy.TEACHER
    return state.label == change.label and not (confirms or by_model)


def _collides(change: Change, state: State) -> bool:
    seen = state.label == change.was or state.labelled_by == LabelledBy.TEACHER
    return state.mark is Mark.DELETED or not seen


def _make(store: Store, change: Change, before: State, wall: float) -> None:
    if change.label is not None:
        store.samples.label([(change.position, change.label)])
        if change.was is not None:
            store.edits.mark(change.position, Mark.CHECKED, wall)
        return
    # It stops teaching and measuring at once. A site may still label what nobody here could.
    mark = Mark.SKIPPED if change.action is Action.SKIP else Mark.DELETED
    revision = OPERATOR_REVISION if mark is Mark.DELETED or before.label else before.revision
    store.edits.set_state(change.position, State(None, None, revision, None, mark), wall)
    store.samples.count_labels(before.label is not None)


def _undo(store: Store, number: int, wall: float) -> None:
    edit = store.edits.edit(number)
    if edit is None:
        raise InputError(f"there is no edit {number}; the latest {KEPT_EDITS:,} can be undone")
    if edit.undone:
        return
    if wall - edit.at >= RESTORABLE_S and any(s.after.mark is Mark.DELETED for s in edit.steps):
        raise InputError(f"a deletion can be undone for {format_duration(RESTORABLE_S)} only")
    store.samples.keep_taught_from_measuring()
    conflicts = []
    for step in edit.steps:
        if store.edits.state(step.position) != step.after:
            conflicts.append(step.position)
            continue
        store.edits.set_state(step.position, step.before, wall)
        store.samples.count_labels(step.before.label != step.after.label)
    store.edits.save(number, replace(edit, conflicts=conflicts, undone=True))
