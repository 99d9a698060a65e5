"""Finds where a job exports to, and whether the export there is current.

Nothing here writes, or needs a GPU or the store.
"""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pipeline.cache.entries import Store
from pipeline.config.settings import Settings
from pipeline.core import files, system
from pipeline.core.errors import InputError
from pipeline.core.overrides import Values
from pipeline.core.record.export_manifest import ExportManifest, HostRequirements, altered_files
from pipeline.core.record.parse import CheckpointFacts
from pipeline.deploy import earlier_exports, export_folder, part_sources, provenance, stored_ranges
from pipeline.sources import hub_source, model_file
from pipeline.sources.checkpoints import checkpoint as checkpoints
from pipeline.sources.checkpoints import hub
from pipeline.trt import environment, targets
from pipeline.trt.cuda.devices import find_driver


@dataclass(frozen=True)
class ExportStatus:
    """Holds a job's export folder, its state, and the reasons if it is stale."""

    folder: Path
    made_from: Values  # taken before the build, so that data which changes during it leaves the export stale
    state: Literal["current", "missing", "stale"]
    reasons: tuple[str, ...] = ()
    manifest: ExportManifest | None = None


def folder_of(settings: Settings) -> Path | None:
    """Returns the folder that a job exports to, or None if export.to is not set."""
    if settings.export.to is None:
        return None
    return export_folder.folder_for(settings.export.to, settings.export.format, model_file.model_name(settings.model))


class StalenessChecker:
    """Tells whether exports are current, and reads a file that several of them share only once."""

    def __init__(self) -> None:
        self._digest = functools.cache(provenance.content_digest)
        self._installed = functools.cache(environment.installed)

    def target(self, settings: Settings) -> ExportStatus | None:
        """Compares the export with the settings, the model and this host. Returns None if export.to is not set."""
        if (folder := folder_of(settings)) is None:
            return None
        requested = provenance.describe(settings, self._digest)
        try:
            manifest = export_folder.read_if_export(folder)
        except InputError as error:
            return ExportStatus(folder, requested, "stale", (error.message.rstrip("."),))
        if manifest is None:
            return ExportStatus(folder, requested, "missing")
        if manifest.made_from is None:
            return ExportStatus(
                folder, requested, "stale", ("it was not made through export.to, so its sources are unknown",)
            )
        recorded = earlier_exports.recorded_sources(settings, manifest, requested)
        reasons = (
            *(f"{name} was altered or removed" for name in altered_files(folder, manifest)),
            *self._source_changes(settings, manifest),
            *part_sources.changes(settings, manifest),
            *provenance.changes(recorded, requested, settings),
            *self._host_changes(settings, manifest.runs_on),
            *_unverified(settings, manifest),
        )
        # These check an export that is otherwise the one asked for, and may have to read the model or the store.
        reasons = reasons or (
            *_untuned(settings, manifest),
            *stored_ranges.changes(settings, manifest),
            *earlier_exports.corrections(settings, manifest, folder),
        )
        return ExportStatus(folder, requested, "stale" if reasons else "current", reasons, manifest)

    def _source_changes(self, settings: Settings, manifest: ExportManifest) -> list[str]:
        if settings.model.onnx and settings.generation.max_length:  # it is compared as a part is
            return []
        return self._model_changes(settings, manifest) or _pin_changes(settings, manifest)

    def _model_changes(self, settings: Settings, manifest: ExportManifest) -> list[str]:
        """Compares a local model. A download is known by its pin or its hf:// name, and a generator by its settings."""
        if settings.model.needs_converting:
            return self._checkpoint_changes(settings, manifest.checkpoint)
        if not settings.model.onnx or model_file.scheme_of(settings.model):
            return []
        path = model_file.local(settings.model.onnx)
        if self._digest(path) != manifest.graph_sha256:
            return [f"weights or graph changed ({path.name})"]
        # The graph is the same, so it names the same weights files.
        weights = manifest.weights_sha256.items()
        return [f"weights changed ({name})" for name, old in weights if self._digest(files.beside(path, name)) != old]

    def _checkpoint_changes(self, settings: Settings, recorded: CheckpointFacts | None) -> list[str]:
        if recorded is None:
            return ["it was not made from a checkpoint"]
        if checkpoints.is_on_hub(settings.model):
            stored = hub.stored_digest(str(settings.model.checkpoint), Store(settings.engines_dir))
            return [] if stored in (None, recorded.digest) else ["the store's download is another version of the model"]
        checkpoint = checkpoints.find_local(settings.model, self._digest)
        if checkpoint.digest != recorded.digest:
            return [f"weights, configuration or code changed ({checkpoint.name})"]
        changed = checkpoints.changed_dependencies(checkpoint, recorded.dependencies, self._digest)
        return [f"a file that model.module reads changed ({name})" for name in changed]

    def _host_changes(self, settings: Settings, built: HostRequirements) -> list[str]:
        if settings.backend not in ("auto", built.backend):
            return [f"backend {built.backend} -> {settings.backend}"]
        if (backend := self._installed(built.backend)) is None:
            return [f"TensorRT: it was built with {built.backend} {built.tensorrt}, which is not installed here"]
        if backend.version != built.tensorrt:
            return [f"TensorRT {built.tensorrt} -> {backend.version}"]
        # Classic TensorRT builds for the host at hand. A host with no GPU would build nothing, so it has no say.
        gpus = find_driver().gpus if built.gpu else ()
        if gpus and (target_os := settings.builder.platform or system.OS_NAME) not in built.os:
            return [f"OS {built.os[0]} -> {target_os}"]
        if gpus and not any(_fits(str(built.gpu), gpu.model, gpu.compute_capability) for gpu in gpus):
            return [f"GPU {built.gpu} -> {gpus[0].model}"]
        return []


