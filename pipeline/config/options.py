"""Declares settings, and reads plain values into them with errors that name the key."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pipeline.core import files
from pipeline.core.errors import InputError, choices

T = TypeVar("T")
# A reader returns the typed value, or raises ValueError saying what it expected.
Reader = Callable[[Any], Any]


def option(default: Any, reader: Reader, doc: str, *, inherit: str = "") -> Any:
    """Declares a setting.

    Null is allowed where it is the default. `inherit` is an interpolation for Hydra's default.
    """
    return dataclasses.field(default=default, metadata={"reader": reader, "doc": doc, "inherit": inherit})


def group(kind: type) -> Any:
    """Declares a group of settings."""
    return dataclasses.field(default_factory=kind, metadata={"group": kind})


def read(kind: type[T], values: Any, prefix: str = "") -> T:
    """Builds frozen settings from nested plain values."""
    fields = {field.name: field for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    if not isinstance(values, Mapping):
        raise InputError(f"'{prefix[:-1]}' is a group of settings, not {values!r}.", choices("", fields))
    arguments = {}
    for name, value in values.items():
        if name not in fields:
            raise InputError(f"unknown key '{prefix}{name}'.", choices(str(name), fields))
        meta = fields[name].metadata
        if "group" in meta:
            arguments[name] = read(meta["group"], value, f"{prefix}{name}.")
        elif value is None and fields[name].default is None:
            arguments[name] = None
        else:
            try:
                arguments[name] = meta["reader"](value)
            except ValueError as error:
                raise InputError(f"{prefix}{name}={value} is not valid.", f"use {error}.") from error
    return kind(**arguments)


def schema(kind: type) -> type:
    """Returns the mutable copy of a settings class that Hydra composes into.

    Values stay untyped there, so that `read` words the errors.
    """
    schema_fields: list[Any] = []
    for field in dataclasses.fields(kind):
        if "group" in field.metadata:
            inner = schema(field.metadata["group"])
            schema_fields.append((field.name, inner, dataclasses.field(default_factory=inner)))
        else:
            inherit = field.metadata["inherit"]
            schema_fields.append((field.name, Any, inherit or field.default))
    return dataclasses.make_dataclass(kind.__name__, schema_fields, repr=False, eq=False)


def walk(kind: type, prefix: str = "") -> Iterator[tuple[str, dataclasses.Field[Any]]]:
    """Yields every setting under its dotted key."""
    for field in dataclasses.fields(kind):
        if "group" in field.metadata:
            yield from walk(field.metadata["group"], f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field


def text(value: Any) -> str:
    """Reads one piece of text."""
    if value is None or isinstance(value, list | tuple | dict) or not str(value).strip() or "\0" in str(value):
        raise ValueError("one piece of text")
    return str(value).strip()


def path(value: Any) -> Path:
    """Reads a path as the user typed it."""
    return files.user_path(text(value))


def existing_path(value: Any) -> Path:
    """Reads the path of a file or folder that must exist."""
    resolved = files.match_case(path(value))
    if not resolved.exists():
        raise ValueError(f"a path that exists; there is nothing at '{resolved}'")
    return resolved


def checksum(value: Any) -> str:
    """Reads a sha256."""
    digest = str(value).strip().lower().removeprefix("sha256:")
    if not re.fullmatch(r"[0-9a-f]{64}", digest):
        raise ValueError("64 hexadecimal characters, in quotes if they are all digits")
    return digest


def flag(value: Any) -> bool:
    """Reads true or false, in any of their usual spellings."""
    word = str(value).strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("true or false")
    return word in ("true", "yes", "on", "1")


def one_of(*names: str) -> Reader:
    """Returns a reader that accepts one of these words."""

    def reader(value: Any) -> str:
        word = str(value).strip().lower()
        if word not in names:
            raise ValueError(f"one of: {', '.join(names)}")
        return word

    return reader


def number(low: float, high: float = math.inf, *, whole: bool = False) -> Reader:
    """Returns a reader of a number between these bounds."""

    def reader(value: Any) -> float:
        try:
            result = float(str(value))
        except ValueError:
            result = math.nan
        if not (math.isfinite(result) and low <= result <= high) or (whole and not result.is_integer()):
            span = f"of at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
            raise ValueError(f"a {'whole ' if whole else ''}number {span}")
        return int(result) if whole else result

    return reader


def whole(low: int, high: float = math.inf) -> Reader:
    """Returns a reader of a whole number between these bounds."""
    return number(low, high, whole=True)


def many(reader: Reader) -> Reader:
    """Returns a reader of a list. A single value stands for a list of one, and null for an empty one."""

    def read_all(value: Any) -> tuple[Any, ...]:
        elements = value if isinstance(value, list | tuple) else [] if value is None else [value]
        return tuple(reader(element) for element in elements)

    return read_all


def flatten(kind: type, values: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yields nested plain values under their dotted keys."""
    for key, _ in walk(kind):
        *groups, name = key.split(".")
        inner = values
        for part in groups:
            inner = inner.get(part, {})
        if name in inner:
            yield key, inner[name]


def put(values: dict[str, Any], key: str, value: Any) -> None:
    """Sets the value at a dotted key in nested dictionaries."""
    *groups, name = key.split(".")
    for part in groups:
        values = values.setdefault(part, {})
    values[name] = value
