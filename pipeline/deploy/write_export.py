"""Writes a run's plans and its manifest in one of three layouts: plain, Triton's or Ultralytics'."""

from __future__ import annotations

import shutil
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from pipeline.cache import plans
from pipeline.core import files
from pipeline.core.errors import InputError
from pipeline.core.overrides import Values
from pipeline.core.record.export import ExportFacts
from pipeline.core.record.export_manifest import (
    CACHE,
    MANIFEST,
    PROCESSOR,
    ExportManifest,
    altered_files,
    write_manifest,
)
from pipeline.core.record.run import RunRecord
from pipeline.core.record.stored import check_built
from pipeline.deploy import (
    budget_checks,
    consumers,
    describe_export,
    describe_parts,
    export_folder,
    moved_files,
    run_files,
    scripts,
    task_facts,
    triton,
    ultralytics,
)
from pipeline.deploy.export_candidate import ExportCandidate


@dataclass(frozen=True)
class _Run:
    folder: Path
    record: RunRecord
    plan: Path
    candidate: ExportCandidate


def write(run_folder: Path, record: RunRecord, target: Path, layout: str, made_from: Values | None = None) -> list[str]:
    """Writes the export, whole or not at all, in the place of any earlier one. Returns warnings."""
    budget_checks.refuse_if_over(record)
    if record.export and record.export.facts and record.export.facts.was == "current":
        return _copy_current(run_folder, record.export.facts, target, layout)
    warnings: list[str] = []
    if record.layout:
        manifest = _write_parts(run_folder, record, target, layout, made_from)
    else:
        manifest, warnings = _write_engine(run_folder, record, target, layout, made_from)
    if manifest.verified.status != "passed":
        warnings.append(
            f"the exported {describe_export.noun(record)} is unverified: {record.verify.reason}. Before you "
            f"deploy it, run the command that built it again on a GPU host, with engine= set to the folder "
            f"'{target.name}'."
        )
    return warnings


def _write_engine(
    run_folder: Path, record: RunRecord, target: Path, layout: str, made_from: Values | None
) -> tuple[ExportManifest, list[str]]:
    plan, plugins = run_files.find_plan(run_folder, record), run_files.find_plugins(run_folder, record)
    facts = task_facts.collect(record, run_folder)
    manifest = replace(describe_export.manifest_of(record, plan, facts), layout=layout, made_from=made_from)
    run = _Run(run_folder, record, plan, consumers.built_candidate(record, manifest, plugins))
    consumers.check_backend(layout, run.candidate.backend)
    with export_folder.replacing(target) as staged:
        manifest, warnings = _LAYOUTS[layout](staged, target.name, run, manifest)
        run_files.copy_into(staged, {plugin.name: plugin for plugin in plugins})
        _finish(staged, manifest, _shared_files(run_folder, record, facts))
    return manifest, warnings


def _write_parts(
    run_folder: Path, record: RunRecord, target: Path, layout: str, made_from: Values | None
) -> ExportManifest:
    assert record.layout
    consumers.check_takes_parts(layout)
    if supplied := record.config.get("engine"):
        raise InputError(f"this run only checked the export '{supplied}'.", "copy that folder instead.")
    if record.verify.status == "failed":
        raise describe_export.failed_verification(record)
    check_built(run_folder, record)
    facts = task_facts.collect(record, run_folder)
    manifest, sources = describe_parts.describe(run_folder, record, facts)
    with export_folder.replacing(target) as staged:
        files.write_text(staged / "infer.py", scripts.source("chain" if record.layout.chain else "generation"))
        for part in record.parts.values():
            run_files.copy_runtime_caches(run_folder, part, staged)
        _finish(staged, replace(manifest, made_from=made_from), sources | _shared_files(run_folder, record, facts))
    return manifest


def _shared_files(run_folder: Path, record: RunRecord, facts: task_facts.TaskFacts) -> dict[str, Path]:
    """Lists the processor's files, and the rest of a model that was cut, by their names in the export."""
    sources = {f"{PROCESSOR}/{file.name}": file for file in facts.processor.files} if facts.processor else {}
    if record.parse.facts and (remainder := record.parse.facts.remainder):
        sources |= {file.name: file for file in run_folder.glob(f"{remainder}*")}  # with its weights
    return sources


def _finish(staged: Path, manifest: ExportManifest, sources: dict[str, Path]) -> None:
    """Copies the remaining files, and writes the manifest with the checksum of each file."""
    run_files.copy_into(staged, sources)
    listed = sorted(path.relative_to(staged) for path in staged.rglob("*") if path.is_file())
    # Runtime caches are left out of the list, since running the engine may replace them.
    sums = {name.as_posix(): files.sha256_of(staged / name) for name in listed if name.parts[0] != CACHE}
    write_manifest(staged, files.plain(replace(manifest, files=sums)))


