"""Where training runs, and in which precision."""

import torch

from siftline_common.errors import InputError


def choose_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except Exception as error:  # torch raises several kinds for a device that it lacks
        raise InputError(f"training.device: {name!r} is not usable here: {error}") from error
    return device


def has_bfloat16(device: torch.device) -> bool:
    """Without the instructions torch emulates bfloat16, far slower than it runs float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
