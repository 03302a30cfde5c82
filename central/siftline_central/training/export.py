"""From a trained network to a checked ONNX release. No other module uses the exporter."""

import io
import warnings

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from siftline_common.errors import ReleaseError
from siftline_common.learning.trainable import Trainable
from siftline_common.release.manifest import (
    INPUT,
    OUTPUTS,
    PLAIN,
    Conduct,
    Manifest,
    fingerprint,
    known_input,
)
from siftline_common.release.runtime import Model
from siftline_common.schema import Array, Schema

OPSET = 17
IR_VERSION = 8
_CHECKED_SAMPLES = 7


class _Served(nn.Module):
    offsets: Tensor

    def __init__(self, network: Trainable, offsets: tuple[float, ...]) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("offsets", torch.tensor(offsets))

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        logits, embedding = self.network(inputs)
        if self.offsets.shape != (0,):
            logits = logits + self.offsets
        return logits.softmax(dim=1), embedding

    def run(self, inputs: Array) -> tuple[Array, Array]:
        with torch.no_grad():
            probabilities, embedding = self(torch.tensor(inputs))
        return probabilities.numpy(), embedding.numpy()


def export(
    network: Trainable, schema: Schema, examples: Array, *, number: int, conduct: Conduct = PLAIN
) -> bytes:
    """Release `number` of `network`, or a ReleaseError unless it answers as torch does.

    `examples` are prepared samples. A few are used for the check, and none goes into the file.
    """
    for name, tensor in network.state_dict().items():
        if not tensor.isfinite().all():
            raise ReleaseError(
                f"training diverged: {name} is not finite; lower training.learning_rate"
            )
    served = _Served(network, conduct.offsets).eval()
    known = known_input(schema.layout)
    # Tracing a batch of one can fix that size in the graph.
    graph = _trace(served, np.concatenate([known, known]))
    manifest = Manifest(number, schema, fingerprint(*served.run(known)), conduct)
    onnx.helper.set_model_props(graph, manifest.metadata())
    release: bytes = graph.SerializeToString(deterministic=True)
    model = Model(release)
    spread = np.linspace(0, len(examples) - 1, _CHECKED_SAMPLES).astype(int)
    for batch in (examples[spread[-1:]], examples[spread]):
        _compare(model, served, batch)
    return release


def _trace(served: _Served, batch: Array) -> onnx.ModelProto:
    file = io.BytesIO()
    # The TorchScript exporter warns that it is deprecated. Its successor takes seconds, and writes
    # local paths into the file.
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            served,
            (torch.tensor(batch),),
            file,  # type: ignore[arg-type]
            dynamo=False,
            do_constant_folding=False,  # it renames tensors, and a patch pairs them by name
            opset_version=OPSET,
            input_names=[INPUT],
            output_names=list(OUTPUTS),
            dynamic_axes={name: {0: "batch"} for name in (INPUT, *OUTPUTS)},
        )
    graph = onnx.load_model_from_string(file.getvalue())
    graph.ir_version = IR_VERSION
    return graph


def _compare(model: Model, served: _Served, batch: Array) -> None:
    where = f"at batch size {len(batch)}"
    try:
        outputs = model.run(batch)
    except Exception as error:  # onnxruntime's errors have no common base
        raise ReleaseError(f"the exported model does not run {where}: {error}") from error
    for name, got, wanted in zip(OUTPUTS, outputs, served.run(batch), strict=True):
        tolerance = 1e-3 * max(1.0, float(np.abs(wanted).max()))
        if got.shape != wanted.shape or not np.allclose(got, wanted, rtol=0, atol=tolerance):
            raise ReleaseError(f"the exported model's {name} output differs from torch's {where}")
