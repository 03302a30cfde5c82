"""Labels from the page, and nothing else, improve what sites serve."""

import numpy as np

from siftline_central.store.edits import Action, Change, EditSamples
from siftline_common.release.scoring import score
from tests.labelling.desk import catch_up, page
from tests.rigs import points


def tilted(inputs):
    return np.where(inputs[:, 0] + inputs[:, 1] > 0, "right", "left").astype(object)


def label_pages(rig, pages):
    for _ in range(pages):
        catch_up(rig.store)
        positions = [each.position for each in page(rig.store)]
        pairs = zip(positions, tilted(rig.store.samples.inputs(positions)), strict=True)
        rig.fleet.command(EditSamples([Change(p, Action.LABEL, label) for p, label in pairs]))
        rig.wait(20)


def test_labels_bring_a_retrain_while_sites_are_idle_and_it_passes_the_gate_and_the_canary(rig):
    rig, test = rig(sites=2, rounds=None), points(1000, seed=9).inputs
    rig.stream(2, lambda *_: None, count=300)
    rig.wait(7200)
    before = score(rig.site.core.model, test, tilted(test))
    label_pages(rig, 4)
    assert rig.decided() == []
    rig.wait(11)
    assert rig.decided() == ["retrain"]
    rig.stream(2, lambda *_: None)
    assert rig.decided() == ["retrain", "canary", "issue"]
    assert rig.serving() == {2}
    assert rig.store.history.current().evidence.fresh.labelled == 40
    assert score(rig.site.core.model, test, tilted(test)) > before + 0.1

    catch_up(rig.store)
    assert set(rig.store.transaction.execute("SELECT release FROM guesses")) == {(2,)}


def test_a_later_retrain_learns_corrections_and_not_what_was_deleted(rig):
    rig = rig(rounds=None, gate__held_out=0, labelling__retrain_after=0, model__name="pac")
    stored = list(rig.store.samples.after())
    names = {"left": "right", "right": "left"}
    changes = [
        Change(s.position, Action.LABEL, names[s.sample.label], s.sample.label) for s in stored
    ]
    deletions = [Change(c.position, Action.DELETE, None, c.was) for c in changes[:30]]
    rig.fleet.command(EditSamples(deletions + changes[30:]))
    rig.wait(3600)
    assert rig.decided() == []
    rig.retrain()
    assert rig.store.history.current().training_samples == 70
    test = points(200, seed=9)
    assert score(rig.site.core.model, test.inputs, test.labels) < 0.15
