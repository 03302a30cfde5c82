"""A frozen backbone with a trained head.

The backbone is exported once, as a graph from prepared samples to `embedding`. The master weights
carry that graph from release to release, and each release is that graph with a head's added, so a
patch holds only the head. Everything at the centre runs on cached features.
"""

import hashlib
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import numpy as np
import onnx

from siftline_central.store import database
from siftline_central.training import graphs
from siftline_central.training.export import Served, seal, trace
from siftline_central.training.features import FeatureCache
from siftline_central.training.hub_backbone import hub_backbone
from siftline_central.training.master import Master
from siftline_central.training.onnx_backbone import onnx_backbone
from siftline_central.training.remembering import Backbone, RememberingLoader, mark
from siftline_central.training.retrain import TrainedNetwork, train
from siftline_common.errors import InputError, ReleaseError
from siftline_common.learning.course import Course, Progress, Watcher
from siftline_common.learning.devices import choose_device
from siftline_common.learning.fit import repeatable
from siftline_common.learning.head import Head, feature_layout
from siftline_common.learning.model_settings import ModelSettings
from siftline_common.learning.settings import Recipe
from siftline_common.learning.trainable import Trainable
from siftline_common.release.manifest import OUTPUTS, PLAIN, Conduct
from siftline_common.release.runtime import Model
from siftline_common.schema import Array, Layout, Schema

_PROBABILITIES, _EMBEDDING = OUTPUTS
_DECIDING = ("name", "scale", "mean", "std", "channels", "colour", "size", "crop", "precision")
_PROBE_SAMPLES = 3
_EXACT, _CLOSE = 1e-3, 0.2  # errors, as parts of the features' length


@dataclass(frozen=True)
class TrainedHead:
    backbone: Backbone
    source: bytes
    head: TrainedNetwork
    schema: Schema
    examples: Array

    @property
    def warm(self) -> bool:
        return self.head.warm

    def probabilities(self, inputs: Array) -> Array:
        return self.head.probabilities(self.backbone.features(inputs))

    def release(self, number: int, conduct: Conduct = PLAIN) -> bytes:
        served = Served(self.head.served, conduct.offsets)
        model = onnx.load_model_from_string(self.backbone.graph)
        embedding = graphs.floats(_EMBEDDING, ["batch", *self.head.schema.layout.shape])
        head = trace(served, self.head.examples[[0, 0]], OUTPUTS)
        head = graphs.cut(head, head.graph.input[0], head.graph.output[0])
        model = graphs.joined(model, head, "head/")
        graphs.rename(model.graph, lambda n: _PROBABILITIES if n == f"head/{_PROBABILITIES}" else n)
        model.graph.output.append(embedding)
        mark(model, self.backbone)

        def answers(inputs: Array) -> tuple[Array, Array]:
            return served.run(self.backbone.features(inputs))

        return seal(model, answers, self.schema, self.examples, number, conduct)

    def weights(self) -> bytes:
        files = {"backbone": self.backbone.graph, "source": self.source}
        return replace(self.head.master(), files=files).save()


