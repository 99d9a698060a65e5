"""Turns a checkpoint into a stored ONNX graph that was compared with it, and into ordinary settings.

The export and the comparison are stored apart, so that another batch size is compared without exporting again.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from pipeline.cache import keys
from pipeline.config.generation import GenerationSettings
from pipeline.config.model import ModelSettings
from pipeline.config.parts import PartSettings
from pipeline.config.resolved import Config
from pipeline.config.settings import Settings
from pipeline.core import time_limits
from pipeline.core.errors import InputError
from pipeline.core.process import ChildProcess
from pipeline.core.record.parse import CheckpointFacts, ParseFacts
from pipeline.core.record.stage_result import StageResult
from pipeline.core.record.step import Step
from pipeline.core.signature import shapes
from pipeline.core.signature.shapes import NamedSizes, Point, ProfileSetting
from pipeline.job_context import JobContext
from pipeline.sources import generation_lengths
from pipeline.sources.checkpoints import checkpoint as checkpoints
from pipeline.sources.checkpoints import generative_shapes, hub, known_settings, worker
from pipeline.sources.checkpoints.checkpoint import Checkpoint
from pipeline.sources.checkpoints.specs import BATCH, HEIGHT, WIDTH, ComparedGraph, ExportedGraph, ExportSpec

_KIND = "checkpoints"
_INSTALL_EXTRA = 'install the torch extra: in the clone of the pipeline, run pip install ".[torch]"'
_PACKAGES = {
    "transformers": ("transformers",),
    "sentence_transformers": ("transformers", "sentence-transformers"),
    "timm": ("timm",),
    "ultralytics": ("ultralytics",),
}


@dataclass(frozen=True)
class ConvertedModel(StageResult[ParseFacts]):
    """Holds a job's config once its checkpoint is an ONNX file.

    The config's values still name the checkpoint, and its settings name the ONNX file and the processor's folder.
    """

    config: Config
    checkpoint: CheckpointFacts

    def described_in(self, parsed: Step[ParseFacts]) -> Step[ParseFacts]:
        """Adds the conversion to the record of the parse stage."""
        facts = parsed.facts and replace(parsed.facts, converted=parsed.facts.source, checkpoint=self.checkpoint)
        return replace(parsed, facts=facts)


@dataclass(frozen=True)
class _ComparisonSpec:
    export: ExportSpec
    graph_digest: str
    points: tuple[Point, ...]


class _TorchProcess(contextlib.AbstractContextManager["_TorchProcess"]):
    """Calls `worker` in a child, which starts only if the store lacks something."""

    def __init__(self, spec: ExportSpec, context: JobContext) -> None:
        self._spec, self._context, self._child = spec, context, ChildProcess("PyTorch")

    def call(self, activity: str, function: Any, *arguments: object) -> Any:
        progress = self._context.progress
        if self._spec.checkpoint.path is None:
            self._spec = dataclasses.replace(self._spec, checkpoint=hub.with_files(self._spec.checkpoint, progress))
        progress(activity, 0, None)
        return self._child.call(function, self._spec, *arguments, timeout_s=time_limits.in_force(time_limits.HOUR_S))

    def __exit__(self, *error: object) -> None:
        self._child.retire()


def convert(config: Config, context: JobContext) -> ConvertedModel:
    """Finds or makes the checked ONNX graph of `model.checkpoint` or `model.module`."""
    spec = _export_spec(config.settings, context)
    with _TorchProcess(spec, context) as process:
        exported = _exported(spec, process, context)
        graph, folder = exported.value, exported.entry.folder
        filled = known_settings.left_to_checkpoint(graph.settings, config.settings)
        config = config.changed(filled)
        compared = [
            keys.get_or_create(
                context.store,
                "checkpoint_comparisons",
                _ComparisonSpec(spec, exported.entry.digest, points),
                ComparedGraph,
                functools.partial(_compare, process, folder, part, points),
            ).value
            for part, points in _points_by_part(graph, config.settings).items()
        ]
    for note in graph.notes:
        context.note(note)
    if not graph.parts:
        _check_generation_settings(spec.checkpoint, config.settings.generation, context)
    config.settings = dataclasses.replace(config.settings, model=_as_onnx(config.settings.model, graph, folder))
    facts = CheckpointFacts(
        name=spec.checkpoint.name,
        digest=spec.checkpoint.digest,
        library=spec.checkpoint.library,
        versions=spec.versions,
        comparisons=tuple(comparison for part in compared for comparison in part.comparisons),
        limit=compared[0].limit,
        settings=filled,
        reused=exported.reused,
        commit=spec.checkpoint.commit,
        dependencies=graph.dependencies,
    )
    return ConvertedModel(Step("passed"), config, facts)


def _check_generation_settings(checkpoint: Checkpoint, asked: GenerationSettings, context: JobContext) -> None:
    """Says what `generation.*` means for a checkpoint that gave one graph. The user's own module may be a decoder."""
    if asked.max_length and checkpoint.library not in ("module", "exported_program"):
        raise InputError(f"'{checkpoint.name}' does not generate.", "leave out generation.max_length.")
    if not asked.max_length and asked != GenerationSettings():
        context.note(f"generation.* has no effect, since '{checkpoint.name}' becomes a single engine.")


