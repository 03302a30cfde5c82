"""Loading a user's own code. The name must come from local settings, never from the network."""

import functools
import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from siftline_common.errors import InputError


def load_object(name: str) -> Any:
    """The object that `module:object`, `folder/module:object` or `file.py:object` names."""
    source, _, attribute = name.rpartition(":")
    if source.endswith(".py") and not Path(source).is_file():
        raise InputError(f"cannot load {name}: there is no such file")
    try:
        return functools.reduce(getattr, attribute.split("."), _module(Path(source)))
    except SystemExit as error:
        raise InputError(
            f"cannot load {name}: importing it exits, as a script that reads its arguments does; "
            'put that part under `if __name__ == "__main__":`'
        ) from error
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
    source, _, attribute = name.rpartition(":")
    if source.endswith(".py"):
        return str(folder / Path(name).expanduser())
    # A command, unlike a script, does not look for modules in the folder that it starts in.
    if source and (folder / f"{source}.py").is_file():
        return f"{folder / source}.py:{attribute}"
    path = folder / source.replace(".", "/")
    if source and (path.with_name(f"{path.name}.py").is_file() or (path / "__init__.py").is_file()):
        return str(folder / name)
    return name


def _module(source: Path) -> ModuleType:
    is_file = source.suffix == ".py"
    # So that it can import its neighbours. At the end, where they hide nothing that is installed.
    if (is_file or source.parent != Path()) and str(source.parent.absolute()) not in sys.path:
        sys.path.append(str(source.parent.absolute()))
    return _run(source) if is_file else importlib.import_module(source.name)


def _run(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"siftline_plugin_{path.stem}", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
