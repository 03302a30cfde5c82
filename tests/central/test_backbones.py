import json
import shutil
import sys
import warnings

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from siftline_central.config import ProjectSettings
from siftline_central.training import features
from siftline_central.training.features import FeatureCache
from siftline_central.training.learners import learner_for
from siftline_central.training.master import Master
from siftline_central.training.own_data import image_size
from siftline_central.training.patches import make_patch
from siftline_central.training.remembering import Backbone, RememberingLoader
from siftline_common.errors import InputError
from siftline_common.learning.course import Course
from siftline_common.learning.model_settings import ModelSettings
from siftline_common.release.manifest import Conduct
from siftline_common.release.runtime import Model
from siftline_common.schema import Images, Schema
from tests.central.test_own_model import PICTURES, ROWS, accuracy, pictures, rows, to_tensor
from tests.recipes import recipe, train_release


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    """A classifier's checkpoint, which has no pooler."""
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.ViTConfig(
        hidden_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=512,
        image_size=8,
        patch_size=8,  # with several, random weights could hardly tell where the lines are
        initializer_range=0.1,
    )
    model, folder = transformers.ViTForImageClassification(config), tmp_path_factory.mktemp("vit")
    model.save_pretrained(folder)
    declared = {"size": {"height": 8, "width": 8}, "image_mean": [0.2, 0.3, 0.4], "image_std": 0.5}
    (folder / "preprocessor_config.json").write_text(json.dumps(declared))
    return model.vit.eval(), folder


def test_a_hugging_face_folder_gives_its_own_features(vit):
    (model, folder), (inputs, targets) = vit, pictures()
    assert image_size(ProjectSettings(model=ModelSettings(str(folder)))) == Images((8, 8))
    with torch.no_grad():
        pixels = (to_tensor(inputs) - torch.tensor([0.2, 0.3, 0.4]).view(3, 1, 1)) / 0.5
        wanted = model(pixels).last_hidden_state[:, 0].numpy()
    sizes = {}
    for precision, tolerance in (("float32", 1e-4), ("int8", 0.1)):
        settings = recipe(name=str(folder), precision=precision)
        release, _ = train_release(inputs, targets, PICTURES, settings)
        together, alone = Model(release).run(inputs)[1], Model(release).run(inputs[:1])[1]
        assert np.allclose(together, wanted, atol=tolerance)
        assert np.allclose(together[:1], alone, atol=1e-5)
        assert accuracy(release, *pictures(seed=1)) > 0.95
        sizes[precision] = len(release)
    assert sizes["int8"] < 0.45 * sizes["float32"]


def test_retrains_need_only_the_project_and_cost_only_the_head(vit, tmp_path, monkeypatch):
    folder = shutil.copytree(vit[1], tmp_path / "model")
    settings, (inputs, targets) = recipe(name=str(folder)), pictures(80, 4)
    old = targets < 3
    first = learner_for(settings, tmp_path).learn(
        Course.whole(inputs[old], targets[old]), PICTURES, seed=0, weights=None
    )
    shutil.rmtree(folder)
    monkeypatch.setitem(sys.modules, "transformers", None)
    computed, compute, heard = [], Backbone._compute, []
    monkeypatch.setattr(Backbone, "_compute", lambda b, x: computed.append(len(x)) or compute(b, x))

    learner = learner_for(settings, tmp_path)
    second = learner.learn(
        Course.whole(inputs, targets),
        Schema(PICTURES.layout, (*PICTURES.classes, "d")),
        seed=0,
        weights=first.weights(),
        watcher=lambda progress: heard.append(progress.probabilities(inputs[:5])),
    )
    assert second.warm
    assert computed == [20]
    assert heard[-1].shape == (5, 4)
    assert Master.load(second.weights()).files == Master.load(first.weights()).files
    release = second.release(2, Conduct(offsets=(0, 0.5, 0, 0)))
    assert len(make_patch(first.release(1), release)) < 2000 < 0.02 * len(release)
    unseen, labels = pictures(40, 4, seed=1)
    assert accuracy(release, unseen, labels) > 0.95
    for batch in (unseen, unseen, unseen[:0]):
        pairs = zip(learner.load(release).run(batch), Model(release).run(unseen), strict=True)
        assert all(np.allclose(got, wanted[: len(batch)], atol=1e-5) for got, wanted in pairs)


def test_weights_that_could_run_code_are_not_loaded(vit, tmp_path):
    folder = shutil.copytree(vit[1], tmp_path / "model")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(InputError, match=r"has no model\.safetensors"):
        train_release(*pictures(), PICTURES, recipe(name=str(folder)))


def test_a_timm_checkpoint_is_told_apart_from_a_model_of_text(tmp_path):
    for config, message in (({"pretrained_cfg": {}}, "a timm model"), ({}, "a model of images")):
        (tmp_path / "config.json").write_text(json.dumps(config))
        with pytest.raises(InputError, match=message):
            image_size(ProjectSettings(model=ModelSettings(str(tmp_path))))


