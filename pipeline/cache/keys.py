"""Keys that follow from specs, so that no field can be forgotten.

A spec is a frozen dataclass. What makes an artifact sees its spec and a `Context`, and a context holds no setting
that changes a result. A field with `compare=False` is left out: it says where something is, or what to call it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from pipeline.cache.entries import Store, StoreEntry
from pipeline.core import files
from pipeline.core.file_changes import FileChangeGuard

# Raise it when anything that is derived from a model would come out differently. Engines keep their keys.
REVISION = 6
T = TypeVar("T")


def key_of(spec: object) -> str:
    """Hashes the names and values of a spec's fields.

    No class name counts, so renaming one changes no key. Two specs with the same fields need different kinds of entry.
    """
    return files.fingerprint([REVISION, _keyed(spec)])


def _keyed(value: object) -> object:
    if dataclasses.is_dataclass(value):
        return {item.name: _keyed(getattr(value, item.name)) for item in dataclasses.fields(value) if item.compare}
    if isinstance(value, Path):
        raise TypeError(f"a spec names a file by its content, not by its path: {value}")
    return [_keyed(item) for item in value] if isinstance(value, tuple | list) else value


def _change_guards(value: object) -> set[FileChangeGuard]:
    if isinstance(value, FileChangeGuard):
        return {value}
    parts = [getattr(value, item.name) for item in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    return {found for part in parts for found in _change_guards(part)}


@dataclass(frozen=True)
class StoredValue(Generic[T]):
    value: T
    entry: StoreEntry
    reused: bool


def get_or_create(
    store: Store, kind: str, spec: object, form: type[T], make: Callable[[Path], T], prefix: str = ""
) -> StoredValue[T]:
    """What the store has for this spec; or else what `make` returns, with the files that it puts in the folder."""

    def confirmed(folder: Path) -> dict[str, object]:
        try:
            return files.plain(make(folder))
        finally:  # a file that changed is the cause of any failure too
            for change_guard in _change_guards(spec):
                change_guard.confirm()

    entry, reused = store.get_or_create(kind, prefix + key_of(spec), confirmed)
    return StoredValue(msgspec.convert(entry.data, form), entry, reused)
