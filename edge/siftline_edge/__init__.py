"""The edge agent: it predicts, picks the samples worth sending, and takes new releases."""

import importlib
from typing import TYPE_CHECKING, Any

import siftline_common  # noqa: F401 (it turns telemetry off, before any library reads that)

if TYPE_CHECKING:
    from siftline_edge.agent import Agent, NoModelError
    from siftline_edge.predictor import Answer
    from siftline_edge.selectors import Batch, Selector

__all__ = ["Agent", "Answer", "Batch", "NoModelError", "Selector"]
_HOMES = {
    "Agent": "agent",
    "Answer": "predictor",
    "Batch": "selectors",
    "NoModelError": "agent",
    "Selector": "selectors",
}


def __getattr__(name: str) -> Any:
    # On first use, so that `siftline-edge --help` need not load onnxruntime.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
