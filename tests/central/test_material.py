"""What a job reads from a store that is far larger than a synopsis."""

import numpy as np
import pytest
from msgspec.structs import replace

from siftline_central.config import ProjectSettings
from siftline_central.jobs import plan_job
from siftline_central.store.database import Identity, Store
from siftline_central.store.sites import Span
from siftline_central.training import material, source
from siftline_central.training.catalogue import list_samples
from siftline_central.training.portions import evenly
from siftline_common.learning.settings import Recipe, SynopsisSettings, TrainingSettings
from siftline_common.protocol.parcels import LateLabel, Sample
from siftline_common.schema import Schema
from tests.rigs import points

COUNT = 20_000
DATA = points(COUNT)


@pytest.fixture(autouse=True)
def _small_limits(monkeypatch):
    monkeypatch.setattr(source, "_LISTED", 2000)
    monkeypatch.setattr(material, "_EXAMINED", 1000)


def stored(tmp_path, labels=DATA.labels, audits=()):
    """Sites 1 and 2 take turns, and sample i is at position i + 1."""
    store = Store(tmp_path / "db", Identity("p", b"", DATA.layout), durable=False)
    for start in range(0, COUNT, 50):
        samples = (
            Sample(i, DATA.inputs[i].tobytes(), labels[i], 0 if i in audits else None)
            for i in range(start, start + 50)
        )
        store.samples.add(1 + start // 50 % 2, 1, samples, 0)
    return store


def gather(store, serving=None, job=None, steps="auto", **synopsis):
    recipe = Recipe(
        synopsis=SynopsisSettings(size=200, **synopsis), training=TrainingSettings(steps=steps)
    )
    job = replace(plan_job(ProjectSettings(), 2), recipe=recipe, **job or {})
    known = serving.schema.classes if serving else ()
    rng = np.random.default_rng(0)
    return material.gather(store.samples, DATA.layout, job, known, serving, rng)


def drawn(course, epochs=40):
    synopses = [course.first, *(course.draw() for _ in range(epochs - 1))]
    return np.concatenate([each.keys for each in synopses]) - 1


def test_a_catalogue_is_bounded_and_its_weights_add_up_to_the_store(tmp_path):
    listed = list_samples(stored(tmp_path).samples, 2000, np.random.default_rng(0))
    assert len(listed.positions) == 2000
    assert listed.stands_for.sum() == COUNT
    assert (np.array(listed.labels)[listed.codes] == DATA.labels[listed.positions - 1]).all()


def test_epochs_are_fresh_and_even_and_read_only_their_own_samples(tmp_path, monkeypatch):
    store, read = stored(tmp_path), []
    inputs = store.samples.inputs
    monkeypatch.setattr(store.samples, "inputs", lambda at: read.append(len(at)) or inputs(at))
    course = gather(store).course
    rows = drawn(course)
    assert (course.stored, max(read)) == (COUNT, 200)
    assert (course.first.inputs == DATA.inputs[course.first.keys - 1]).all()
    assert len(set(rows)) > 0.75 * len(rows)  # independent draws would give 0.82
    assert np.bincount(rows * 4 // COUNT) / len(rows) == pytest.approx([0.25] * 4, abs=0.03)


def test_an_old_rare_class_is_in_every_synopsis(tmp_path):
    labels = DATA.labels.copy()
    labels[10:14] = "rare"
    gathered = gather(stored(tmp_path, labels))
    assert "rare" in gathered.classes
    assert np.bincount(drawn(gathered.course, 5))[10:14].tolist() == [5] * 4


def test_few_labels_in_a_large_store_are_all_used_late_ones_too(tmp_path):
    store = stored(tmp_path, np.where(np.arange(COUNT) % 200 == 0, DATA.labels, None))
    store.samples.take_late_labels(1, [LateLabel(1, "left", 1), LateLabel(0, "right", 1)])
    store.samples.label([(3, "left")])
    assert store.samples.labelled_count() == len(gather(store).course.first) == 102


def test_measuring_and_suspect_samples_are_in_no_epoch(tmp_path):
    audits = range(0, COUNT, 20)
    gathered = gather(stored(tmp_path, audits=audits), job={"left_out": (Span(2, 0, COUNT // 2),)})
    rows = drawn(gathered.course)
    assert not np.isin(rows, audits).any()
    assert set(rows[rows < COUNT // 2] // 50 % 2) == {0}
    assert len(gathered.measured.targets) == 800


def test_the_check_for_convergence_is_in_no_epoch(tmp_path):
    course = gather(stored(tmp_path), steps="converge").course
    assert len(course.check) == 200
    assert not np.isin(drawn(course) + 1, course.check.keys).any()


def test_classes_and_sites_are_drawn_by_their_weights(tmp_path):
    job = {"site_weights": ((2, 3.0),)}
    rows = drawn(gather(stored(tmp_path), job=job, kind="weighted", weights="left=0.25").course)
    assert np.mean(DATA.labels[rows] == "left") == pytest.approx(0.2, abs=0.03)
    assert np.mean(rows // 50 % 2) == pytest.approx(0.75, abs=0.04)


class Plain:
    """A release whose embedding is the row itself."""

    schema = Schema(DATA.layout, ("left", "right"))

    def run(self, inputs):
        return None, inputs


def test_no_epoch_brings_back_an_earlier_concept(tmp_path):
    labels, turn = DATA.labels.copy(), COUNT - 400
    labels[turn:] = np.where(labels[turn:] == "left", "right", "left")
    gathered = gather(stored(tmp_path, labels), Plain())
    assert np.mean(drawn(gathered.course) < turn) < 0.1
    assert gathered.outdated > 0.95 * turn


def test_without_a_change_nothing_is_forgotten(tmp_path):
    gathered = gather(stored(tmp_path), Plain())
    assert (gathered.outdated, gathered.course.stored) == (0, COUNT)


def test_a_weight_for_no_class_or_site_is_named_in_the_decision_log(rig):
    project = rig(synopsis__kind="weighted", synopsis__weights="left=2, site-1=3, lfet=2")
    project.retrain()
    retrain, *_ = project.store.journal.entries(last=-1, keeps=False).values()
    assert retrain.reason.endswith("no class or site is named 'lfet'")


def test_a_catalogue_stays_short_once_retention_has_taken_the_early_samples(tmp_path):
    store = stored(tmp_path)
    store.samples.remove(np.arange(1, 16_001))
    listed = list_samples(store.samples, 400, np.random.default_rng(0))
    assert len(listed.positions) == pytest.approx(400, rel=0.15)
    assert listed.stands_for.sum() == pytest.approx(4000, rel=0.15)


def test_thinning_a_large_store_keeps_small_classes_whole():
    targets = np.repeat([0, 1, 2], [6000, 300, 10])
    kept = targets[evenly(targets, 1000, np.random.default_rng(0))]
    assert np.bincount(kept).tolist() == [690, 300, 10]