def _copy_current(run_folder: Path, facts: ExportFacts, target: Path, layout: str) -> list[str]:
    """Copies the export that a job found to be current, since that job has no other engine."""
    source = moved_files.find_moved_file(facts.folder, run_folder)
    manifest = source and export_folder.read_if_export(source)
    if not (source and manifest) or manifest.figures != facts.figures or altered_files(source, manifest):
        raise InputError(
            f"this run built nothing, and the export '{facts.folder}' that it found has since changed.",
            "run the pipeline again.",
        )
    if layout != manifest.layout or (layout == "triton" and target.name != source.name):
        raise InputError(
            f"this run built nothing, since '{source}' was current, so that is all that it can export.",
            "run the pipeline again with export.to=null.",
        )
    with export_folder.replacing(target) as staged:
        caches = (path.relative_to(source).as_posix() for path in source.glob(f"{CACHE}/*/*/*"))
        run_files.copy_into(staged, {name: source / name for name in (MANIFEST, *manifest.files, *caches)})
    return []


def _source_model(run: _Run) -> Path:
    parsed = run.candidate.source
    if (path := moved_files.find_moved_file(parsed.source, run.folder, parsed.sha256)) is None:
        raise InputError(
            f"this format needs '{parsed.source}', which is gone or has changed since the run.",
            "run the pipeline again.",
        )
    return path


def _built_graph(run: _Run) -> Path:
    """Finds the graph that the engine was built from, or else the source model, which is the nearest to it."""
    recorded = run.record.build.facts and run.record.build.facts.onnx
    return (recorded and moved_files.find_moved_file(recorded, run.folder)) or _source_model(run)


def _add_script_and_caches(folder: Path, run: _Run) -> None:
    files.write_text(folder / "infer.py", scripts.source(None))
    run_files.copy_runtime_caches(run.folder, run.record, folder)


def _plain(folder: Path, name: str, run: _Run, manifest: ExportManifest) -> tuple[ExportManifest, list[str]]:
    shutil.copyfile(run.plan, folder / plans.PLAN)
    second = run.record.build.facts and run.record.build.facts.uncrowded
    if second and (plan := moved_files.find_moved_file(second.engine, run.folder, second.engine_sha256)):
        shutil.copyfile(plan, folder / plans.UNCROWDED_PLAN)
    _add_script_and_caches(folder, run)
    return manifest, []


def _triton(folder: Path, name: str, run: _Run, manifest: ExportManifest) -> tuple[ExportManifest, list[str]]:
    candidate = run.candidate
    triton.check(candidate)
    if triton.may_alias(candidate.source.opset):
        triton.check_aliasing(_built_graph(run))
    batching = triton.batching(candidate, manifest.verified)
    config = triton.config(name, candidate, max_batch_size=batching.max_batch_size, instances=manifest.runtime.streams)
    files.write_text(folder / "config.pbtxt", config)
    (folder / "1").mkdir()
    shutil.copyfile(run.plan, folder / "1" / "model.plan")
    needed = triton.arguments(name, manifest.runtime.plugins, version_compatible=candidate.version_compatible)
    warnings = [f"start Triton with {' '.join(needed)}, or it cannot load this engine."] if needed else []
    if batching.why_off:
        warnings.append(f"Triton will run each request on its own, because {batching.why_off}.")
    runs_on = replace(manifest.runs_on, triton_arguments=needed)
    return replace(manifest, runs_on=runs_on, runtime=replace(manifest.runtime, plan="1/model.plan")), warnings


def _ultralytics(folder: Path, name: str, run: _Run, manifest: ExportManifest) -> tuple[ExportManifest, list[str]]:
    metadata = ultralytics.source_metadata(_source_model(run))
    ultralytics.check(run.candidate, metadata)
    header, file_name = ultralytics.header(run.candidate, metadata), f"{files.slug(manifest.model, 100)}.engine"
    with (folder / file_name).open("wb") as file, run.plan.open("rb") as plan:
        file.write(header)
        shutil.copyfileobj(plan, file)
    _add_script_and_caches(folder, run)
    runtime = replace(manifest.runtime, plan=file_name, plan_offset=len(header))
    return replace(manifest, runtime=runtime), []


_LAYOUTS = {"plain": _plain, "triton": _triton, "ultralytics": _ultralytics}
