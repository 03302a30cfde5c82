import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

from siftline_central import project
from siftline_central.config import ProjectSettings
from siftline_central.jobs import plan_job
from siftline_central.training.class_files import read_classes
from siftline_central.training.job import run_job
from siftline_central.training.master import Master
from siftline_central.training.own_data import image_size
from siftline_common.config import load_settings
from siftline_common.errors import InputError
from siftline_common.learning.model_settings import ModelSettings
from siftline_common.learning.own_code import load_weights, make_module
from siftline_common.learning.preprocessing import Preprocessing
from siftline_common.release.runtime import Model
from siftline_common.samples.dataset import Dataset
from siftline_common.samples.prepare import prepare
from siftline_common.samples.readers import read_data
from siftline_common.schema import Column, Images, Schema, Sequences, Table
from tests import own_models
from tests.recipes import recipe, train_release

PICTURES = Schema(Images((8, 8, 3)), ("a", "b", "c"))
ROWS = Schema(Table(tuple(map(Column, "wxyz"))), ("a", "b", "c"))


def pictures(count=60, classes=3, seed=0):
    """Class k has two bright lines from row 2k, which are brightest in red."""
    targets = np.arange(count) % classes
    inputs = np.random.default_rng(seed).integers(0, 60, (count, 8, 8, 3), np.uint8)
    for picture, target in zip(inputs, targets, strict=True):
        picture[2 * target : 2 * target + 2] += np.array([190, 120, 50], np.uint8)
    return inputs, targets


def rows(count=60, classes=3):
    targets = np.arange(count) % classes
    noise = np.random.default_rng(0).normal(size=(count, 4))
    return (3 * np.eye(4)[targets] + noise / 2).astype(np.float32), targets


def to_tensor(inputs):
    return torch.tensor(inputs).permute(0, 3, 1, 2).contiguous() / 255


def taught(module, inputs, targets):
    optimiser = torch.optim.SGD([p for p in module.parameters() if p.requires_grad], 0.05, 0.9)
    for _ in range(50):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(module(inputs), torch.tensor(targets)).backward()
        optimiser.step()
    return module.eval()


def saved(module, folder):
    torch.save(module.state_dict(), folder / "weights.pt")
    return str(folder / "weights.pt")


def own(name, **options):
    return recipe(name=f"tests.own_models:{name}", **options)


def accuracy(onnx, inputs, targets):
    return np.mean(Model(onnx).run(inputs)[0].argmax(axis=1) == targets)


@pytest.fixture(scope="module")
def theirs():
    torch.manual_seed(0)
    inputs, targets = pictures()
    return taught(own_models.Convolutions(), to_tensor(inputs), targets)


@pytest.mark.parametrize(
    "name",
    [
        "Convolutions",
        "instance",
        "FixesTheBatch",
        "GivesProbabilities",
        "GivesLogs",
        "GivesTuple",
        "GivesDict",
        "GivesObject",
    ],
)
def test_the_first_release_answers_as_their_model_does(name, theirs, tmp_path, caplog):
    inputs, targets = pictures()
    onnx, _ = train_release(inputs, targets, PICTURES, own(name, weights=saved(theirs, tmp_path)))
    unseen = np.random.default_rng(1).integers(0, 256, (9, 8, 8, 3), np.uint8)
    probabilities, embeddings = Model(onnx).run(unseen)
    with torch.no_grad():
        assert np.allclose(probabilities, theirs(to_tensor(unseen)).softmax(dim=1), atol=1e-5)
        assert np.allclose(embeddings, theirs.features(to_tensor(unseen)), atol=1e-5)
    assert not caplog.text


def test_declared_preprocessing_is_what_pillow_and_numpy_give():
    settings = ModelSettings(
        "a.py:b", size=7, crop=0.875, colour="bgr", scale=1, mean="1,2,3", std=2, channels="last"
    )
    frame = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)
    resized = np.asarray(Image.fromarray(frame).resize((12, 8), Image.Resampling.BILINEAR))
    wanted = (resized[0:7, 2:9, ::-1] - np.array([1.0, 2, 3])) / 2
    got = Preprocessing(Images(frame.shape), settings)(torch.tensor(frame[None]))[0].numpy()
    assert np.abs(got - wanted).max() <= 0.5
    assert np.mean(got == wanted) > 0.95


