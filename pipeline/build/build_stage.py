"""Runs the build stage: prepares the graph, then takes its engine from the store or has TensorRT make it."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import asdict, replace

from pipeline.build import calibration, engine_cache, prepared_graph
from pipeline.build.engine_cache import EngineSpec
from pipeline.build.graph_spec import GraphSpec, effective_precision
from pipeline.cache import plans, timing_caches
from pipeline.cache.plans import PlanFile
from pipeline.config.builder import BuilderSettings
from pipeline.config.lowering import LoweringSettings
from pipeline.config.precision import CalibrationSettings, CastingSettings
from pipeline.config.settings import Settings
from pipeline.core import files
from pipeline.core.errors import BuildError, GraphRefusedError, InputError
from pipeline.core.record.build import BuildFacts, BuiltOn
from pipeline.core.record.stage_result import StageResult, failed
from pipeline.core.record.step import NOT_SELECTED, Skip, Step
from pipeline.core.signature import shapes
from pipeline.core.signature.shapes import Profile
from pipeline.job_context import JobContext
from pipeline.sources import pixel_inputs, supplied_engine
from pipeline.sources.known_faults import FaultPolicy
from pipeline.sources.samples import Samples
from pipeline.sources.source_model import RewrittenModel
from pipeline.trt import plan_file, targets


@dataclass(frozen=True)
class BuildSpec:
    base: RewrittenModel
    samples: Samples
    precision: str
    casting: CastingSettings
    calibration: CalibrationSettings
    builder: BuilderSettings
    workspace_bytes: int | None
    strict: bool
    engine: Path | None
    stages: tuple[str, ...]
    lowering: LoweringSettings

    @staticmethod
    def of(settings: Settings, samples: Samples) -> BuildSpec:
        base = RewrittenModel(samples.source, settings.tuning.rewrites)
        types = (settings.precision, settings.casting, settings.calibration)
        builder = (settings.builder, settings.workspace, settings.cache.strict)
        return BuildSpec(base, samples, *types, *builder, settings.engine, settings.stages, settings.lowering)

    @property
    def effective_precision(self) -> str:
        return effective_precision(self.base.source, self.precision, self.casting)


@dataclass(frozen=True)
class BuildResult(StageResult[BuildFacts]):
    order: EngineSpec | None = None  # None for a plan from another tool
    plan: PlanFile | None = None
    cannot_run: Skip | None = None

    @property
    def graph(self) -> prepared_graph.PreparedGraph | None:
        return self.order.graph if self.order else None


def run(spec: BuildSpec, context: JobContext) -> BuildResult:
    host = context.host
    if spec.engine:
        plan_file.check(path := supplied_engine.plan_of(spec.engine, context.store))
        plan = PlanFile(path, files.sha256_of(path))
        facts = BuildFacts(spec.precision, None, str(plan.path), False)
        facts = replace(facts, engine_bytes=plan.path.stat().st_size, engine_sha256=plan.sha256)
        no_gpu = Skip(host.no_gpu, wants_gpu=True) if host.no_gpu else None
        return BuildResult(Skip("engine= supplied the plan").step(facts), None, plan, no_gpu)
    if set(spec.stages) == {"parse"}:
        return BuildResult(Skip(NOT_SELECTED).step(), cannot_run=Skip(NOT_SELECTED))
    options, unused = targets.honoured(spec.builder, host, spec.effective_precision)
    calibrated = calibration.get_or_create(
        spec.base, spec.precision, spec.calibration, context, hold_out=spec.samples.held_out
    )
    graph_spec = GraphSpec.of(spec.base, spec.precision, spec.casting, spec.samples, calibrated)
    graph_spec = dataclasses.replace(graph_spec, faults=FaultPolicy.of(host.backend, spec.lowering, spec.precision))
    prepared = prepared_graph.get_or_create(graph_spec, context, unread="verify" not in spec.stages)
    costs = prepared_graph.costs(prepared, spec.base.source.opt, context)
    for note in (*unused, *_back_end_notes(spec, context)):
        context.note(note)
    if shortfall := graph_spec.shortfall(costs.shares):
        context.warn(shortfall)
    facts = BuildFacts(
        spec.precision, str(prepared.path), None, False, prepared.prepared.inputs, prepared.prepared.outputs
    )
    facts = replace(facts, flops=costs.flops, multiply_adds=costs.shares, **asdict(prepared.prepared.conversion))
    order = EngineSpec(prepared, options, _profiles(spec), spec.workspace_bytes, spec.precision, spec.strict)
    saved = {"costs.json": files.as_json(costs, compact=True)}
    saved |= {calibration.FILE: files.as_json(calibrated)} if calibrated else {}
    return dataclasses.replace(_engine(order, facts, "build" in spec.stages, context), files=saved)


def _profiles(spec: BuildSpec) -> tuple[Profile, ...]:
    """List the engine's profiles. The user's come first, so that they keep their numbers."""
    source = spec.base.source
    added = shapes.missing_opt_profiles(source.profiles) if spec.builder.opt_profile else []
    return tuple(pixel_inputs.engine_profile(source, profile) for profile in (*source.profiles, *added))


def _engine(order: EngineSpec, facts: BuildFacts, may_build: bool, context: JobContext) -> BuildResult:
    host = context.host
    if host.gpu is None and not host.can.builds_without_gpu:
        skip = Skip(f"{host.can.title} cannot build with {host.no_gpu}", wants_gpu=True)
        return BuildResult(skip.step(facts), order, cannot_run=skip)
    try:
        lookup = engine_cache.get_or_create(order, context, may_build=may_build)
    except (BuildError, GraphRefusedError) as error:
        return BuildResult(failed(error, facts), order, error=error)
    problem = targets.cannot_run(order.options, host)
    cannot_run = Skip(problem, wants_gpu=True) if problem else None
    if (entry := lookup.entry) is None:
        reason = f"build is {NOT_SELECTED}, and the store lacks this engine ({lookup.miss})"
        if host.gpu:
            raise InputError(f"there is no engine to run: {reason}.", "add build to stages=, or check engines_dir=.")
        return BuildResult(Skip(reason).step(facts), order, cannot_run=cannot_run)
    stored, made = entry.manifest["files"][plans.PLAN], lookup.made
    plan = PlanFile(entry.folder / plans.PLAN, stored["sha256"], entry)
    facts = replace(
        facts,
        engine=str(plan.path),
        reused=lookup.miss is None,
        engine_bytes=stored["size"],
        engine_sha256=plan.sha256,
        built_on=BuiltOn(entry.manifest["host"], entry.manifest["os"], entry.manifest["created"]),
        build_s=made.build_s,
        recipe=made.recipe,
        profiles=order.profiles,
        rewrites=order.graph.spec.base.rewrites,
        warnings=made.warnings,
        miss=lookup.miss,
        timing_cache=lookup.timing_cache,
    )
    return BuildResult(Step("passed", facts) if may_build else Skip(NOT_SELECTED).step(facts), order, plan, cannot_run)


def _back_end_notes(spec: BuildSpec, context: JobContext) -> list[str]:
    can, location, notes = context.host.can, context.caches, []
    if spec.strict and not can.uses_timing_cache:
        notes.append(f"cache.strict has no effect on {can.title}, which times nothing while it builds.")
    elif spec.strict and spec.builder.optimization_level == 0:
        notes.append("cache.strict has no effect at optimization level 0, which uses no timing cache.")
    if location and not can.uses_timing_cache and timing_caches.is_file(location):
        notes.append(
            f"a timing cache has no effect on {can.title}, so '{location}' is not touched. "
            f"Runtime caches, which do its job there, go in '{timing_caches.folder_of(location).root}'."
        )
    return notes
