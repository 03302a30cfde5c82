"""PAC and FSOL at the centre, on sparse rows and on tables."""

import numpy as np
import onnxruntime
import pytest

from siftline_central.config import ProjectSettings
from siftline_central.exchange.listing import Filter
from siftline_central.exchange.writing import export_samples
from siftline_central.training.learners import learner_for
from siftline_central.training.patches import make_patch
from siftline_central.tuning import worker
from siftline_central.tuning.settings import TuningSettings
from siftline_central.tuning.space import Space
from siftline_central.tuning.trials import Ground, Order, run_trial
from siftline_common.config import load_settings
from siftline_common.errors import InputError
from siftline_common.learning.course import Course
from siftline_common.learning.model_settings import ModelSettings
from siftline_common.learning.settings import Recipe
from siftline_common.metric import Metric
from siftline_common.release.manifest import Conduct
from siftline_common.release.runtime import Model
from siftline_common.release.scoring import score
from siftline_common.samples.labels import positions
from siftline_common.samples.prepare import prepare_batch
from siftline_common.samples.readers import Data, read_data
from siftline_common.schema import MAX_INDEX, Images, Schema, Sparse, to_bytes
from siftline_sim.engine import simulate
from siftline_sim.plan import make_plan
from siftline_sim.report import write_report
from tests.rigs import mails, points, scenario

THREE = ("ham", "spam", "news")


def learn(data, classes=("ham", "spam"), weights=None, watcher=None, **options):
    options = {"model.name": "pac"} | {k.replace("__", "."): v for k, v in options.items()}
    learner = learner_for(load_settings(ProjectSettings, None, options.items()).recipe)
    course = Course.whole(data.inputs, positions(data.labels, classes))
    schema = Schema(data.layout, classes)
    return learner.learn(course, schema, seed=0, weights=weights, watcher=watcher)


def accuracy(onnx, data):
    return score(Model(onnx), data.inputs, data.labels)


@pytest.mark.parametrize("scale", ["auto", 0.2])
@pytest.mark.parametrize("rule", ["pac", "fsol"])
def test_a_sparse_release_is_small_patches_well_and_takes_a_new_class(rule, scale):
    options = {"model__name": rule, "model__scale": scale}
    first = learn(mails(400), **options)
    assert accuracy(onnx := first.release(1), mails(200, seed=1)) > 0.95
    assert len(onnx) < 6000  # a dense one would take 4 MB
    second = learn(mails(440), weights=first.weights(), **options)
    assert second.warm
    assert len(make_patch(onnx, second.release(2))) < len(make_patch(None, onnx)) / 2
    third = learn(mails(400, THREE), THREE, second.weights(), **options)
    fourth = learn(mails(400, (*THREE, "x")), (*THREE, "x"), third.weights(), **options)
    assert accuracy(fourth.release(4), mails(200, (*THREE, "x"), seed=1)) > 0.9


def test_it_keeps_what_it_learnt_of_features_that_the_new_samples_lack():
    weights = learn(mails(400)).weights()
    onnx = learn(mails(400, vocabulary=1), weights=weights).release(2)
    assert min(accuracy(onnx, mails(200, seed=1, vocabulary=v)) for v in (0, 1)) > 0.9


def test_plain_onnxruntime_runs_it_on_padded_pairs():
    data = mails(300)
    onnx = learn(data).release(1, Conduct(offsets=(0, 0.5)))
    rows = prepare_batch(data.layout, [data.inputs[0], {}, {MAX_INDEX: 3e38}, data.inputs[1]])
    padded = np.zeros((4, 60, 2), np.float32)
    for place, row in enumerate(rows):
        padded[place, : len(row) - 1] = row[:-1]
    (plain,) = onnxruntime.InferenceSession(onnx).run(["probabilities"], {"input": padded})
    assert plain == pytest.approx(Model(onnx).run(rows)[0], abs=1e-6)
    assert plain[1] == pytest.approx(plain[2])  # an unknown feature says nothing
    assert plain[[0, 3]].argmax(axis=1).tolist() == positions(data.labels[:2], THREE).tolist()


