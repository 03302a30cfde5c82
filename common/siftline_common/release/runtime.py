"""Verifying a release and running it."""

import os
from collections.abc import Callable

import numpy as np
import onnxruntime

from siftline_common.errors import ReleaseError
from siftline_common.release.manifest import (
    INPUT,
    OUTPUTS,
    Manifest,
    digest_of,
    fingerprint,
    known_input,
)
from siftline_common.samples.sparse import padded_pages
from siftline_common.schema import Array, sample_bytes

# onnxruntime keeps the memory of the largest batch that it has run, and is no faster above this.
_BATCH_BYTES = 52_000
# A large model may enlarge a small sample, and hold many MB for each. Its batch times its file's
# bytes stays within this, down to a batch that is still efficient.
_BATCH_MODEL_BYTES, _EFFICIENT_BATCH = 500_000_000, 8


def session_options() -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # more would spin between frames; callers bring threads
    options.log_severity_level = 4  # errors are raised, and need not be printed too
    # External tensors would be read from the working folder. Nothing lies under this one.
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", os.devnull
    )
    return options


class Model:
    """A release that loaded and gave its known output. It is immutable; any thread may run it."""

    def __init__(self, onnx: bytes) -> None:
        self.digest = digest_of(onnx)
        try:
            self._session = onnxruntime.InferenceSession(
                onnx, session_options(), providers=["CPUExecutionProvider"], enable_fallback=False
            )
            manifest = Manifest.from_metadata(self._session.get_modelmeta().custom_metadata_map)
            self.number = manifest.number
            self.schema = manifest.schema
            self.conduct = manifest.conduct
            self._batch = min(
                max(1, _BATCH_BYTES // sample_bytes(self.schema.layout)),
                max(_EFFICIENT_BATCH, _BATCH_MODEL_BYTES // len(onnx)),
            )
            probabilities, embedding = self.run(known_input(self.schema.layout))
            intact = probabilities.shape == (1, len(self.schema.classes)) and np.allclose(
                fingerprint(probabilities, embedding), manifest.known_output, rtol=0.01, atol=0.002
            )
        except ReleaseError:
            raise
        except Exception as error:  # onnxruntime's errors have no common base
            raise ReleaseError(f"the model does not run: {error}") from error
        if not intact:
            raise ReleaseError("the model does not give its known output for the known input")

    def run(self, inputs: Array) -> tuple[Array, Array]:
        """Probabilities (N×classes) and embeddings (N×features) of N prepared samples."""
        if len(inputs) == 0:  # a traced reshape may not take an empty batch
            probabilities, embeddings = self.run(known_input(self.schema.layout))
            return probabilities[:0], embeddings[:0]
        if inputs.dtype == object:
            return self._run_sparse(inputs)
        if len(inputs) <= self._batch:
            probabilities, embeddings = self._session.run(OUTPUTS, {INPUT: inputs})
            return probabilities, embeddings
        parts = [self.run(inputs[i : i + self._batch]) for i in range(0, len(inputs), self._batch)]
        return np.concatenate([p for p, _ in parts]), np.concatenate([e for _, e in parts])

    def _run_sparse(self, inputs: Array) -> tuple[Array, Array]:
        pages = [(at, *self._session.run(OUTPUTS, {INPUT: x})) for at, x in padded_pages(inputs)]
        positions, probabilities, embeddings = map(np.concatenate, zip(*pages, strict=True))
        order = positions.argsort()
        return probabilities[order], embeddings[order]


ModelLoader = Callable[[bytes], Model]
