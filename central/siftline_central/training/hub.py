"""A Hugging Face model's files, from a folder or the hub. This module does not import torch."""

import json
import sys
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from siftline_common.errors import InputError
from siftline_common.learning.model_settings import AUTO, ModelSettings

_CONFIG, _PREPROCESSOR, _PROCESSOR = (
    "config.json",
    "preprocessor_config.json",
    "processor_config.json",
)
_WEIGHTS = ("model.safetensors", "model-*.safetensors", "model.safetensors.index.json")
USUAL_SIDE = 224  # of models that do not say


def fetch(name: str, *, weights: bool) -> Path:
    """A folder with the model's settings, and with `weights` its safetensors. Never its code."""
    if Path(name).is_absolute():
        folder = Path(name)
    else:
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import disable_progress_bars

        if not sys.stderr.isatty():
            disable_progress_bars()

        wanted = [_CONFIG, _PREPROCESSOR, _PROCESSOR, *(_WEIGHTS if weights else ())]
        try:
            folder = Path(snapshot_download(name, allow_patterns=wanted))
        except Exception as error:  # of the hub, the network or the disk
            cause = str(error).strip().partition("\n")[0]
            raise InputError(
                f"{name} is no folder here, and Hugging Face does not give it: {cause}"
            ) from error
    if not (folder / _CONFIG).is_file():
        raise InputError(
            f"{name} is no Hugging Face model, as it has no {_CONFIG}. A file of torch weights "
            "goes with --model file.py:factory, as --weights"
        )
    if weights and not any(any(folder.glob(pattern)) for pattern in _WEIGHTS):
        raise InputError(f"{name} has no model.safetensors, and other formats could run code")
    return folder


def declared(settings: ModelSettings) -> ModelSettings:
    """With each "auto" as the model's own preprocessor has it.

    But for its crop, which could cut off the very thing to classify. The head learns on the same
    whole frames that it will see.
    """
    folder = fetch(settings.name, weights=False)
    config = _read(folder / _CONFIG)
    own = _read(folder / _PREPROCESSOR) or _read(folder / _PROCESSOR).get("image_processor") or {}
    if "pretrained_cfg" in config:
        raise InputError(
            f"{settings.name} is a timm model, which transformers cannot run alone. Export it to "
            "ONNX, or make it in a factory and give that as --model file.py:factory"
        )
    if not own:
        raise InputError(f"{settings.name} has no {_PREPROCESSOR}; is it a model of images?")
    config = config.get("vision_config") or config
    rescale, normalise = own.get("do_rescale", True), own.get("do_normalize", True)
    bgr = own.get("do_flip_channel_order") or own.get("do_flip_channels")
    found = {
        "size": _size(own, config),
        "scale": own.get("rescale_factor", 1 / 255) if rescale else 1,
        "mean": (normalise and own.get("image_mean")) or 0,
        "std": (normalise and own.get("image_std")) or 1,
        "colour": "grey" if config.get("num_channels") == 1 else "bgr" if bgr else "rgb",
        "channels": "first",
    }
    return replace(
        settings, **{k: str(v) for k, v in found.items() if getattr(settings, k) == AUTO}
    )


def _size(preprocessor: dict[str, Any], config: dict[str, Any]) -> object:
    crop = preprocessor.get("do_center_crop", True) and preprocessor.get("crop_size")
    size = crop or preprocessor.get("size") or config.get("image_size") or USUAL_SIDE
    if isinstance(size, dict):
        size = [size[key] for key in ("height", "width", "shortest_edge") if size.get(key)][:2]
    return "x".join(map(str, size or [USUAL_SIDE])) if isinstance(size, list) else size


def _read(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise InputError(f"{path}: {error}") from error
    return content if isinstance(content, dict) else {}
