"""The manifest, which a release carries in its ONNX metadata.

A release has one input, `input`: a batch of prepared samples, sparse rows padded to one length.
Its outputs are `probabilities` (N×classes) and `embedding` (N×features, what the last layer sees).
"""

import hashlib

import msgspec
import numpy as np

from siftline_common.errors import ReleaseError
from siftline_common.metric import Metric
from siftline_common.samples.sparse import Entries
from siftline_common.schema import Array, Clips, Images, Layout, Schema, Sparse
from siftline_common.summaries.views import Views

FORMAT = 1
INPUT = "input"
OUTPUTS = ("probabilities", "embedding")
MAX_MODEL_BYTES = 512 * 2**20
_KEY = "siftline"


class Conduct(msgspec.Struct, frozen=True, omit_defaults=True):
    """How a release decides, and how sites measure it.

    The graph has added `offsets` to the classes' logits, so the likeliest class is the decision
    that serves `metric` best. `views` are the input histograms that sites keep.
    Releases with different numbers in `concept` have a change of concept between them.
    """

    metric: Metric = Metric("accuracy")
    offsets: tuple[float, ...] = ()
    views: Views | None = None
    concept: int = 0


PLAIN = Conduct()


class Manifest(msgspec.Struct, frozen=True):
    """`known_output` is what `fingerprint` gave for `known_input` when the release was made."""

    number: int
    schema: Schema
    known_output: tuple[float, ...]
    conduct: Conduct = PLAIN
    format: int = FORMAT

    def metadata(self) -> dict[str, str]:
        return {
            _KEY: msgspec.json.encode(self).decode(),
            "classes": msgspec.json.encode(self.schema.classes).decode(),
        }

    @classmethod
    def from_metadata(cls, metadata: dict[str, str]) -> "Manifest":
        try:
            manifest = msgspec.json.decode(metadata.get(_KEY, ""), type=cls)
        except msgspec.DecodeError as error:
            raise ReleaseError(f"the model has no readable manifest: {error}") from error
        if manifest.format != FORMAT:
            raise ReleaseError(f"the model has format {manifest.format}; upgrade Siftline")
        return manifest


def known_input(layout: Layout) -> Array:
    """A batch of one made-up sample, the same on every machine. It reveals nobody's data."""
    if isinstance(layout, Sparse):
        indexes = np.unique(np.arange(1024) ** 2 // 256)
        return Entries(np.array([len(indexes)]), indexes, np.ones(len(indexes))).batch()
    noise = hashlib.shake_128(b"siftline").digest(int(np.prod(layout.shape)))
    values = np.frombuffer(noise, np.uint8).reshape(1, *layout.shape)
    return values if isinstance(layout, Images | Clips) else (values % 2).astype(layout.dtype)


def fingerprint(probabilities: Array, embedding: Array) -> tuple[float, ...]:
    """A few numbers from one sample's outputs. Saturated probabilities could hide a fault."""
    values = [*probabilities[0, :8], probabilities[0].max(), np.abs(embedding[0]).mean()]
    return tuple(float(f"{value:.5g}") for value in values)


def digest_of(model: bytes) -> bytes:
    """The hash that identifies a release."""
    return hashlib.sha256(model).digest()
