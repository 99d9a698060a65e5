"""Finds the files of a built model, in a run folder, an exported folder or the store."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from pipeline.cache import entries, plans
from pipeline.core import files
from pipeline.core.errors import InputError
from pipeline.core.record.export_manifest import MANIFEST, ExportManifest, read_manifest
from pipeline.core.record.parts import PartsLayout
from pipeline.core.record.run import RunRecord, RuntimeOptions
from pipeline.core.record.stored import RECORD, check_built, engine_of, read_run
from pipeline.core.signature.token_padding import TokenPadding


@dataclass(frozen=True)
class LocatedPlan:
    """Holds a plan's path, and what the folder that it came in says of it."""

    plan: Path
    sha256: str | None = None
    backend: str | None = None
    runtime: RuntimeOptions | None = None
    folder: Path = Path()  # what the runtime's paths are relative to
    padding: TokenPadding | None = None
    uncrowded: plans.PlanFile | None = None


@dataclass(frozen=True)
class LocatedParts:
    """Holds the files of a model in several parts, by the parts' names."""

    layout: PartsLayout
    plans: dict[str, LocatedPlan]
    graphs: dict[str, Path]  # of the parts that run on onnxruntime
    processor: Path | None  # the folder of its tokenizer or feature extractor


def locate(location: Path) -> LocatedPlan | LocatedParts:
    """Returns the files of what was built at a location."""
    if (location / RECORD).is_file():
        record = read_run(location)
        return _parts_of_run(location, record, record.layout) if record.layout else _plan_of_run(location, record)
    if (location / MANIFEST).is_file() and (manifest := read_manifest(location)).parts_layout:
        return _parts_of_export(location, manifest, manifest.parts_layout)
    plan = location / plans.PLAN if location.is_dir() else location
    if not plan.is_file():
        raise InputError(
            f"there is no engine at '{location}'.", "give a run folder, an exported folder or a plan file."
        )
    if plan.name == plans.PLAN and (plan.parent / MANIFEST).exists():
        manifest = read_manifest(plan.parent)
        loading = manifest.runtime
        sha256 = manifest.files.get(plans.UNCROWDED_PLAN)
        return LocatedPlan(
            plan,
            loading.sha256,
            loading.backend,
            loading,
            folder=plan.parent,
            padding=manifest.padding,
            uncrowded=plans.PlanFile(plan.parent / plans.UNCROWDED_PLAN, sha256) if sha256 else None,
        )
    if plan.name == plans.PLAN and (entry := entries.read_entry(plan.parent)):
        return LocatedPlan(plan, entry.manifest["files"][plan.name]["sha256"], entry.data["recipe"]["backend"])
    return LocatedPlan(plan)


def _parts_of_export(folder: Path, manifest: ExportManifest, layout: PartsLayout) -> LocatedParts:
    """Returns an export's parts. Plans are checked as they are opened, and the other files that it reads here."""
    located = {
        name: LocatedPlan(folder / loading.plan, loading.sha256, loading.backend, loading, folder, part.padding)
        for name, part in manifest.parts.items()
        if (loading := part.runtime)
    }
    unread = {folder / "infer.py", *(plan.plan for plan in located.values())}
    for path, sha256 in ((folder / name, sha256) for name, sha256 in manifest.files.items()):
        if path not in unread and not (path.is_file() and files.sha256_of(path) == sha256):
            raise InputError(f"'{path}' was altered or removed since the export.", "copy or export it again.")
    return LocatedParts(
        layout,
        plans=located,
        graphs={name: folder / part.graph for name, part in manifest.parts.items() if part.graph},
        processor=folder / manifest.processor if manifest.processor else None,
    )


def _plan_of_run(folder: Path, record: RunRecord) -> LocatedPlan:
    plan, built = engine_of(folder, record), record.build.facts
    second = built.uncrowded if built and built.uncrowded and (folder / built.uncrowded.engine).is_file() else None
    return LocatedPlan(
        plan,
        built.engine_sha256 if built else None,
        record.environment.backend,
        record.runtime,
        folder=folder,
        padding=record.parse.facts.padding if record.parse.facts else None,
        uncrowded=plans.PlanFile(folder / second.engine, second.engine_sha256) if second else None,
    )


def _parts_of_run(folder: Path, record: RunRecord, layout: PartsLayout) -> LocatedParts:
    check_built(folder, record)
    steps = layout.chain.steps if layout.chain else ()
    on_cpu = {step.part for step in steps if step.runtime == "onnxruntime"}
    with_graph = on_cpu | {step.part for step in steps if step.cpu_graph}
    processor = record.parse.facts and record.parse.facts.processor
    return LocatedParts(
        layout,
        plans={name: _plan_of_run(folder, part) for name, part in record.parts.items() if name not in on_cpu},
        graphs={name: _graph_of_run(folder, name, part) for name, part in record.parts.items() if name in with_graph},
        processor=Path(processor.folder) if processor else None,
    )


def _graph_of_run(folder: Path, name: str, part: RunRecord) -> Path:
    """Returns the ONNX file of a part, once it is seen to be the one that was verified."""
    parsed = part.parse.facts
    assert parsed
    path = folder / parsed.source
    weights = {path.parent / file: sha256 for file, sha256 in (parsed.weights_sha256 or {}).items()}
    for file, sha256 in ({path: parsed.sha256} | weights).items():
        if not file.is_file() or files.sha256_of(file) != sha256:
            raise InputError(
                f"'{file}' was changed or removed since it was verified as part '{name}'.", "run the pipeline again."
            )
    return path
