"""The master copy of a release: all that the next training starts from, as safetensors."""

import json
from dataclasses import dataclass, field

import safetensors.torch
import torch
from torch import Tensor

from siftline_common.errors import SiftlineError

WEIGHTS_FORMAT = "2"
_FORMAT_KEY = "siftline_format"
_SERVED, _FILE = "served.", "file."


@dataclass(frozen=True)
class Master:
    """Training goes on from the unrounded weights, so the errors of rounding do not add up."""

    trained: dict[str, Tensor] = field(default_factory=dict)
    served: dict[str, Tensor] = field(default_factory=dict)  # rounded, as the release holds them
    files: dict[str, bytes] = field(default_factory=dict)

    def save(self) -> bytes:
        both = self.trained | {_SERVED + name: tensor for name, tensor in self.served.items()}
        # Copies, as safetensors refuses tensors that share memory.
        state = {n: t.clone(memory_format=torch.contiguous_format) for n, t in both.items()}
        for name, content in self.files.items():
            state[_FILE + name] = torch.frombuffer(bytearray(content), dtype=torch.uint8)
        # One key only: safetensors writes several in an order that changes from run to run.
        return safetensors.torch.save(state, metadata={_FORMAT_KEY: WEIGHTS_FORMAT})

    @classmethod
    def load(cls, weights: bytes | None) -> "Master":
        if weights is None:
            return cls()
        try:
            state = safetensors.torch.load(weights)
        except safetensors.SafetensorError as error:
            raise SiftlineError(f"the stored weights are damaged: {error}") from error
        # The library reads metadata only from files. It is in the JSON after an 8-byte length.
        header = json.loads(weights[8 : 8 + int.from_bytes(weights[:8], "little")])
        found = (header.get("__metadata__") or {}).get(_FORMAT_KEY)
        if found != WEIGHTS_FORMAT:
            raise SiftlineError(
                f"the stored weights have format {found}, and this Siftline reads {WEIGHTS_FORMAT}"
            )

        def take(prefix: str) -> dict[str, Tensor]:
            return {n[len(prefix) :]: state.pop(n) for n in list(state) if n.startswith(prefix)}

        files = {name: tensor.numpy().tobytes() for name, tensor in take(_FILE).items()}
        served = take(_SERVED)
        return cls(state, served, files)
