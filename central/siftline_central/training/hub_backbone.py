"""A Hugging Face model of images, as a graph from prepared samples to features."""

import inspect
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from siftline_central.training.export import trace
from siftline_central.training.hub import declared, fetch
from siftline_common.errors import InputError
from siftline_common.learning.model_settings import ModelSettings
from siftline_common.learning.preprocessing import Preprocessing
from siftline_common.schema import Array, Images, Layout

_RESIZE_POSITIONS = "interpolate_pos_encoding"


def hub_backbone(
    settings: ModelSettings, layout: Layout, probe: Array
) -> tuple[onnx.ModelProto, Array]:
    """The graph, and the features that torch gives for `probe`."""
    if not isinstance(layout, Images):
        raise InputError(
            f"{settings.name}: a Hugging Face backbone is for images; "
            "give other data an ONNX file or module:factory"
        )
    settings = declared(settings)
    backbone = _Backbone(Preprocessing(layout, settings), settings.name).eval()
    try:
        with torch.no_grad():
            features = backbone(torch.tensor(probe))
    except Exception as error:  # each architecture has its own
        raise InputError(
            f"{settings.name} gives no features of images of size {settings.size}: {error}"
        ) from error
    return trace(backbone, probe[:2], ["features"], fold=True), features.numpy()


class _Backbone(nn.Module):
    def __init__(self, preprocessing: Preprocessing, name: str) -> None:
        super().__init__()
        self.preprocessing = preprocessing
        self.model, missing = _load(name)
        if lost := sorted(tensor for tensor in missing if "pooler." not in tensor):
            raise InputError(f"{name} lacks {len(lost)} of its tensors, such as {lost[0]}")
        # A checkpoint for classifying may come without the pooler, whose weights are then random.
        self._pools = not missing
        takes = inspect.signature(self.model.forward).parameters
        self._options = {_RESIZE_POSITIONS: True} if _RESIZE_POSITIONS in takes else {}

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self.model(pixel_values=self.preprocessing(inputs), **self._options)
        pooled: Tensor | None = getattr(outputs, "pooler_output", None)
        if pooled is not None and self._pools:
            return pooled.flatten(1)
        states: Tensor = outputs.last_hidden_state
        if states.dim() == 4:
            return states.mean(dim=(2, 3))
        return states.mean(dim=1) if pooled is None else states[:, 0]


def _load(name: str) -> tuple[Any, list[str]]:
    """The part of the model that sees images, and its tensors that the checkpoint lacks."""
    from transformers import AutoModel
    from transformers.utils import logging

    # From a folder: given a name, transformers asks a service to convert weights that it lacks.
    folder = fetch(name, weights=True)
    # It would list the classifier's tensors as unexpected.
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        model, loading = AutoModel.from_pretrained(
            folder,
            local_files_only=True,
            trust_remote_code=False,
            use_safetensors=True,
            dtype=torch.float32,
            attn_implementation="eager",
            output_loading_info=True,
        )
    except Exception as error:  # transformers raises many kinds
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"cannot load {name} with transformers' own code: {cause}") from error
    missing = [each for each in loading["missing_keys"] if "num_batches_tracked" not in each]
    return getattr(model, "vision_model", model), missing