class BackboneLearner:
    def __init__(self, recipe: Recipe, folder: Path | None) -> None:
        self._recipe = recipe
        self._folder = folder
        self._cache = FeatureCache(folder)
        self._load = RememberingLoader(self._cache, self._runner)
        self._source = msgspec.json.encode([getattr(recipe.model, key) for key in _DECIDING])

    def load(self, onnx: bytes) -> Model:
        return self._load(onnx)

    def learn(
        self,
        course: Course,
        schema: Schema,
        *,
        seed: int,
        weights: bytes | None,
        watcher: Watcher | None = None,
    ) -> TrainedHead:
        if len(course.first) == 0:
            raise InputError("there are no labelled samples to train on")
        master, settings = Master.load(weights), self._recipe.training
        backbone = self._backbone(master, schema.layout, course.first.inputs)
        features = course.mapped(backbone.features)
        layout = feature_layout(schema.layout, features.first.inputs.shape[1])

        def start() -> tuple[Trainable, bool]:
            head = Head(layout, len(schema.classes), self._recipe.model)
            same = master.files.get("backbone") == backbone.graph
            return head, same and head.inherit(master.trained)

        def watch(progress: Progress) -> None:
            if watcher:
                answer = progress.probabilities
                watcher(replace(progress, probabilities=lambda x: answer(backbone.features(x))))

        head = train(start, master, features, Schema(layout, schema.classes), settings, seed, watch)
        return TrainedHead(backbone, self._source, head, schema, course.first.inputs)

    def untrained(self, schema: Schema, examples: Array) -> TrainedHead:
        """The backbone under a head that is not calibrated, and so answers evenly."""
        settings = self._recipe.training
        backbone = self._backbone(Master(), schema.layout, examples)
        features = backbone.features(examples[:_PROBE_SAMPLES])
        layout = feature_layout(schema.layout, features.shape[1])
        with repeatable(0, settings.threads):
            network = Head(layout, len(schema.classes), self._recipe.model)
        head = TrainedNetwork(
            network, Schema(layout, schema.classes), features, settings, 0, False, {}
        )
        return TrainedHead(backbone, self._source, head, schema, examples[:_PROBE_SAMPLES])

    def _backbone(self, master: Master, layout: Layout, examples: Array) -> Backbone:
        with repeatable(0, self._recipe.training.threads):
            graph = self._graph(master, layout, examples)
        return Backbone(graph, hashlib.sha256(graph).digest(), self._cache, self._runner)

    def _runner(self, graph: bytes) -> graphs.Run:
        settings = self._recipe.training
        device = choose_device(settings.device)
        gpu = (device.index or 0) if device.type == "cuda" else None
        return graphs.runner(graph, threads=settings.threads, gpu=gpu)

    def _graph(self, master: Master, layout: Layout, examples: Array) -> bytes:
        """The project's own, unless the settings now name another."""
        if not master.files and self._folder and (self._folder / database.FILE).exists():
            with closing(database.Store(self._folder / database.FILE)) as store:
                master = Master.load(store.history.weights(store.history.numbers()[0]))
        if master.files.get("source") == self._source:
            return master.files["backbone"]
        try:
            return _export(self._recipe.model, layout, examples)
        except ReleaseError as error:
            raise InputError(f"{self._recipe.model.name}: {error}") from error


def _export(settings: ModelSettings, layout: Layout, examples: Array) -> bytes:
    probe = examples[np.linspace(0, len(examples) - 1, _PROBE_SAMPLES).astype(int)]
    if settings.is_onnx:
        model, wanted = onnx_backbone(settings, layout, probe, examples)
    else:
        model, wanted = hub_backbone(settings, layout, probe)
    if not np.isfinite(wanted).all():
        raise ReleaseError("it gives features that are not numbers")
    last = model.graph.output[0].name
    graphs.rename(model.graph, lambda name: _EMBEDDING if name == last else name)
    model.graph.output[0].CopyFrom(graphs.floats(_EMBEDDING, ["batch", wanted.shape[1]]))
    if _error(model, probe, wanted) > _EXACT:
        model = graphs.one_at_a_time(model)
        if _error(model, probe, wanted) > _EXACT:
            raise ReleaseError("its features change when it is exported to ONNX")
    if settings.precision == "int8":
        graphs.shrink_weights(model.graph)
        if _error(model, probe, wanted) > _CLOSE:
            raise ReleaseError('int8 weights spoil its features; set model.precision = "float32"')
    graph: bytes = model.SerializeToString(deterministic=True)
    return graph


def _error(model: onnx.ModelProto, probe: Array, wanted: Array) -> float:
    try:
        got = graphs.runner(model.SerializeToString())(probe)
    except Exception:  # onnxruntime's errors have no common base
        return np.inf
    if got.shape != wanted.shape or not np.isfinite(got).all():
        return np.inf
    return float(np.linalg.norm(got - wanted) / (np.linalg.norm(wanted) + 1e-30))