@pytest.mark.parametrize(
    ("options", "scaled", "box"),
    [
        ({"size": 28, "crop": 0.875}, (42, 32), (7, 2, 35, 30)),
        ({"size": "24x40"}, (40, 24), (0, 0, 40, 24)),
    ],
)
def test_camera_photos_reach_the_model_as_its_own_pipeline_gives_them(
    options, scaled, box, tmp_path
):
    blobs = np.random.default_rng(0).integers(0, 256, (9, 12, 3), np.uint8)
    path = tmp_path / "a" / "photo.jpg"
    path.parent.mkdir()
    Image.fromarray(blobs).resize((2000, 1500), Image.Resampling.BICUBIC).save(path)
    with Image.open(path) as photo:
        wanted = np.asarray(photo.resize(scaled, Image.Resampling.BILINEAR).crop(box), float)
    settings = ModelSettings("a.py:b", scale=1, channels="last", **options)
    data = read_data(tmp_path, image_size=image_size(ProjectSettings(model=settings))).train
    assert np.array_equal(prepare(data.layout, path), data.inputs)
    got = Preprocessing(data.layout, settings)(torch.tensor(data.inputs))[0].numpy()
    assert np.abs(got - wanted).mean() < 1


def test_grey_images_reach_a_model_of_colour(theirs, tmp_path):
    inputs, targets = pictures()
    grey, schema = inputs[..., 0].copy(), Schema(Images((8, 8)), PICTURES.classes)
    onnx, _ = train_release(grey, targets, schema, own("instance", weights=saved(theirs, tmp_path)))
    wanted = theirs(to_tensor(np.stack([grey] * 3, axis=3))).softmax(dim=1).detach()
    assert np.allclose(Model(onnx).run(grey)[0], wanted, atol=1e-5)


def test_retraining_adds_a_class_and_keeps_the_rest_without_the_weights_file(theirs, tmp_path):
    settings = own("GivesLogs", weights=saved(theirs, tmp_path))
    _, weights = train_release(*pictures(), PICTURES, settings)
    (tmp_path / "weights.pt").unlink()
    grown = Schema(PICTURES.layout, (*PICTURES.classes, "d"))
    for number in (2, 3):
        onnx, weights = train_release(
            *pictures(16, 4, number), grown, settings, number=number, weights=weights
        )
        assert accuracy(onnx, *pictures(80, 4, seed=9)) > 0.95
    state = Master.load(weights).trained
    assert torch.equal(state["module.norm.running_mean"], theirs.norm.running_mean)
    assert 0 < (state["module.fc.weight"] - theirs.fc.weight).abs().max() < 0.05


def test_shared_and_frozen_weights_stay_so_and_empty_cells_get_answers(tmp_path):
    inputs, targets = rows()
    module = taught(own_models.SharesAndFreezes(3), torch.tensor(inputs), targets)
    safetensors.torch.save_model(module, tmp_path / "w.safetensors")
    settings = own("SharesAndFreezes", weights=str(tmp_path / "w.safetensors"))
    inputs[::7, 3] = np.nan
    _, weights = train_release(inputs, targets, ROWS, settings)
    onnx, weights = train_release(inputs, targets, ROWS, settings, weights=weights)
    served = Master.load(weights).served
    assert torch.equal(served["module.first.weight"], module.first.weight)
    assert torch.equal(served["module.a.weight"], served["module.b.weight"])
    assert np.isfinite(Model(onnx).run(np.full((1, 4), np.nan, np.float32))[0]).all()
    assert accuracy(onnx, inputs, targets) > 0.95


def test_a_model_with_its_own_way_with_gaps_gets_them(tmp_path):
    (inputs, targets), module = rows(), own_models.MindsTheGaps()
    inputs[::2, 1] = np.nan
    settings = own("MindsTheGaps", weights=saved(module, tmp_path))
    onnx, _ = train_release(inputs, targets, ROWS, settings)
    wanted = module(torch.tensor(inputs)).softmax(dim=1).detach()
    assert np.allclose(Model(onnx).run(inputs)[0], wanted, atol=1e-5)


