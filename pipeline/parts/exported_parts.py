"""Takes the parts of the export that `engine=` names in place of building them."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from pipeline.build.build_stage import BuildResult
from pipeline.cache.plans import PlanFile
from pipeline.config import options
from pipeline.config.lowering import LoweringSettings
from pipeline.config.settings import Settings
from pipeline.core.errors import InputError
from pipeline.core.record.build import BuildFacts
from pipeline.core.record.export_manifest import ExportManifest, ExportPart, read_manifest
from pipeline.core.record.parts import ChainLayout
from pipeline.core.record.run import RunRecord, RuntimeOptions
from pipeline.core.record.stage_result import StageResult
from pipeline.core.record.step import Skip
from pipeline.deploy import verify_export
from pipeline.job_context import JobContext
from pipeline.parts import chain_model, cpu_parts, kinds, part_files
from pipeline.parts.chain_model import ChainModel
from pipeline.parts.multipart_model import BuiltPart, BuiltParts, MultipartModel, Part
from pipeline.report.run_recorder import PENDING

SUPPLIED = Skip("engine= supplied the parts")
_OWN_NOISE = "an engine of engine= draws its own noise, which the reference cannot share; verify without engine="


@dataclass(frozen=True)
class ExportedParts:
    """Holds an export of a model in several parts, and the source model that it is to be compared with."""

    folder: Path
    manifest: ExportManifest
    model: MultipartModel

    def cannot_check(self, settings: Settings, context: JobContext) -> Skip | None:
        """Says why the engines can be timed but not verified: one of them draws noise."""
        if not (isinstance(self.model, ChainModel) and self.model.whole.samples.source.info.draws_noise):
            return None
        from pipeline.graph import noise
        from pipeline.graph.files.normalize import load_normalized

        on_cpu = [part.graph for part in self.manifest.parts.values() if part.graph and not part.runtime]
        is_drawn_on_cpu = any(noise.draws_noise(load_normalized(self.folder / graph)) for graph in on_cpu)
        noisy = [name for name, file in part_files.fetch(settings.model, context).items() if file.info.draws_noise]
        is_in_an_engine = any(part.runtime for name, part in self.manifest.parts.items() if name in noisy)
        return None if is_drawn_on_cpu and not is_in_an_engine else Skip(_OWN_NOISE)

    def built(self, settings: Settings, cannot_run: Skip | None) -> BuiltParts:
        """Returns the export's files as built parts. A `precision` other than the export's sets their limits."""
        is_asked = settings.precision != verify_export.precision_of(self.manifest)
        pieces = {piece.name: piece for piece in self.model.pieces} if isinstance(self.model, ChainModel) else {}
        built = {}
        for name, exported in self.manifest.parts.items():
            part = pieces.get(name) or self._part(name, exported)
            built[name] = BuiltPart(part)
            if exported.runtime:
                plan = PlanFile(self.folder / exported.runtime.plan, exported.runtime.sha256)
                build = BuildResult(SUPPLIED.step(), plan=plan, cannot_run=cannot_run)
                precision = settings.precision if is_asked else exported.effective_precision
                built[name] = BuiltPart(part, build=build, effective_precision=precision)
        return built

    def build_step(self) -> StageResult[BuildFacts]:
        """Returns the whole model's build stage, which has nothing to do."""
        plans = [self.folder / part.runtime.plan for part in self.manifest.parts.values() if part.runtime]
        size_bytes = sum(plan.stat().st_size for plan in plans)
        facts = BuildFacts(self.manifest.settings["precision"], None, None, reused=True, engine_bytes=size_bytes)
        return StageResult(SUPPLIED.step(facts))

    def _part(self, name: str, exported: ExportPart) -> Part:
        return Part(name, self.folder / (exported.graph or ""), "tensorrt" if exported.runtime else "onnxruntime")

    def records(self, whole: RunRecord, context: JobContext) -> dict[str, RunRecord]:
        """Returns a record for each part, which names its files in the export."""
        records = {}
        for name, exported in self.manifest.parts.items():
            record = replace(whole, config={}, notes=(), status="passed", parse=PENDING, layout=None, parts={})
            if exported.graph:
                record = cpu_parts.record_of(self._part(name, exported), whole, context)
            records[name] = self._with_engine(record, exported) if exported.runtime else record
        return records

    def _with_engine(self, record: RunRecord, exported: ExportPart) -> RunRecord:
        runtime = exported.runtime
        assert runtime
        plan = self.folder / runtime.plan
        facts = BuildFacts(
            exported.settings["precision"],
            onnx=None,
            engine=str(plan),
            reused=True,
            engine_bytes=plan.stat().st_size,
            engine_sha256=runtime.sha256,
        )
        plugins = tuple(str(self.folder / name) for name in runtime.plugins)
        loading = RuntimeOptions(str(self.folder / str(runtime.cache)), plugins, runtime.cuda_graphs, runtime.streams)
        skipped = SUPPLIED.step
        return replace(record, build=skipped(facts), verify=skipped(), benchmark=skipped(), runtime=loading)


def parse(settings: Settings, context: JobContext) -> ExportedParts | None:
    """Reads the source model of the export that `engine=` names, or returns None unless that is in several parts."""
    folder = verify_export.export_of(settings.engine)
    if folder is None or (layout := (manifest := read_manifest(folder)).parts_layout) is None:
        return None
    if settings.export.to and settings.export.to.resolve() != folder.resolve():
        raise InputError(
            f"'{folder}' is a model in several parts, which is not exported a second time.",
            "leave out export.to: the verdict is written into that folder, which you can then copy.",
        )
    source = dataclasses.replace(settings, engine=None)
    model = _chain(layout.chain, manifest, source, context) if layout.chain else kinds.parse(source, context)
    if model:
        verify_export.check_source(settings, model.facts)
    if model is None or _structure(model) != (layout.generation or (layout.chain and layout.chain.steps)):
        raise InputError(
            f"these settings do not give the parts that '{folder}' has.",
            "give the model, its generation settings and its verify.data as the command that built it did.",
        )
    return ExportedParts(folder, manifest, model)


def _structure(model: MultipartModel) -> object:
    return model.layout.chain.steps if model.layout.chain else model.layout.generation


def _chain(layout: ChainLayout, manifest: ExportManifest, settings: Settings, context: JobContext) -> ChainModel:
    """Returns the exported chain with the whole model to compare it with."""
    from pipeline.parts import fallback, named_chain
    from pipeline.parts.divided_model import DividedModel

    carried = {
        key.removeprefix("lowering."): value for key, value in manifest.config.items() if key.startswith("lowering.")
    }
    settings = dataclasses.replace(settings, lowering=options.read(LoweringSettings, carried))
    named, runtimes = None, {step.part: step.runtime for step in layout.steps}
    if files := part_files.fetch(settings.model, context):
        if not (settings.shapes or settings.model.profiles):  # the parts' own profiles need not be given again
            settings = dataclasses.replace(
                settings, model=dataclasses.replace(settings.model, profiles=manifest.profiles)
            )
        for name in files.keys() & runtimes.keys():
            as_exported = dataclasses.replace(files[name].settings, runtime=runtimes[name])
            files[name] = dataclasses.replace(files[name], settings=as_exported)
        named = named_chain.parse(files, settings, context)
    if layout.has_near_ties:  # its check reads the steps' own graphs, which an export does not have for an engine
        return fallback.as_exported(layout, named, settings, context)
    whole = named.whole if named else chain_model.parse_whole(settings, context)
    return (DividedModel if layout.refused else ChainModel)(settings, whole, layout, pieces=())
