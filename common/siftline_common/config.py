"""Typed settings from a TOML file and `--set KEY=VALUE`, and back to a commented file."""

import difflib
import functools
import json
import textwrap
import tomllib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from siftline_common.errors import InputError

FORMAT = 1
Settings = TypeVar("Settings", bound=msgspec.Struct)
# Cached, as it takes longer than all the rest of a reading.
_type_info: Callable[[type], inspect.Type] = functools.cache(inspect.type_info)


def about(description: str, **limits: Any) -> msgspec.Meta:
    """Annotate a setting with the comment that it gets in a written file, and with its limits."""
    return msgspec.Meta(description=description, **limits)


def check_quantity(
    settings: object, key: str, parse: Callable[[str], float], word: str = ""
) -> None:
    """Refuse a bad size, time or rate when it is loaded. `word` may stand in place of one."""
    try:
        if (text := getattr(settings, key)) not in (None, word or None):
            parse(text)
    except InputError as error:
        raise InputError(f"{key}: {error}" + (f', or "{word}"' if word else "")) from None


def suggest(word: str, choices: Iterable[str]) -> str:
    """The end of an error message about a `word` that is none of `choices`."""
    choices = list(choices)
    lowered = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word.lower(), lowered, n=1)
    return f"did you mean {lowered[close[0]]!r}?" if close else f"choose from {', '.join(choices)}"


def load_settings(
    kind: type[Settings], path: Path | None = None, overrides: Iterable[tuple[str, Any]] = ()
) -> Settings:
    """The defaults of `kind`, under the file at `path`, under dotted-key `overrides`."""
    values = _read(path) if path else {}
    place = f"{path}: " if path else ""
    if values.pop("format", FORMAT) != FORMAT:
        raise InputError(f"{place}this Siftline reads format = {FORMAT} only")
    _check_keys(_type_info(kind), values, "", place)
    overrides = list(overrides)
    for key, value in overrides:
        *sections, name = key.split(".")
        table = values
        for section in sections:
            table = table.setdefault(section, {})
            if not isinstance(table, dict):
                raise InputError(f"{key}: {section} is not a section")
        table[name] = value
    _check_keys(_type_info(kind), values, "", "")
    try:
        # Not strict, so that the text of a `--set` becomes a number or a flag where one is due.
        return msgspec.convert(values, kind, strict=False)
    except msgspec.ValidationError as error:
        if path and overrides:
            load_settings(kind, path)  # raises if the fault is the file's
            place = ""
        cause, _, key = str(error).partition(" - at `$.")
        raise InputError(f"{place}{key.rstrip('`')}{': ' if key else ''}{cause}") from error


def changed_settings(settings: Settings, changes: dict[str, str]) -> Settings:
    return load_settings(type(settings), None, (msgspec.structs.asdict(settings) | changes).items())


def parse_overrides(pairs: Iterable[str]) -> list[tuple[str, Any]]:
    overrides = []
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not equals:
            raise InputError(f"--set {pair}: write KEY=VALUE, such as site.budget=5MB/day")
        overrides.append((key.strip(), value.strip().strip("\"'")))
    return overrides


def render_settings(settings: msgspec.Struct) -> str:
    """TOML for a struct of sections, with each setting's description above it."""
    lines = [f"format = {FORMAT}"]
    for section, _, _ in _fields(_type_info(type(settings))):
        values = getattr(settings, section)
        lines += ["", f"[{section}]"]
        for name, _, description in _fields(_type_info(type(values))):
            lines += textwrap.wrap(description, 98, initial_indent="# ", subsequent_indent="# ")
            lines.append(f"{name} = {json.dumps(getattr(values, name), ensure_ascii=False)}")
    return "\n".join(lines) + "\n"


def _read(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: {error}") from error
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error


def _fields(info: inspect.Type) -> Iterator[tuple[str, inspect.Type, str]]:
    for field in info.fields if isinstance(info, inspect.StructType) else ():
        if isinstance(field.type, inspect.Metadata):
            described = field.type.extra_json_schema or {}
            yield field.name, field.type.type, described.get("description", "")
        else:
            yield field.name, field.type, ""


def _check_keys(info: inspect.Type, values: object, prefix: str, place: str) -> None:
    if isinstance(info, inspect.VarTupleType) and isinstance(values, list):
        for item in values:
            _check_keys(info.item_type, item, prefix, place)
    if not (isinstance(info, inspect.StructType) and isinstance(values, dict)):
        return
    known = {name: kind for name, kind, _ in _fields(info)}
    for key, value in values.items():
        if key not in known:
            nested = [f"{name}.{key}" for name, kind in known.items() if _has(kind, key)]
            hint = suggest(prefix + key, nested or [prefix + name for name in known])
            raise InputError(f"{place}unknown setting {prefix + key!r}; {hint}")
        _check_keys(known[key], value, f"{prefix}{key}.", place)


def _has(info: inspect.Type, key: str) -> bool:
    return any(name == key for name, _, _ in _fields(info))
