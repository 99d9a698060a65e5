"""Describes the files and settings of `model.parts`, and notices when those behind an export have changed."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path

from pipeline.cache.entries import Store
from pipeline.config.effects import Effect, effect_of
from pipeline.config.model import ModelSettings
from pipeline.config.settings import Settings
from pipeline.core import files
from pipeline.core.errors import InputError
from pipeline.core.overrides import Values
from pipeline.core.record.export_manifest import ExportManifest
from pipeline.sources import hub_source, model_file, processor_source
from pipeline.sources.model_storage import combined_sha256, weights_files

_DOWNLOADS = "the parts' downloads"
_REACHING = (Effect.ENGINE, Effect.EXPORT)
Digest = Callable[[Path], str]


def _sources(settings: Settings) -> dict[str, ModelSettings]:
    """Returns the file of each part by its key. One file that generates counts as a part too."""
    model = settings.model
    if model.onnx and settings.generation.max_length:
        return {"model": model}
    parts = model.part_files.items()
    return {f"model.parts.{name}": ModelSettings(onnx=part.onnx, sha256=part.sha256) for name, part in parts}


def describe(settings: Settings, digest: Digest) -> Values | None:
    """Returns by dotted key each part's settings that reach an export, with local files named by their content."""
    values: Values = {}
    for name, part in (settings.model.parts or {}).items():
        counted = {key: value for key, value in part.overrides.items() if effect_of(key) in _REACHING}
        if ranges := counted.get("calibration.ranges"):
            counted["calibration.ranges"] = {"content": digest(files.match_case(files.user_path(str(ranges))))}
        own = {"profiles": part.profiles or None, "runtime": None if part.runtime == "tensorrt" else part.runtime}
        values |= {f"model.parts.{name}.{key}": value for key, value in (counted | own).items() if value is not None}
    for key, source in _sources(settings).items():
        try:
            values[f"{key}.onnx"] = _identity(source, digest)
        except InputError as error:
            raise InputError(error.message, error.fix.replace("model.onnx.", f"{key}.onnx.", 1)) from error
    return values or None


def _identity(source: ModelSettings, digest: Digest) -> object:
    """Knows a local or pinned file by the checksum of its graph and weights, and any other by its address."""
    if model_file.scheme_of(source):
        is_hub = model_file.scheme_of(source) == "hf"
        return {"content": source.sha256} if source.sha256 else source.onnx if is_hub else "a URL"
    path = model_file.local(str(source.onnx))
    weights = {name: digest(files.beside(path, name)) for name in weights_files(path)}
    content = combined_sha256(digest(path), weights)
    return {"content": content} | ({} if source.sha256 in (None, content) else {"sha256": source.sha256})


def _downloads(settings: Settings) -> dict[str, str]:
    """Returns the checksum of the store's copy of each unpinned hf:// part, where it has one."""
    store, unpinned = Store(settings.engines_dir), _unpinned(settings, "hf")
    stored = {key: hub_source.stored_hub_sha256(address, store) for key, address in unpinned.items()}
    return {key: sha256 for key, sha256 in stored.items() if sha256}


def _unpinned(settings: Settings, scheme: str) -> dict[str, str]:
    sources = _sources(settings).items()
    return {key: str(file.onnx) for key, file in sources if model_file.scheme_of(file) == scheme and not file.sha256}


def after_build(settings: Settings) -> Values:
    """Returns what an export records of its parts' files that is known only once they have been downloaded."""
    return {_DOWNLOADS: downloads} if (downloads := _downloads(settings)) else {}


def changes(settings: Settings, manifest: ExportManifest) -> Iterator[str]:
    """Yields the reasons for an export to be stale that `describe` cannot show."""
    for key in _unpinned(settings, "https"):
        yield f"{key}.sha256 is not set, so the model at the URL is unknown"
    recorded = (manifest.made_from or {}).get(_DOWNLOADS, {})
    for key, sha256 in _downloads(settings).items():
        if recorded.get(key, sha256) != sha256:
            yield f"the store's download of {key}.onnx is another version"
    if manifest.parts_layout and manifest.parts_layout.generation and not settings.model.processor:
        yield from _processor_changes(settings, manifest)


def _processor_changes(settings: Settings, manifest: ExportManifest) -> list[str]:
    """Compares the processor that a run would find beside the decoder's file."""
    local = [str(source.onnx) for source in _sources(settings).values() if not model_file.scheme_of(source)]
    if not local or len(local) < len(_sources(settings)):  # a hub's processor is known by the file's address
        return []
    prefix = f"{manifest.processor}/"
    sums = {name.removeprefix(prefix): sha256 for name, sha256 in manifest.files.items() if name.startswith(prefix)}
    # Which file is the decoder is not known without reading them, so a match beside either will do.
    digests = {processor and processor.digest for processor in map(processor_source.beside, local)}
    exported = files.fingerprint(sums) if sums else None
    is_same = exported in digests if exported else digests == {None}
    return [] if is_same else ["the processor beside the decoder changed"]