def test_one_sigmoid_is_the_chance_of_the_second_class(tmp_path):
    (inputs, targets), module = rows(classes=2), own_models.OneSigmoid()
    settings = own("OneSigmoid", weights=saved(module, tmp_path))
    onnx, _ = train_release(inputs, targets, Schema(ROWS.layout, ("no", "yes")), settings)
    wanted = module(torch.tensor(inputs)).detach()
    assert np.allclose(Model(onnx).run(inputs)[0][:, 1], wanted, atol=1e-5)


def test_without_weights_it_learns_from_nothing():
    onnx, _ = train_release(*pictures(), PICTURES, own("Convolutions", steps=50))
    assert accuracy(onnx, *pictures(seed=1)) > 0.95
    inputs, targets = rows()
    steps = np.repeat(inputs[:, None, :2], 6, axis=1)
    schema = Schema(Sequences((6, 2)), ROWS.classes)
    onnx, _ = train_release(steps, targets, schema, own("Attends", steps=60, batch_size=16))
    assert accuracy(onnx, steps, targets) > 0.9


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("no_module", {}, "gives a str, not a torch.nn.Module"),
        ("absent", {}, "cannot load"),
        ("AlwaysDrops", {}, "dropout without training=self.training"),
        ("Unexportable", {}, "cannot be exported to ONNX.*cummax"),
        ("Convolutions", {"size": 12}, "fails on a batch of N×3×12×12.*set size"),
        ("Convolutions", {"mean": "1,2"}, "model.mean has 2 numbers"),
        ("Convolutions", {"outputs": "probabilities"}, "no probabilities"),
    ],
)
def test_a_model_that_cannot_work_gets_one_message(name, options, message):
    with pytest.raises(InputError, match=message):
        train_release(*pictures(), PICTURES, own(name, **options))


def test_a_training_script_that_reads_its_arguments_is_told_so(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("import argparse\nargparse.ArgumentParser().parse_args(['init'])\n")
    with pytest.raises(InputError, match=r"importing it exits.*__main__"):
        make_module(f"{script}:Net", 2)


def test_the_classes_must_be_as_many_as_the_outputs():
    with pytest.raises(InputError, match=r"has 3 outputs, and there are 2 classes.*--classes"):
        train_release(*pictures(classes=2), Schema(PICTURES.layout, ("a", "b")), own("instance"))


def test_weights_come_out_of_the_usual_wrappings(theirs, tmp_path):
    state = {f"module.{name}": tensor for name, tensor in theirs.state_dict().items()}
    checkpoint = {"epoch": 3, "loss": torch.ones(()), "state_dict": state}
    torch.save(checkpoint, tmp_path / "last.ckpt")
    module = make_module("tests.own_models:Convolutions", 3)
    load_weights(module, tmp_path / "last.ckpt")
    assert torch.equal(module.fc.weight, theirs.fc.weight)


def test_weights_that_do_not_fit_are_named_and_objects_are_not_unpickled(theirs, tmp_path):
    path, module = tmp_path / "w.pt", make_module("tests.own_models:Convolutions", 4)
    torch.save({k: v for k, v in theirs.state_dict().items() if k != "conv.bias"}, path)
    with pytest.raises(InputError, match=r"missing: conv.bias.*fc.weight \(3×64; .* is 4×64\)"):
        load_weights(module, path)
    torch.save(theirs, path)
    with pytest.raises(InputError, match="never loaded"):
        load_weights(module, path)


@pytest.mark.parametrize(
    "content",
    [
        "\ufeffdog\r\n\r\n cat \r\n".encode(),
        "dog\ncat".encode("utf-16"),
        b'["dog", "cat"]',
        b'{"cat": 1, "dog": 0}',
        b'{"1": "cat", "0": "dog"}',
        b"0 dog\n1 cat\n",
        b"0: dog\n1: cat\n",
        b'"dog",\n"cat",\n,\n',
        b'index,name\n"0","dog"\n"1","cat"\n',
        b"cat;1\ndog;0\n",
        b"Our pets,\nindex,name\n0,dog\n1,cat\n",
    ],
)
def test_classes_are_read_as_people_save_them(content, tmp_path):
    (tmp_path / "classes").write_bytes(content)
    assert read_classes(tmp_path / "classes") == ("dog", "cat")


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("tench, Tinca tinca\ngoldfish", ("tench, Tinca tinca", "goldfish")),
        ("0 tench, Tinca tinca\n1 gold fish", ("tench, Tinca tinca", "gold fish")),
        ('{"1": 0, "2": 1, "0": 2}', ("1", "2", "0")),
        ('{"0": "1", "1": "2", "2": "0"}', ("1", "2", "0")),
        ("unknown\ngrade 0\ngrade 1", ("unknown", "grade 0", "grade 1")),
        ("good 1\nbad 0\nugly", ("good 1", "bad 0", "ugly")),
        ("grade 1\ngrade 0", ("grade 1", "grade 0")),
    ],
)
def test_names_may_hold_commas_and_numbers(text, names, tmp_path):
    (tmp_path / "classes").write_text(text)
    assert read_classes(tmp_path / "classes") == names


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"a\nb\na",
        b'["a", "b"',
        b'["a", null]',
        b"\xe9\nb",
        b"index,name,note\n0,a,new\n1,b,old",
        b'// ours\n["a", "b"]',
    ],
)
def test_a_bad_file_of_classes_is_named(content, tmp_path):
    (tmp_path / "classes").write_bytes(content)
    with pytest.raises(InputError, match="classes: "):
        read_classes(tmp_path / "classes")


