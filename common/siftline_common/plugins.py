"""Loading a user's own code. The name must come from local settings, never from the network."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from siftline_common.errors import InputError


def load_object(name: str) -> Any:
    """The object that `module:object` or `file.py:object` names."""
    source, _, attribute = name.rpartition(":")
    try:
        module = _run(Path(source)) if source.endswith(".py") else importlib.import_module(source)
        return getattr(module, attribute)
    except Exception as error:  # importing runs the user's code, which may raise anything
        raise InputError(f"cannot load {name}: {type(error).__name__}: {error}") from error


def instance_of(found: Any, name: str) -> Any:
    """`found` itself, or a new instance if it is a class."""
    try:
        return found() if isinstance(found, type) else found
    except Exception as error:  # the user's code may raise anything
        raise InputError(f"cannot create {name} without arguments: {error}") from error


def relative_to(folder: Path, name: str) -> str:
    """`name` as a settings file in `folder` means it."""
    return str(folder / name) if name.rpartition(":")[0].endswith(".py") else name


def _run(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"siftline_plugin_{path.stem}", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
