import dataclasses
import json

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from siftline_central import project
from siftline_central.cli import main
from siftline_central.cold_start import parse_shape
from siftline_central.store.categories import category_names
from siftline_central.store.commands import LabelSamples
from siftline_common.errors import InputError
from siftline_common.release.runtime import Model
from siftline_common.samples.prepare import prepare_batch
from siftline_common.samples.readers import Dataset
from siftline_common.schema import Clips, Column, Images, Sequences, Table
from tests import rigs

FRAME = Images((64, 64))


def central(*arguments, code=0):
    done = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == code, done.output
    return done.output


@pytest.mark.parametrize(
    ("text", "layout"),
    [
        ("48x32x3", Images((48, 32, 3))),
        ("images:28×28", Images((28, 28))),
        ("8,32,32,1", Clips((8, 32, 32, 1))),
        ("sequence:100", Sequences((100, 1))),
        ("2", Table((Column("x0"), Column("x1")), "label")),
        ("oil temp, mode=text", Table((Column("oil temp"), Column("mode", (), 32)), "label")),
    ],
)
def test_shapes_are_read(text, layout):
    assert parse_shape(text, FRAME) == layout


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("28x28", "images:28x28 for grey images, or sequences:28x28"),
        ("3x64x64", "the last number is the channels"),
        ("images:9000x9000x3", "at most"),
        ("table:a,A", "named twice"),
        ("table:a,,b", "no name"),
        ("table:a=date", "a=text"),
        ("photos", "write such as"),
        ("0x0x3", "write such as"),
    ],
)
def test_a_bad_shape_is_refused(text, cause):
    with pytest.raises(InputError, match=cause):
        parse_shape(text, FRAME)


@pytest.mark.parametrize("shape", ["images:12x12", "4x12x12x3", "sequences:20x2", "table:a,b=text"])
def test_the_first_release_knows_nothing_but_tells_samples_apart(tmp_path, shape):
    assert "knows nothing" in central("init", tmp_path, "--classes", "x,y,z", "--shape", shape)
    with project.open_store(tmp_path) as store:
        model = Model(store.history.model(1))
    layout = model.schema.layout
    inputs = np.random.default_rng(0).integers(0, 256, (2, *layout.shape)).astype(layout.dtype)
    chances, embeddings = model.run(inputs)
    assert np.allclose(chances, 1 / 3)
    assert not np.allclose(*embeddings)
    assert json.loads(central("status", tmp_path, "--json"))["classes"] == ["x", "y", "z"]


def test_unlabelled_data_gives_the_layout_and_waits_for_labels(tmp_path):
    (tmp_path / "photos").mkdir()
    Image.new("RGB", (20, 10), "red").save(tmp_path / "photos/1.png")
    (tmp_path / "rows.csv").write_text("t,wind\n1.5,N\n0.5,S\n")
    np.savez(tmp_path / "steps.npz", x_train=np.zeros((3, 20, 2), np.float32))
    for name, count, layout in (
        ("photos", 1, Images((10, 20, 3))),
        ("rows.csv", 2, Table((Column("t"), Column("wind", ("N", "S"))), "label")),
        ("steps.npz", 3, Sequences((20, 2))),
    ):
        central("init", tmp_path / f"{count}", "--data", tmp_path / name, code=2)
        central("init", tmp_path / f"{count}", "--data", tmp_path / name, "--classes", "x,y")
        with project.open_store(tmp_path / f"{count}") as store:
            assert (store.identity.layout, store.samples.counts()) == (layout, (count, 0, 0))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--shape", "images"], "--classes and --shape"),
        (["--shape", "images", "--classes", "a,a"], "listed twice"),
        (["--shape", "images", "--classes", "a,b", "--model", "pac"], "is for tables"),
    ],
)
def test_init_refuses_before_it_says_that_it_begins(tmp_path, options, cause):
    said = central("init", tmp_path / "project", *options, code=2)
    assert cause in said
    assert "…" not in said
    assert not (tmp_path / "project").exists()


def readings(layout, count, seed):
    """The class depends on a category, and on a number whose spread is tiny beside its size."""
    rng = np.random.default_rng(seed)
    modes, pressures = rng.choice(["Eco", "boost"], count), rng.normal(101_000, 5, count)
    rows = [{"pressure": p, "mode": m} for p, m in zip(pressures, modes, strict=True)]
    high = pressures > np.where(modes == "Eco", 101_004, 100_996)
    return Dataset(layout, prepare_batch(layout, rows), np.where(high, "high", "ok").astype(object))


def test_the_first_labels_lead_to_a_good_model_unasked(rig, tmp_path, monkeypatch):
    layout = parse_shape("table:pressure,mode=text", FRAME)
    (tmp_path / "classes.txt").write_text("ok\nhigh\n")
    data, planned = readings(layout, 400, 0), rigs.make_plan
    monkeypatch.setattr(
        rigs, "make_plan", lambda *a: dataclasses.replace(planned(*a), initial=data.take([]))
    )
    policy = {"retraining__policy": "auto", "rounds": None, "training__steps": 200}
    rig = rig(data=data, model__classes=str(tmp_path / "classes.txt"), **policy)
    truth = dict(zip(rig.predict(data.inputs), data.labels, strict=True))
    rig.wait(3600)
    assert sorted(category_names(rig.store).values()) == ["Eco", "boost"]
    labels = [(s.position, truth[f"{s.sample.id:016x}"]) for s in rig.store.samples.after()]
    assert len(labels) > 300

    rig.fleet.command(LabelSamples([pair for pair in labels if pair[1] == "ok"][:20]))
    rig.wait(600)
    assert rig.decided() == []  # one class teaches nothing
    audits = {s.position for s in rig.store.samples.after() if s.sample.audit_level is not None}
    rig.fleet.command(LabelSamples([pair for pair in labels if pair[0] in audits]))
    rig.wait(600)
    assert (len(rig.store.samples.labels()), rig.decided()) == (2, [])  # nor do audit samples
    for count in (30, 300):
        rig.fleet.command(LabelSamples(labels[:count]))
        rig.wait(600)
    assert rig.decided() == ["retrain", "issue"] * 2
    assert rig.store.history.rollout().trail == [2]  # nothing rolls back to the blank one
    test, model = readings(layout, 500, 1), rig.site.core.model
    answers = np.array(model.schema.classes)[model.run(test.inputs)[0].argmax(axis=1)]
    assert (answers == test.labels).mean() > 0.95  # without the category, 0.8 is the most
    assert 100_990 < model.conduct.views.edges[0][1] < 101_010
