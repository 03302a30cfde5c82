import numpy as np

from siftline_central.labelling import audit, guessing
from siftline_central.labelling.listing import Desks
from siftline_central.labelling.standing import describe_labelling, labelling_status
from siftline_central.store import guesses
from siftline_central.store.edits import Action, Mark
from tests.labelling.desk import catch_up, edit, page, send, truth
from tests.rigs import points

LABEL, SKIP, DELETE = Action


def test_uncertain_samples_come_first_with_guesses_and_duplicates_come_once(store):
    inputs = points(300, seed=1).inputs
    others = send(store, inputs)
    duplicates = send(store, np.random.default_rng(0).normal(0, 1e-3, (3000, 2)))
    assert {each.guess for each in page(store)} == {None}
    catch_up(store)
    first = [each for each in page(store, 20) if each.position in others]
    assert len(first) >= 20 - 1
    assert (
        len(page(store, 200)) == 200 > len({e.position for e in page(store, 200)} & {*duplicates})
    )
    positions = [each.position for each in first]
    distances = np.abs(store.samples.inputs(positions)[:, 0])
    assert np.median(distances) < np.median(np.abs(inputs[:, 0])) / 2
    right = [e.guess == label for e, label in zip(first, truth(store, positions), strict=True)]
    assert all(np.array(right)[distances > 0.3])


def test_a_fifth_of_a_page_is_audit_samples_drawn_blindly_and_without_a_guess(store):
    inputs = points(400, seed=2).inputs
    send(store, inputs[:100])
    audits = send(store, inputs[np.abs(inputs[:, 0]).argsort()], audit=3)
    catch_up(store)
    shown = page(store)
    assert [(e.audit_level, e.guess, e.confidence) for e in shown[:10]] == [(3, None, None)] * 10
    assert all(each.guess and each.audit_level is None for each in shown[10:])
    # They were stored from the hardest to the easiest, and a uniform draw has a mean rank of 200.
    ranks = np.array(store.edits.marked(Mark.DRAWN, 100)) - audits[0]
    assert abs(ranks.mean() - 200) < 3 * 400 / np.sqrt(12 * audit.DRAWN)


def test_an_audit_sample_stays_until_it_is_answered_and_a_skip_is_counted(store):
    send(store, points(40, seed=3).inputs, audit=0)
    catch_up(store)
    hard, blurred, private, *easy = drawn = [each.position for each in page(store)]
    assert "lacks 100 labels" in describe_labelling(labelling_status(store))[0]
    edit(store, (blurred, SKIP), (private, DELETE), *((p, LABEL, "left") for p in easy[:18]))
    with store.transaction:
        store.samples.remove([private])
    send(store, points(2000, seed=4).inputs, audit=0)
    catch_up(store)
    assert [each.position for each in page(store)][:10] == [hard, *drawn[21:]]
    status = labelling_status(store)
    assert (status["gate_lacks"], status["audit_passed_over"]) == (82, 2)
    assert (
        "2 of 20 audit samples, so accuracy on them may be off by up to 10 points" in status["gate"]
    )


def test_a_draw_that_nobody_has_worked_on_keeps_up_with_the_traffic(store):
    first = send(store, points(30, seed=3).inputs, audit=0)
    catch_up(store)
    later = send(store, points(500, seed=4).inputs, audit=0)
    catch_up(store, wall=299)
    assert store.edits.marked(Mark.DRAWN, 100) == first
    catch_up(store, wall=300)
    easy, *hard = store.edits.marked(Mark.DRAWN, 100)
    assert len({easy, *hard} & {*later}) == 30
    edit(store, (easy, LABEL, "left"), wall=400)
    catch_up(store, wall=10**6)
    assert store.edits.marked(Mark.DRAWN, 29) == hard


def test_two_people_get_different_samples_while_there_are_enough(store):
    send(store, points(50, seed=5).inputs)
    send(store, points(20, seed=6).inputs, audit=0)
    catch_up(store)
    desks = Desks()
    ann, bob, cy = (desks.deal(store, name, 25, 0) for name in ("ann", "bob", "cy"))
    assert len({*ann, *bob}) == 50
    assert len(cy) == 25
    assert desks.deal(store, "dee", 25, now=1000) == ann


def test_wrong_labels_are_listed_until_they_are_checked_but_never_those_that_measure(store):
    data = points(200, seed=7)
    flipped = np.flatnonzero(np.abs(data.inputs[:, 0]) > 1)[:5]
    data.labels[flipped] = np.where(data.labels[flipped] == "left", "right", "left")
    sent = np.array(send(store, data.inputs, data.labels))[flipped].tolist()
    send(store, data.inputs, data.labels, audit=0)
    catch_up(store)
    assert sorted(store.guesses.doubted(5)) == sent
    confirmed = data.labels[flipped[0]]
    edit(store, (sent[0], LABEL, confirmed, confirmed))
    with store.transaction:
        store.transaction.execute("UPDATE guesses SET release = 0")
    catch_up(store)
    assert sorted(store.guesses.doubted(4)) == sent[1:]


def test_the_guesses_are_bounded_and_reach_older_samples_as_later_ones_are_labelled(
    store, monkeypatch
):
    for module in (guesses, guessing):
        monkeypatch.setattr(module, "REACH", 300)
    monkeypatch.setattr(guessing, "_TRIM_EVERY", 1)
    sent = []
    for seed in range(5):
        sent += send(store, points(300, seed=seed).inputs)
        catch_up(store)
    assert store.transaction.execute("SELECT count(*) FROM guesses").fetchone()[0] == 300 + 90
    with store.transaction:
        store.samples.label((position, "left") for position in sent[100:])
    catch_up(store)
    assert all(each.guess and each.position in sent[:100] for each in page(store))
