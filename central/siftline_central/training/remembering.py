"""Running a backbone's releases on cached features. This module does not import torch."""

import onnx

from siftline_central.training import graphs
from siftline_central.training.features import FeatureCache
from siftline_common.release.runtime import Model
from siftline_common.schema import Array

_MARK = "backbone "  # and its digest, as the graph's description


def mark(release: onnx.ModelProto, backbone_digest: bytes) -> None:
    release.graph.doc_string = _MARK + backbone_digest.hex()


class RememberingLoader:
    """Its models run their backbone only on samples whose features are not in the cache.

    Releases in a row with one backbone share one copy of it. Any other release loads as it is.
    """

    def __init__(self, cache: FeatureCache) -> None:
        self._cache = cache
        self._last: tuple[bytes, Model] | None = None

    def __call__(self, release: bytes) -> Model:
        whole, model = Model(release), onnx.load_model_from_string(release)
        if not model.graph.doc_string.startswith(_MARK):
            return whole
        digest, last = bytes.fromhex(model.graph.doc_string.removeprefix(_MARK)), self._last
        if last is None or last[0] != digest:
            last = self._last = digest, whole
        head = graphs.cut(model, model.graph.output[1], model.graph.output[0])
        return _Remembering(whole, head, *last, self._cache)


class _Remembering(Model):
    def __init__(
        self,
        verified: Model,
        head: onnx.ModelProto,
        backbone_digest: bytes,
        backbone: Model,
        cache: FeatureCache,
    ) -> None:
        self.digest, self.number = verified.digest, verified.number
        self.schema, self.conduct = verified.schema, verified.conduct
        self._head = graphs.runner(head.SerializeToString())
        self._backbone_digest, self._backbone, self._cache = backbone_digest, backbone, cache

    def run(self, inputs: Array) -> tuple[Array, Array]:
        features = self._cache.features(
            self._backbone_digest, inputs, lambda new: self._backbone.run(new)[1]
        )
        return self._head(features), features
