"""Running a backbone and its releases on cached features. This module does not import torch."""

import functools
from collections.abc import Callable

import numpy as np
import onnx

from siftline_central.training import graphs
from siftline_central.training.features import FeatureCache
from siftline_common.release.runtime import Model
from siftline_common.schema import Array

_MARK = "backbone "  # and its digest, as the graph's description
_PAGE_BYTES = 100_000

Runner = Callable[[bytes], graphs.Run]


class Backbone:
    """A graph from prepared samples to features. It is loaded once a sample is not in the cache."""

    def __init__(self, graph: bytes, digest: bytes, cache: FeatureCache, runner: Runner) -> None:
        self.graph = graph
        self.digest = digest
        self._cache = cache
        self._runner = runner

    def features(self, inputs: Array) -> Array:
        return self._cache.features(self.digest, inputs, self._compute)

    def _compute(self, inputs: Array) -> Array:
        page = 1 + _PAGE_BYTES // inputs[0].nbytes
        pages = np.split(inputs, range(page, len(inputs), page))
        return np.concatenate([self._run(page) for page in pages])

    @functools.cached_property
    def _run(self) -> graphs.Run:
        return self._runner(self.graph)


def mark(release: onnx.ModelProto, backbone: Backbone) -> None:
    release.graph.doc_string = _MARK + backbone.digest.hex()


class RememberingLoader:
    """Its models run their backbone only on samples whose features are not in the cache.

    Releases in a row with one backbone share one copy of it. Any other release loads as it is.
    """

    def __init__(self, cache: FeatureCache, runner: Runner = graphs.runner) -> None:
        self._cache = cache
        self._runner = runner
        self._backbone: Backbone | None = None

    def __call__(self, release: bytes) -> Model:
        verified, model = Model(release), onnx.load_model_from_string(release)
        if not model.graph.doc_string.startswith(_MARK):
            return verified
        digest = bytes.fromhex(model.graph.doc_string.removeprefix(_MARK))
        (source,), (probabilities, embedding) = model.graph.input, model.graph.output
        if self._backbone is None or self._backbone.digest != digest:
            graph = graphs.cut(model, source, embedding).SerializeToString()
            self._backbone = Backbone(graph, digest, self._cache, self._runner)
        head = graphs.cut(model, embedding, probabilities).SerializeToString()
        return _Remembering(verified, self._backbone, graphs.runner(head))


class _Remembering(Model):
    def __init__(self, verified: Model, backbone: Backbone, head: graphs.Run) -> None:
        self.digest, self.number = verified.digest, verified.number
        self.schema, self.conduct = verified.schema, verified.conduct
        self._backbone, self._head = backbone, head

    def run(self, inputs: Array) -> tuple[Array, Array]:
        features = self._backbone.features(inputs)
        return self._head(features), features
