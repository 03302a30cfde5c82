"""Making the user's torch module from `module:factory`, and giving it their weights."""

import copy
import inspect
import re
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from siftline_common.errors import InputError
from siftline_common.plugins import load_object

_CLASS_COUNT = re.compile(r"(num?_?|n_?|nb_|out_)?(class(es)?|labels|outputs)(_count)?")
_NAMED = 3  # tensors in a message


def make_module(name: str, classes: int) -> nn.Module:
    found = load_object(name)
    try:
        module = copy.deepcopy(found) if isinstance(found, nn.Module) else _call(found, classes)
    except Exception as error:  # the user's code may raise anything
        raise InputError(
            f"cannot make a model from {name}, which may take the number of classes and nothing "
            f"else: {type(error).__name__}: {error}"
        ) from error
    if not isinstance(module, nn.Module):
        raise InputError(f"{name} gives a {type(module).__name__}, not a torch.nn.Module")
    if isinstance(module, nn.DataParallel):
        module = module.module
    module = getattr(module, "_orig_mod", module)  # what torch.compile wraps
    return module.to("cpu", torch.float32).eval()


def _call(factory: Any, classes: int) -> Any:
    """An argument with a default is left alone, unless its name says that it counts classes."""
    parameters = [
        each
        for each in inspect.signature(factory).parameters.values()
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    takers = [each for each in parameters if each.default is each.empty] or [
        each for each in parameters if _CLASS_COUNT.fullmatch(each.name)
    ]
    if not takers:
        return factory()
    if takers[0].kind is inspect.Parameter.POSITIONAL_ONLY:
        return factory(classes)
    return factory(**{takers[0].name: classes})


def load_weights(module: nn.Module, path: Path) -> None:
    """Every tensor of the module must be in the file, and the file may hold no others."""
    own = module.state_dict(keep_vars=True)
    tries = [_renamed(state, own) for state in _states(_read(path))]
    if not tries:
        raise InputError(f"{path} holds no state dict; save model.state_dict()")
    state = max(tries, key=lambda state: len(state.keys() & own.keys()))
    # safetensors keeps a shared tensor under one of its names, and older files have no counters.
    given = {id(own[name]) for name in state if name in own}
    faults = {
        "missing": [
            name
            for name, tensor in own.items()
            if id(tensor) not in given and not name.endswith("num_batches_tracked")
        ],
        "not in the model": [name for name in state if name not in own],
        "of another shape": [
            f"{name} ({_shape(state[name])}; the model's is {_shape(own[name])})"
            for name in own
            if name in state and state[name].shape != own[name].shape
        ],
        "not numbers": [name for name, tensor in state.items() if tensor.isnan().any()],
    }
    if found := [f"{fault}: {_some(names)}" for fault, names in faults.items() if names]:
        raise InputError(f"{path} does not fit the model. Tensors {'. Tensors '.join(found)}")
    module.load_state_dict(state, strict=False)


def _read(path: Path) -> object:
    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    try:
        if is_safetensors:
            return safetensors.torch.load_file(path)
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # each format fails in its own ways
        raise InputError(
            f"{path} is neither safetensors nor a torch file of plain tensors. A file that holds "
            "other objects could run code, and is never loaded: save it again with "
            "torch.save(model.state_dict(), FILE)"
        ) from error


def _states(content: object) -> Iterable[dict[str, Tensor]]:
    """A checkpoint keeps its state dict under some key, beside such things as the optimiser's."""
    if isinstance(content, Mapping):
        if state := {str(k): v for k, v in content.items() if isinstance(v, Tensor)}:
            yield state
        for inner in content.values():
            yield from _states(inner)


def _renamed(state: dict[str, Tensor], own: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Without what wrappers put before every name, such as "module." or "model."."""
    shorter = state
    while not shorter.keys() & own.keys():
        parts = [name.partition(".") for name in shorter]
        if len({first for first, _, _ in parts}) > 1 or not all(rest for _, _, rest in parts):
            return state
        shorter = {name.partition(".")[2]: tensor for name, tensor in shorter.items()}
    return shorter


def _shape(tensor: Tensor) -> str:
    return "×".join(map(str, tensor.shape)) or "one number"


def _some(names: list[str]) -> str:
    more = len(names) - _NAMED
    return ", ".join(names[:_NAMED]) + (f" and {more} more" if more > 0 else "")
