"""Runs the build stage: prepares the graph, then takes its engine from the store or has TensorRT make it."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import asdict, replace

from pipeline.build import calibration, engine_cache, prepared_graph, uncrowded_engine
from pipeline.build.calibration import CalibrationRanges
from pipeline.build.component import Component
from pipeline.build.engine_cache import EngineSpec
from pipeline.build.graph_spec import GraphSpec, effective_precision
from pipeline.cache import plans, timing_caches
from pipeline.cache.plans import PlanFile
from pipeline.config.builder import BuilderSettings
from pipeline.config.settings import Settings
from pipeline.core import files
from pipeline.core.errors import BuildError, GraphRefusedError, InputError, UnbuildableError
from pipeline.core.record.build import BuildFacts, BuiltOn, UncrowdedEngine
from pipeline.core.record.stage_result import StageResult, failed
from pipeline.core.record.step import NOT_SELECTED, Skip, Step
from pipeline.core.signature import shapes
from pipeline.core.signature.shapes import Profile
from pipeline.job_context import JobContext
from pipeline.sources import pixel_inputs, supplied_engine
from pipeline.sources.known_faults import FaultPolicy
from pipeline.sources.source_model import RewrittenModel, SourceModel
from pipeline.trt import plan_file, targets
from pipeline.trt.environment import Host


@dataclass(frozen=True)
class BuildResult(StageResult[BuildFacts]):
    """Holds the build's record, and the engine with what it was made from."""

    engine_spec: EngineSpec | None = None  # None for a plan from another tool
    plan: PlanFile | None = None
    cannot_run: Skip | None = None  # why this host cannot run the engine
    ranges: CalibrationRanges | None = None  # if the build quantized the graph

    @property
    def graph(self) -> prepared_graph.PreparedGraph | None:
        """Returns the graph that TensorRT was given."""
        return self.engine_spec.graph if self.engine_spec else None


def build_engine(component: Component, settings: Settings, context: JobContext) -> BuildResult:
    """Returns the engine of one component. If TensorRT cannot build it, the error is in the result."""
    if settings.engine:
        return _supplied(settings.engine, settings.precision, context)
    if set(settings.stages) == {"parse"}:
        return BuildResult(Skip(NOT_SELECTED).step(), cannot_run=Skip(NOT_SELECTED))
    host, source, precision = context.host, component.source, settings.precision
    options, unused = targets.honoured(settings.builder, host, effective_precision(source, precision, settings.casting))
    rewritten = RewrittenModel(source, settings.tuning.rewrites, settings.tuning.forms)
    hold_out = component.range_inputs.held_out
    ranges = calibration.get_or_create(rewritten, precision, settings.calibration, context, hold_out=hold_out)
    weight_data = calibration.data_for_weights(settings, context, hold_out=hold_out)
    faults = FaultPolicy.of(host.backend, settings.lowering, precision)
    graph_spec = GraphSpec.of(component, settings, ranges, faults, weight_data)
    graph = prepared_graph.get_or_create(graph_spec, context, unread="verify" not in settings.stages)
    costs = prepared_graph.costs(graph, source.opt, context)
    for note in (*unused, *_back_end_notes(settings, context)):
        context.note(note)
    if shortfall := graph_spec.shortfall(costs.shares):
        context.warn(shortfall)
    facts = BuildFacts(
        precision,
        onnx=str(graph.path),
        engine=None,
        reused=False,
        inputs=graph.info.inputs,
        outputs=graph.info.outputs,
        flops=costs.flops,
        multiply_adds=costs.shares,
        **asdict(graph.conversion),
    )
    profiles = _profiles(source, settings.builder)
    spec = EngineSpec(graph, options, profiles, settings.workspace, precision=precision, strict=settings.cache.strict)
    saved = {"costs.json": files.as_json(costs, compact=True)}
    saved |= {calibration.FILE: files.as_json(ranges)} if ranges else {}
    may_build = "build" in settings.stages
    built = _engine(spec, facts, context, may_build=may_build)
    if built.plan and settings.model.postprocess.uncrowded_engine:
        built = _with_uncrowded(built, uncrowded_engine.get_or_create(spec, context, may_build=may_build))
    return dataclasses.replace(built, ranges=ranges, files=saved)


def _with_uncrowded(built: BuildResult, second: tuple[PlanFile, UncrowdedEngine] | None) -> BuildResult:
    if second is None:
        return built
    assert built.plan and built.step.facts
    plan, described = second
    described = replace(described, engine_bytes=plan.path.stat().st_size)
    step = replace(built.step, facts=replace(built.step.facts, uncrowded=described))
    return dataclasses.replace(built, step=step, plan=dataclasses.replace(built.plan, uncrowded=plan))