def _compare(
    process: _TorchProcess, folder: Path, part: str | None, points: Sequence[Point], entry_folder: Path
) -> ComparedGraph:
    compared: ComparedGraph = process.call(
        f"comparing the {part or 'ONNX graph'} with the checkpoint", worker.compare, folder, part, points
    )
    return compared


def _as_onnx(model: ModelSettings, graph: ExportedGraph, folder: Path) -> ModelSettings:
    """Returns the settings that name the export's files in place of the checkpoint."""
    parts = dict(model.parts or {})
    for name in graph.parts:
        parts[name] = dataclasses.replace(parts.get(name, PartSettings()), onnx=str(worker.graph_file(folder, name)))
    processor = folder / worker.PROCESSOR
    return dataclasses.replace(
        model,
        name=model.name or checkpoints.checkpoint_name(model),
        onnx=None if graph.parts else str(worker.graph_file(folder, None)),
        parts=parts or None,
        checkpoint=None,
        module=None,
        weights=None,
        processor=model.processor or (str(processor) if processor.is_dir() else None),
    )


def _points_by_part(graph: ExportedGraph, settings: Settings) -> dict[str | None, tuple[Point, ...]]:
    if graph.parts:
        generation_lengths.check_within(graph.limits, settings.generation)
        return {
            name: generative_shapes.points_to_compare(part, settings.generation) for name, part in graph.parts.items()
        }
    profiles, _ = shapes.resolve(graph.inputs, _requested(settings), settings.batch)
    return {None: graph.points_to_compare(profiles)}


def _requested(settings: Settings) -> tuple[ProfileSetting, ...]:
    return (settings.shapes,) if settings.shapes else settings.model.profiles


def _export_spec(settings: Settings, context: JobContext) -> ExportSpec:
    model, requested = settings.model, _requested(settings)
    if checkpoints.is_on_hub(model):
        checkpoint = hub.find(str(model.checkpoint), context.store, context.progress, _versions)
    else:
        checkpoint = checkpoints.find_local(model)
    named = {name for profile in requested if isinstance(profile, NamedSizes) for name in profile.dims.sizes}
    return ExportSpec(
        checkpoint=checkpoint,
        versions=_versions(checkpoint.library),
        profiles=tuple(profile.inputs if isinstance(profile, NamedSizes) else profile for profile in requested),
        dynamic_batch=bool(model.module and (settings.batch or BATCH in named)),
        token_vectors=bool(model.postprocess.pooling),
        one_pass=checkpoint.is_language_model and known_settings.asks_for_one_pass(settings),
        names_image_size=bool(named & {HEIGHT, WIDTH}),
    )


@functools.cache
def _versions(library: str) -> dict[str, str]:
    """Returns the versions of the packages that convert a library's checkpoints, without importing them."""
    from importlib import metadata

    versions = {}
    for package in ("torch", "onnxscript", *_PACKAGES.get(library, ())):
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            fix = "pip install ultralytics" if package == "ultralytics" else _INSTALL_EXTRA
            raise InputError(f"converting this checkpoint needs {package}, which is not installed.", fix) from None
    return versions


def _exported(spec: ExportSpec, process: _TorchProcess, context: JobContext) -> keys.StoredValue[ExportedGraph]:
    """Returns the stored export, or makes it.

    Only running a user's function shows which other files it reads. So an entry's key starts with what is known
    beforehand, and the entry lists those files.
    """
    prefix, store = f"{keys.key_of(spec)}-", context.store
    stored = (msgspec.convert(entry.data, ExportedGraph).dependencies for entry in store.entries(_KIND, prefix))
    dependencies = next((old for old in stored if not checkpoints.changed_dependencies(spec.checkpoint, old)), None)
    if dependencies is None:
        dependencies = process.call("loading the checkpoint", worker.dependencies)

    def make(folder: Path) -> ExportedGraph:
        return process.call("exporting the checkpoint to ONNX", worker.export, folder)

    return keys.get_or_create(store, _KIND, dependencies, ExportedGraph, make, prefix)
