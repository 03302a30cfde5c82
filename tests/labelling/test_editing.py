import pytest

from siftline_central.labelling import listing
from siftline_central.labelling.classes import offered_classes
from siftline_central.labelling.editing import RESTORABLE_S
from siftline_central.store.commands import Delete
from siftline_central.store.edits import Action, NameClass
from siftline_central.store.samples import LabelledBy
from siftline_common.errors import InputError
from siftline_common.protocol.parcels import LateLabel
from tests.labelling.desk import catch_up, do, edit, labels, page, send, undo
from tests.rigs import points

LABEL, SKIP, DELETE = Action
ROWS = points(3, seed=1).inputs


def test_a_bulk_accept_leaves_a_colleagues_correction_and_a_repeat_changes_nothing(store):
    a, b, c = send(store, ROWS)
    edit(store, (a, LABEL, "left"))
    accept = [(position, LABEL, "right") for position in (a, b, c)]
    first, taken = edit(store, *accept), store.samples.labels_taken()
    again = store.edits.edit(edit(store, *accept[1:]))
    assert store.edits.edit(first).conflicts == [a]
    assert (again.steps, again.conflicts, store.samples.labels_taken()) == ([], [], taken)
    assert labels(store, [a, b, c]) == ["left", "right", "right"]

    edit(store, (b, LABEL, "left", "right"))
    assert undo(store, first).conflicts == [b]
    assert labels(store, [a, b, c]) == ["left", "left", None]


def test_an_undo_gives_a_label_back_to_its_giver(store):
    (sent,) = send(store, ROWS[:1], ["left"])
    undo(store, edit(store, (sent, LABEL, "right", "left")))
    (stored,) = store.samples.after(sent - 1)
    assert (stored.sample.label, stored.labelled_by) == ("left", LabelledBy.SITE)
    store.samples.take_late_labels(1, [LateLabel(stored.sample.id, "right", 1)])
    assert labels(store, [sent]) == ["right"]


def test_a_deleted_sample_stops_teaching_at_once_and_is_removed_when_its_time_is_up(store):
    kept, gone, _ = send(store, ROWS, ["left"] * 3)
    first, second = (edit(store, (position, DELETE, None, "left")) for position in (kept, gone))
    assert store.samples.labelled_count() == 101
    assert store.edits.edit(edit(store, (gone, LABEL, "right"))).conflicts == [gone]
    catch_up(store, wall=RESTORABLE_S - 1)
    assert not page(store)
    assert not store.commands.open_after(0)

    undo(store, first, wall=RESTORABLE_S - 1)
    assert labels(store, [kept]) == ["left"]
    with pytest.raises(InputError, match="can be undone for 10"):
        undo(store, second, wall=RESTORABLE_S)
    catch_up(store, wall=RESTORABLE_S)
    assert [command for _, command in store.commands.open_after(0)] == [Delete([gone])]


def test_a_label_must_be_a_class_and_one_mistake_refuses_the_whole_edit(store):
    a, b, _ = send(store, ROWS)
    with pytest.raises(InputError, match=r"'lfet' is no class.*did you mean 'left'"):
        edit(store, (a, LABEL, "left"), (b, LABEL, "lfet"))
    assert labels(store, [a, b]) == [None, None]

    for name in (" On  edge ", "on edge", "typo"):
        do(store, NameClass(name))
    do(store, NameClass("typo", offered=False))
    assert offered_classes(store) == ("left", "right", "On edge")
    edit(store, (a, LABEL, "LEFT"), (b, LABEL, "on edge"))
    assert labels(store, [a, b]) == ["left", "On edge"]
    with pytest.raises(InputError, match="relabel them first"):
        do(store, NameClass("On edge", offered=False))


def test_labelled_samples_are_found_by_class_site_and_source(store):
    one, two = (send(store, ROWS, ["left", "LEFT", "right"], site=site) for site in (1, 2))
    edit(store, (two[2], LABEL, "left", "right"))
    last = 2**63 - 1
    assert listing.labelled(store, 9, last, "left", site=1) == one[1::-1]
    assert listing.labelled(store, 9, last, by=LabelledBy.OPERATOR) == two[2:]
    assert listing.labelled(store, 3, before=two[1]) == [two[0], one[2], one[1]]