def test_a_release_is_there_wherever_training_stops():
    reports, data = [], mails(400)
    learn(data, watcher=lambda progress: reports.append(progress.probabilities(data.inputs)))
    assert len(reports) == 10
    assert np.mean(reports[0].argmax(axis=1) == positions(data.labels, THREE)) > 0.8
    cut_short = learn(data, training__time_limit="0.000001s").release(1)
    assert cut_short == learn(data, training__steps=1).release(1)


@pytest.mark.parametrize("rule", ["pac", "fsol"])
def test_on_a_table(rule):
    classes, data = ("left", "right"), points(400, columns=5)
    data.inputs[::7, 3] = np.nan
    first = learn(data, classes, model__name=rule)
    assert accuracy(first.release(1), points(300, columns=5, seed=1)) > 0.95
    second = learn(data.take([0, 1]), classes, first.weights(), model__name=rule, training__steps=1)
    assert second.warm
    assert second.network.head.weight[1].argmax() == 0


def test_the_tuner_can_try_it_on_sparse_rows(tmp_path):
    data, recipe = mails(300), Recipe(ModelSettings("pac"))
    rows = Course.whole(data.inputs, positions(data.labels, THREE)).first
    pool, check = rows.take(np.arange(200)), rows.take(np.arange(200, 300))
    schema = Schema(data.layout, THREE[:2])
    ground = Ground(schema, pool, 200, check, np.ones(100), Metric("accuracy"))
    worker.hand_over(tmp_path, ground, recipe)
    ground, recipe = worker._take_over(tmp_path)
    space = Space(ground, recipe, TuningSettings())
    trial = run_trial(
        ground, recipe, Order(space.choice(space.sample(np.random.default_rng(0), 1)[0]), seed=0)
    )
    assert trial.state == "done"
    assert trial.accuracy > 0.85


def test_models_and_samples_that_do_not_go_together():
    assert ModelSettings().suited(Sparse(1)).name == "pac"
    for settings, layout, message in [
        (ModelSettings("dense"), Sparse(1), "need the model pac or fsol"),
        (ModelSettings("fsol"), Images((8, 8)), "for tables and sparse rows, not images"),
        (ModelSettings("pac", scale=2.0), points(2).layout, "for sparse rows only"),
    ]:
        with pytest.raises(InputError, match=message):
            settings.suited(layout)


def test_late_labels_find_their_rows_and_the_store_exports_them(rig, tmp_path):
    rig, data = rig(data=mails(200), selector="all", agent__local_head=True), mails(50, seed=1)
    ids = rig.site.predict(data.inputs, None).ids
    rig.site.database.execute("DELETE FROM spool")  # so they must come from the label window
    rig.site.restart()
    assert all(rig.label(*zip(ids, data.labels, strict=True)))
    rig.wait(3600)
    assert export_samples(rig.store, tmp_path / "all.svm", Filter()) == 150
    exported = read_data(tmp_path / "all.svm").train.take(slice(100, None))
    assert sorted(zip(map(bytes, exported.inputs), exported.labels, strict=True)) == sorted(
        zip(map(bytes, data.inputs), data.labels, strict=True)
    )
    assert sum(len(sample.raw) for sample in rig.stored().values()) == len(to_bytes(data.inputs))


def test_a_million_features_go_through_the_whole_loop(tmp_path):
    drift = {"kind": "inputs", "start": "6h", "strength": 6}
    chosen = scenario(sites=2, rounds=3, share=0.2, drifts=[drift])
    data = Data(mails(2000), mails(300, seed=1))
    outcome = simulate(chosen, make_plan(data.train, chosen), data)
    assert outcome.result.initial_accuracy < 0.8 < 0.9 < outcome.result.accuracy
    each_bytes = outcome.result.uplink_by_kind["samples"] / outcome.result.samples_sent
    assert each_bytes < len(to_bytes(data.train.inputs)) / 2000  # though each has its own packet
    write_report(outcome, tmp_path / "report.html")
    assert "feature " in (tmp_path / "report.html").read_text()