def _supplied(location: Path, precision: str, context: JobContext) -> BuildResult:
    """Takes the plan that `engine=` names in place of a build."""
    plan_file.check(path := supplied_engine.plan_of(location, context.store))
    plan, no_gpu = PlanFile(path, files.sha256_of(path)), context.host.no_gpu
    facts = BuildFacts(precision, None, str(path), False, engine_bytes=path.stat().st_size, engine_sha256=plan.sha256)
    cannot_run = Skip(no_gpu, wants_gpu=True) if no_gpu else None
    built = BuildResult(Skip("engine= supplied the plan").step(facts), None, plan, cannot_run)
    if second := supplied_engine.uncrowded_plan_of(path):
        return _with_uncrowded(built, (second, UncrowdedEngine(None, str(second.path), second.sha256)))
    return built


def _profiles(source: SourceModel, options: BuilderSettings) -> tuple[Profile, ...]:
    """Lists the engine's profiles. The user's come first, so that they keep their numbers."""
    added = shapes.missing_opt_profiles(source.profiles) if options.opt_profile else []
    return tuple(pixel_inputs.engine_profile(source, profile) for profile in (*source.profiles, *added))


def _engine(spec: EngineSpec, facts: BuildFacts, context: JobContext, *, may_build: bool) -> BuildResult:
    host = context.host
    if host.gpu is None and (problem := _needs_gpu(host, facts)):
        skip = Skip(f"{problem} with {host.no_gpu}", wants_gpu=True)
        return BuildResult(skip.step(facts), spec, cannot_run=skip)
    try:
        lookup = engine_cache.get_or_create(spec, context, may_build=may_build)
    except (BuildError, GraphRefusedError) as error:
        return BuildResult(failed(error, facts), spec, error=error)
    if lookup.known_failure is not None:
        fix = "set neither verify.repair_trials nor verify.repair_budget_s to 0."
        known_error = UnbuildableError(lookup.known_failure, fix)
        return BuildResult(failed(known_error, facts), spec, error=known_error)
    problem = targets.cannot_run(spec.options, host)
    cannot_run = Skip(problem, wants_gpu=True) if problem else None
    if (entry := lookup.entry) is None:
        reason = f"build is {NOT_SELECTED}, and the store lacks this engine ({lookup.miss})"
        if host.gpu:
            raise InputError(f"there is no engine to run: {reason}.", "add build to stages=, or check engines_dir=.")
        return BuildResult(Skip(reason).step(facts), spec, cannot_run=cannot_run)
    stored, metadata = entry.manifest["files"][plans.PLAN], msgspec.convert(entry.data, plans.EngineMetadata)
    plan = PlanFile(entry.folder / plans.PLAN, stored["sha256"], entry)
    facts = replace(
        facts,
        engine=str(plan.path),
        reused=lookup.miss is None,
        engine_bytes=stored["size"],
        engine_sha256=plan.sha256,
        built_on=BuiltOn(entry.manifest["host"], entry.manifest["os"], entry.manifest["created"]),
        build_s=metadata.build_s,
        recipe=metadata.recipe,
        profiles=spec.profiles,
        rewrites=spec.graph.rewrites,
        forms=spec.graph.spec.base.forms or None,
        warnings=metadata.warnings,
        miss=lookup.miss,
        timing_cache=lookup.timing_cache,
    )
    return BuildResult(Step("passed", facts) if may_build else Skip(NOT_SELECTED).step(facts), spec, plan, cannot_run)


def _needs_gpu(host: Host, facts: BuildFacts) -> str | None:
    """Says what this back end cannot do without a GPU, if the build needs that."""
    if not host.can.builds_without_gpu:
        return f"{host.can.title} cannot build"
    release = tuple(int(part) for part in host.backend.version.split(".") if part.isdigit())
    if {"int4", "int8"} & set(facts.weights or ()) and release < host.can.quantized_weights_without_gpu_from:
        return f"{host.can.title} {host.backend.version} cannot build quantized weights"
    return None


def _back_end_notes(settings: Settings, context: JobContext) -> list[str]:
    can, location, notes = context.host.can, context.caches, []
    if settings.cache.strict and not can.uses_timing_cache:
        notes.append(f"cache.strict has no effect on {can.title}, which times nothing while it builds.")
    elif settings.cache.strict and settings.builder.optimization_level == 0:
        notes.append("cache.strict has no effect at optimization level 0, which uses no timing cache.")
    if location and not can.uses_timing_cache and timing_caches.is_file(location):
        notes.append(
            f"a timing cache has no effect on {can.title}, so '{location}' is not touched. "
            f"Runtime caches, which do its job there, go in '{timing_caches.folder_of(location).root}'."
        )
    return notes
