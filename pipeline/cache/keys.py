"""Derives every key in the store.

Most keys are the hash of a spec, a frozen dataclass, so that no field can be forgotten. What makes an entry sees only
its spec and a `JobContext`, which holds no setting that changes a result. A field with `compare=False` is left out: it
says where something is, or what to call it.

Engines take minutes to build, and calibration needs data that a host may lack. So an engine's key and a calibration's
family are spelled out here, and stay the same between releases.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from pipeline.cache.entries import Store, StoreEntry
from pipeline.config.builder import BuilderSettings
from pipeline.config.effects import Effect, effect_of
from pipeline.core import files
from pipeline.core.file_changes import FileChangeGuard
from pipeline.core.record.build import EngineCacheKey
from pipeline.core.signature import shapes
from pipeline.core.signature.info import Interface, ModelInfo
from pipeline.core.signature.shapes import Profile

# Raise it when anything that is derived from a model would come out differently. Engines keep their keys.
REVISION = 9
T = TypeVar("T")
# These builder settings reach an engine's key through its target, its plugins' checksums and its profiles.
_KEYED_INDIRECTLY = ("platform", "plugins", "opt_profile")


def key_of(spec: object) -> str:
    """Hashes the names and values of a spec's fields.

    No class name counts, so renaming one changes no key. Two specs with the same fields need different kinds of entry.
    """
    return files.fingerprint([REVISION, _keyed(spec)])


def _keyed(value: object) -> object:
    if dataclasses.is_dataclass(value):
        # A field that a later release added can ask to be left out while it is empty, so that older keys stay valid.
        fields = [(field, getattr(value, field.name)) for field in dataclasses.fields(value) if field.compare]
        return {field.name: _keyed(held) for field, held in fields if held or "keyed_only_if_set" not in field.metadata}
    if isinstance(value, Path):
        raise TypeError(f"a spec names a file by its content, not by its path: {value}")
    return [_keyed(element) for element in value] if isinstance(value, tuple | list) else value


def engine_recipe(
    graph_digest: str,
    profiles: Sequence[Profile],
    options: BuilderSettings,
    *,
    backend: str,
    version: str,
    tf32: bool,
    workspace_bytes: int | None,
    tied_to: Mapping[str, Any],
) -> EngineCacheKey:
    """Lists everything that affects a plan. `tied_to` has the facts of the GPU and the OS that the plan depends on."""
    fields = {
        name: value
        for name, value in vars(options).items()
        if value != getattr(BuilderSettings, name)
        and effect_of(f"builder.{name}") is Effect.ENGINE
        and name not in _KEYED_INDIRECTLY
    }
    fields.update(tied_to, has_parser_plugins=options.version_compatible)
    return EngineCacheKey(
        backend=backend,
        tensorrt=version,
        graph=graph_digest,
        profiles=" | ".join(map(_profile_text, profiles)),
        tf32=tf32,
        workspace=workspace_bytes,
        plugins=tuple(map(files.sha256_of, options.plugins)) or None,
        **fields,
    )


def _profile_text(profile: Profile) -> str:
    corners = [shapes.describe(shapes.corner(profile, which)) for which in shapes.CORNERS]
    return " .. ".join(corners if len(set(corners)) > 1 else corners[:1])


def engine_family(info: ModelInfo) -> str:
    """Returns the prefix that the keys of a model's engines share, so that a miss is explained from those alone."""
    return files.fingerprint([[tensor.name for tensor in info.inputs], [tensor.name for tensor in info.outputs]])[:8]


def engine_key(family: str, recipe: EngineCacheKey) -> str:
    """Returns an engine's key in the store."""
    return f"{family}-{files.fingerprint(recipe)}"


def calibration_family(
    model_digest: str,
    interface: Interface,
    *,
    outputs: Sequence[str],
    lowered_digest: str | None,
    rewrites: Sequence[str],
    method: str,
    percentile: float,
) -> str:
    """Returns the prefix of the keys of a graph's calibration ranges, by which a host without the data finds them."""
    changes = [interface.constants, interface.free_batch, lowered_digest]
    changes += [list(interface.inputs)] if interface.inputs else []
    parts = [model_digest, rewrites, outputs, method, percentile]
    return files.fingerprint([*parts, *changes] if any(changes) else parts)


def _change_guards(value: object) -> set[FileChangeGuard]:
    if isinstance(value, FileChangeGuard):
        return {value}
    parts = (
        [getattr(value, field.name) for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    )
    return {guard for part in parts for guard in _change_guards(part)}


@dataclass(frozen=True)
class StoredValue(Generic[T]):
    """Holds a value from the store, and whether it was there already."""

    value: T
    entry: StoreEntry
    reused: bool


def get_or_create(
    store: Store, kind: str, spec: object, form: type[T], make: Callable[[Path], T], prefix: str = ""
) -> StoredValue[T]:
    """Returns the stored value for this spec, or else stores what `make` returns and the files that it writes."""

    def confirmed(folder: Path) -> dict[str, object]:
        try:
            return files.plain(make(folder))
        finally:  # a file that changed is the cause of any failure too
            for change_guard in _change_guards(spec):
                change_guard.confirm()

    entry, reused = store.get_or_create(kind, prefix + key_of(spec), confirmed)
    return StoredValue(msgspec.convert(entry.data, form), entry, reused)