class Applies(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.Sequential(*layers)

    def forward(self, x):
        return self.function(self.layers, x)


def as_onnx(module, example, path, *, dynamic=True, opset=17):
    axes = {"input": {0: "n"}} if dynamic else None
    with warnings.catch_warnings(action="ignore"):
        options = {"input_names": ["input"], "dynamic_axes": axes, "opset_version": opset}
        torch.onnx.export(module.eval(), (example,), path, dynamo=False, **options)
    return str(path)


@pytest.mark.parametrize("kind", ["maps", "last", "tokens", "classifier", "one", "old", "new"])
def test_an_onnx_file_of_any_usual_form_gives_its_features(kind, tmp_path):
    torch.manual_seed(0)
    layers, (inputs, targets) = (nn.Conv2d(3, 6, 3), nn.ReLU()), pictures()
    last, example = nn.Linear(6, 2), to_tensor(inputs[:1])
    functions = {
        "last": lambda f, x: f(x.permute(0, 3, 1, 2) / 255).permute(0, 2, 3, 1),
        "tokens": lambda f, x: f(x).flatten(2).transpose(1, 2),
        "classifier": lambda f, x: last(f(x).mean(dim=(2, 3))).softmax(dim=1),
        "one": lambda f, x: f(x).mean(dim=(2, 3)).view(1, 6),
    }
    module = Applies(functions.get(kind, lambda f, x: f(x)), *layers)
    module.last = last
    path = as_onnx(
        module,
        torch.tensor(inputs[:1]) if kind == "last" else example,
        tmp_path / "model.onnx",
        dynamic=kind != "one",
        opset={"old": 11, "new": 20}.get(kind, 17),
    )
    assert image_size(ProjectSettings(model=ModelSettings(path))) == Images((8, 8))
    release, _ = train_release(inputs, targets, PICTURES, recipe(name=path, steps=2))
    wanted = module.layers(to_tensor(inputs)).mean(dim=(2, 3)).detach()
    for model in (Model(release), RememberingLoader(FeatureCache(None))(release)):
        assert np.allclose(model.run(inputs)[1], wanted, atol=1e-5)
        assert model.run(inputs[:0])[0].shape == (0, 3)


def test_external_tensors_are_taken_in_and_empty_cells_get_answers(tmp_path):
    torch.manual_seed(0)
    inputs, targets = rows()
    module = nn.Sequential(nn.Linear(4, 32), nn.Tanh())
    path = as_onnx(module, torch.tensor(inputs), tmp_path / "rows.onnx")
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="w", size_threshold=0)
    inputs[::9, 3] = np.nan
    release, _ = train_release(inputs, targets, ROWS, recipe(name=path))
    (tmp_path / "w").unlink()
    assert accuracy(release, inputs, targets) > 0.95
    with pytest.raises(InputError, match="cannot read this ONNX file"):
        train_release(inputs, targets, ROWS, recipe(name=path))


def test_an_onnx_file_for_other_samples_is_refused(tmp_path):
    path = as_onnx(nn.Linear(5, 3), torch.zeros(1, 5), tmp_path / "rows.onnx")
    with pytest.raises(InputError, match="takes samples of 5, and these are 4"):
        train_release(*rows(), ROWS, recipe(name=path))
    (tmp_path / "rows.onnx").write_text("not a model")
    with pytest.raises(InputError, match=r"rows\.onnx"):
        train_release(*pictures(), Schema(Images((8, 8, 3)), ROWS.classes), recipe(name=path))


@pytest.mark.parametrize("on_disk", [True, False])
def test_the_cache_is_bounded_and_tells_backbones_apart(on_disk, tmp_path):
    cache, asked = FeatureCache(tmp_path if on_disk else None, most_bytes=10 * 104), []

    def double(inputs):
        asked.extend(inputs[:, 0].tolist())
        return 2 * inputs

    inputs = np.arange(15, dtype=np.float32)[:, None]
    assert np.array_equal(cache.features(b"a", inputs, double), 2 * inputs)
    del asked[:]
    assert cache.features(b"a", inputs[[14, 4, 5, 4]], double).tolist() == [[28], [8], [10], [8]]
    assert asked == [4]
    assert cache.features(b"b", inputs[14:], lambda x: -x).tolist() == [[-14]]


def test_a_damaged_or_unwritable_cache_costs_only_time(tmp_path):
    inputs = np.ones((2, 3), np.float32)
    (tmp_path / features.FILE).write_bytes(b"damaged" * 1000)
    for folder in (tmp_path, tmp_path / "absent"):
        assert np.array_equal(FeatureCache(folder).features(b"a", inputs, lambda x: -x), -inputs)
    assert np.array_equal(FeatureCache(tmp_path).features(b"a", inputs, None), -inputs)
