"""Describes what an export is made from: the settings that reach it, with files named by their content."""

from __future__ import annotations

import functools
import operator
from pathlib import Path

from pipeline.config import options, unused
from pipeline.config.effects import Effect, effect_of
from pipeline.config.settings import Settings
from pipeline.core import files
from pipeline.core.overrides import Values, override
from pipeline.core.record.export_manifest import MANIFEST, read_manifest
from pipeline.deploy import part_sources
from pipeline.deploy.part_sources import Digest
from pipeline.sources import model_file, processor_source
from pipeline.sources.checkpoints.checkpoint import is_on_hub

_GENERATOR_REVISION = "the generator's revision"


@functools.cache
def counted_keys() -> tuple[str, ...]:
    """Returns the settings that are compared. `backend` is not: the one that the export really used is checked."""
    keys = (key for key, _ in options.walk(Settings) if key != "backend")
    return tuple(key for key in keys if effect_of(key) in (Effect.ENGINE, Effect.EXPORT))


def content_digest(path: Path) -> str:
    """Returns a digest, the same on every OS, of what a run reads of this file, export or folder of data.

    In a folder of data the names count too, since they order the samples and may label them.
    """
    if not path.is_dir():
        return files.sha256_of(path)
    if (path / MANIFEST).is_file():
        return read_manifest(path).runtime.sha256
    from pipeline.data import data_files

    return files.fingerprint({name: files.sha256_of(path / name) for name in data_files.find(path).names})


def describe(settings: Settings, digest: Digest = content_digest) -> Values:
    """Returns the value of each counted setting. The model's checksums are elsewhere in export.json."""

    def portable(value: object) -> object:
        if isinstance(value, tuple):
            return list(map(portable, value))
        return {"content": digest(value)} if isinstance(value, Path) else value

    model = settings.model
    values = {key: portable(operator.attrgetter(key)(settings)) for key in counted_keys()}
    scheme = model_file.scheme_of(model)
    values["model.onnx"] = model.onnx and {"hf": model.onnx, "": "a file"}.get(scheme, "a URL")
    values["model.name"] = model_file.model_name(model)
    values[_GENERATOR_REVISION] = None if model.onnx or model.needs_converting else model_file.ZOO_REVISION
    if model.checkpoint and not is_on_hub(model):
        values["model.checkpoint"] = "a local checkpoint"
    if model.module:
        values["model.module"] = model.module.rpartition(":")[2]
    values["model.parts"] = part_sources.describe(settings, digest)
    values["model.processor"] = processor_source.identity(model.processor)
    # The limits decide which candidate a search keeps. Without one, they only judge the export's recorded figures.
    values["gate.max_latency_ms"] = settings.gate.max_latency_ms if settings.tune else None
    values["gate.max_memory"] = settings.gate.max_memory if settings.tune else None
    return files.plain(values)


def changes(old: Values, new: Values, settings: Settings) -> list[str]:
    """Words each difference between two descriptions, of which the new one is of `settings`.

    A setting that a later release added had its default when an earlier one made the export.
    """
    was = old if old.keys() >= new.keys() else describe(Settings(engines_dir=Path())) | old
    idle = unused.idle_keys(settings)
    was, now = (values | (values["model.parts"] or {}) for values in (was, new))
    keys = [key for key in now | was if key in new or key.startswith("model.parts.")]
    differing = [key for key in keys if was.get(key) != now.get(key) and key not in (*idle, "model.parts")]
    return [_worded(key, was.get(key), now.get(key)) for key in differing]


def _worded(key: str, old: object, new: object) -> str:
    shown = [override(key, value).partition("=")[2] for value in (old, new)]
    if key.endswith(".onnx") and all("{content:" in text for text in shown):
        return f"weights or graph changed ({key})"
    if any("{content:" in text for text in shown):
        return f"{key.replace('.', ' ')} changed ({key})"
    return f"{key} {shown[0]} -> {shown[1]}" if sum(map(len, shown)) <= 100 else f"{key} changed"