def _fits(built_for: str, name: str, capability: str) -> bool:
    return built_for in (name, capability, "Ampere or later") or built_for.startswith(f"{name} (")


def _pin_changes(settings: Settings, manifest: ExportManifest) -> list[str]:
    """Compares the checksum that the model is known by without reading it: its pin, or that of its download."""
    pin = settings.model.sha256
    if pin is None and model_file.scheme_of(settings.model) == "https":
        return ["model.sha256 is not set, so the model at the URL is unknown"]
    if pin is None and model_file.scheme_of(settings.model) == "hf":
        stored = hub_source.stored_hub_sha256(str(settings.model.onnx), Store(settings.engines_dir))
        return (
            [] if stored in (None, manifest.source_sha256) else ["the store's download is another version of the model"]
        )
    if pin in (None, manifest.source_sha256):
        return []
    return ["model.sha256 leaves out the external weights" if pin == manifest.graph_sha256 else "model.sha256 changed"]


def _untuned(settings: Settings, manifest: ExportManifest) -> list[str]:
    """Says that an export is stale if it was to be tuned, was not, and this host can tune it.

    An export whose search could not run stays current until a host comes that can run it.
    """
    is_untuned = manifest.untuned or earlier_exports.may_be_untuned(manifest)
    if not (settings.tune and is_untuned and "build" in settings.stages) or settings.engine:
        return []
    host = environment.find_host(manifest.runs_on.backend, settings.builder.device, None)
    builder, _ = targets.honoured(settings.builder, host, "fp32")
    return [] if targets.cannot_run(builder, host) else ["it was not tuned, and this host's GPU can tune it"]


def _unverified(settings: Settings, manifest: ExportManifest) -> list[str]:
    """Says that an export is stale if it lacks the verification that the settings ask for."""
    verified = manifest.verified
    if verified.status == "failed":
        return [f"it failed a later verification: {verified.engine.reason}"]
    if verified.status != "passed" and settings.require_gpu and "verify" in settings.stages:
        return ["it was never verified on a GPU, and require_gpu=true"]
    if verified.status != "passed" and verified.graph.status != "passed" and "verify" in settings.stages:
        return ["it was made without the verify stage"]
    return []


class ExportPaths:
    """Checks that no two jobs of a sweep export to the same folder, or one inside the other's."""

    def __init__(self) -> None:
        self._at: dict[Path, int] = {}
        self._below: dict[Path, int] = {}

    def add(self, job: int, folder: Path) -> None:
        """Adds a job's folder, or raises an error if it collides with an earlier job's."""
        path = Path(os.path.realpath(folder).lower())  # a release may be copied to a drive that ignores letter case
        other_jobs = (self._below.get(path), *(self._at.get(ancestor) for ancestor in (path, *path.parents)))
        if (other_job := next((number for number in other_jobs if number is not None), None)) is not None:
            how = "the same place" if path in self._at else "places of which one holds the other"
            raise InputError(
                f"jobs {other_job} and {job} export to {how}: '{folder}'.",
                "put what tells them apart in export.to, as in 'dist/${model.name}/${precision}'.",
            )
        self._at[path] = job
        self._below |= dict.fromkeys(path.parents, job)
