"""From a trained network to a checked ONNX release. No other module uses the exporter."""

import io
import warnings
from collections.abc import Callable, Sequence

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from siftline_central.training.graphs import one_at_a_time
from siftline_common.errors import ReleaseError
from siftline_common.learning.trainable import Trainable
from siftline_common.release.manifest import (
    INPUT,
    MAX_MODEL_BYTES,
    OUTPUTS,
    PLAIN,
    Conduct,
    Manifest,
    fingerprint,
    known_input,
)
from siftline_common.release.runtime import Model
from siftline_common.schema import Array, Schema
from siftline_common.units import format_size

OPSET = 17
IR_VERSION = 8
_CHECKED_SAMPLES = 7

Answers = Callable[[Array], tuple[Array, Array]]  # probabilities and embeddings, as `Model.run`


class Served(nn.Module):
    """A network with the outputs of a release."""

    offsets: Tensor

    def __init__(self, network: Trainable, offsets: tuple[float, ...]) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("offsets", torch.tensor(offsets))
        self.eval()
        parameters = dict(network.named_parameters())
        for name, tensor in network.state_dict().items():
            # A mask may be infinite.
            if (~tensor.isfinite() if name in parameters else tensor.isnan()).any():
                raise ReleaseError(
                    f"training diverged: {name} is not finite; lower training.learning_rate"
                )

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
    served, known = Served(network, conduct.offsets), known_input(schema.layout)
    # Tracing a batch of one can fix that size in the graph.
    graph = trace(served, np.concatenate([known, known]), OUTPUTS)
    try:
        return seal(graph, served.run, schema, examples, number, conduct)
    except ReleaseError as error:
        # Code such as `x.view(len(x), -1)` fixes any size that it is traced with.
        try:
            graph = one_at_a_time(trace(served, known, OUTPUTS))
            return seal(graph, served.run, schema, examples, number, conduct)
        except ReleaseError:
            raise error from None


def seal(
    graph: onnx.ModelProto,
    answers: Answers,
    schema: Schema,
    examples: Array,
    number: int,
    conduct: Conduct,
) -> bytes:
    """The file of `graph` with its manifest, or a ReleaseError unless it gives `answers`."""
    manifest = Manifest(number, schema, fingerprint(*answers(known_input(schema.layout))), conduct)
    onnx.helper.set_model_props(graph, manifest.metadata())
    release: bytes = graph.SerializeToString(deterministic=True)
    if len(release) > MAX_MODEL_BYTES:
        raise ReleaseError(f"the model is over the limit of {format_size(MAX_MODEL_BYTES)}")
    model = Model(release)
    spread = np.linspace(0, len(examples) - 1, _CHECKED_SAMPLES).astype(int)
    for batch in (examples[spread[-1:]], examples[spread]):
        _compare(model, answers, batch)
    return release


def trace(
    module: nn.Module, batch: Array, outputs: Sequence[str], *, fold: bool = False
) -> onnx.ModelProto:
    """`fold` computes what is constant. It renames tensors, and a patch pairs them by name."""
    file = io.BytesIO()
    try:
        # The TorchScript exporter warns that it is deprecated. Its successor takes seconds, and
        # writes local paths into the file.
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            torch.onnx.export(
                module,
                (torch.tensor(batch),),
                file,  # type: ignore[arg-type]
                dynamo=False,
                do_constant_folding=fold,
                opset_version=OPSET,
                input_names=[INPUT],
                output_names=list(outputs),
                dynamic_axes={name: {0: "batch"} for name in (INPUT, *outputs)},
            )
    except Exception as error:  # the exporter raises many kinds
        cause = str(error).strip().partition("\n")[0][:300]
        raise ReleaseError(f"the model cannot be exported to ONNX: {cause}") from error
    graph = onnx.load_model_from_string(file.getvalue())
    graph.ir_version = IR_VERSION
    return graph


def _compare(model: Model, answers: Answers, batch: Array) -> None:
    where = f"at batch size {len(batch)}"
    try:
        outputs = model.run(batch)
    except Exception as error:  # onnxruntime's errors have no common base
        raise ReleaseError(f"the exported model does not run {where}: {error}") from error
    for name, got, wanted in zip(OUTPUTS, outputs, answers(batch), strict=True):
        tolerance = 1e-3 * max(1.0, float(np.abs(wanted).max()))
        if got.shape != wanted.shape or not np.allclose(got, wanted, rtol=0, atol=tolerance):
            raise ReleaseError(f"the exported model's {name} output differs from torch's {where}")