def make_project(folder, labels, **model):
    inputs, targets = pictures(96, len(labels))
    overrides = [(f"model.{key}", str(value)) for key, value in model.items()]
    settings = load_settings(ProjectSettings, None, [*overrides, ("metric.name", "balanced")])
    data = Dataset(PICTURES.layout, inputs, np.array(labels, object)[targets])
    project.create_project(folder / "project", data, settings, 0)
    with project.open_store(folder / "project") as store:
        return Model(store.history.model(1))


def test_a_project_keeps_their_order_and_says_when_the_code_is_gone(
    theirs, tmp_path, monkeypatch, caplog
):
    monkeypatch.chdir(tmp_path)
    shutil.copy(own_models.__file__, "net.py")
    Path("classes.txt").write_text("zebra\nant\nmoth\n")
    saved(theirs, tmp_path)
    model = make_project(
        tmp_path,
        ["Zebra", "ant", "moth", "newt"],
        name="net:Convolutions",
        weights="weights.pt",
        classes="classes.txt",
    )
    assert model.schema.classes == ("zebra", "ant", "moth", "newt")
    assert "lacks these labels: newt" in caplog.text
    inputs, _ = pictures(12, 4)
    wanted = theirs(to_tensor(inputs)).softmax(dim=1).detach()
    assert np.allclose(model.run(inputs)[0], np.pad(wanted, [(0, 0), (0, 1)]), atol=1e-5)

    Path("weights.pt").unlink()
    Path("classes.txt").unlink()
    monkeypatch.chdir("project")
    job = plan_job(project.read_settings(Path()), number=2, base=1)
    with project.open_store(Path()) as store:
        assert run_job(store, job).release.score == 1
        (tmp_path / "net.py").unlink()
        with pytest.raises(InputError, match=r"no such file.*needs the model's code"):
            run_job(store, job)


@pytest.mark.parametrize(
    ("labels", "options", "advice"),
    [
        (["1", "10", "2"], {}, "on 100% with --classes in the order of sorted()"),
        (["b", "c", "a"], {}, "with --classes in this order: b, c, a"),
        (["a", "b", "c"], {"scale": 1e-5}, "with --set model.scale=1/255"),
    ],
)
def test_the_likely_cause_of_bad_answers_is_told(labels, options, advice, theirs, tmp_path, caplog):
    weights = saved(theirs, tmp_path)
    make_project(tmp_path, labels, name="tests.own_models:instance", weights=weights, **options)
    assert advice in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "covn"}, "did you mean 'conv'"),
        ({"weights": "w.pt"}, "weights are for a model of your own"),
        ({"mean": "0.5"}, "mean is for a model of your own"),
        ({"name": "a.py:b", "std": "0"}, "can be zero"),
        ({"name": "a.py:b", "mean": "half"}, "mean: give numbers"),
        ({"name": "a.py:b", "size": "big"}, "size: give a side"),
        ({"name": "a.py:b", "crop": 0.9}, "crop needs size"),
    ],
)
def test_settings_that_make_no_sense_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        ModelSettings(**options).anchored(Path())
