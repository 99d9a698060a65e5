"""Checks the prepared graph, then the engine, against the user's own file on onnxruntime.

Importing this loads numpy, so it is imported only for a run that verifies.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from pipeline.build.build_stage import BuildResult
from pipeline.build.engine_cache import EngineSpec
from pipeline.build.graph_spec import effective_precision
from pipeline.build.prepared_graph import PreparedGraph
from pipeline.cache.plans import PlanFile
from pipeline.config.settings import Settings
from pipeline.core.errors import BuildError, VerificationError
from pipeline.core.process import in_background
from pipeline.core.record.stage_result import StageResult, failed
from pipeline.core.record.step import Skip, Step
from pipeline.core.record.verify import MORE_EVIDENCE, CaseFacts, Check, Limits, VerifyFacts
from pipeline.graph.execution.synthetic import Arrays
from pipeline.job_context import JobContext
from pipeline.sources import pixel_inputs
from pipeline.sources.samples import Samples
from pipeline.verify import noise_twin, pictures, reference, verdict
from pipeline.verify.metrics import describe
from pipeline.verify.metrics.tensor_errors import Tolerance
from pipeline.verify.verdict import Comparator, TaskConfig
from pipeline.verify.verdict_rules import ByProfile

WIDER_CALIBRATION = "calibrate on images that span the pixel range, or give the real inputs as verify.data="
_OWN_NOISE = "the plan of engine= draws its own noise, which the reference cannot share; verify without engine="
_WIDER = {"int4": "fp16", "int8": "fp16", "fp8": "fp16", "bf16": "tf32", "fp16": "tf32", "tf32": "fp32"}


@dataclass(frozen=True)
class VerifySpec:
    """Holds what the verify stage needs."""

    samples: Samples
    tolerance: Tolerance
    at_tf32: Tolerance | None  # for an fp32 engine: the limits that precision=tf32 would have
    wider_precision: str | None  # one that would make this model's arithmetic more exact
    quantized_here: bool  # the pipeline chose the scales, so nobody else has checked what they cost
    task: TaskConfig
    mixing_fails: bool  # whether samples that affect each other are a failure, or a warning
    graph: PreparedGraph | None
    plan: PlanFile | None
    cannot_run: Skip | None
    engine_spec: EngineSpec | None = None  # None for a plan from another tool

    @staticmethod
    def of(settings: Settings, samples: Samples, built: BuildResult) -> VerifySpec:
        """Returns the spec that the settings ask for."""
        verify, source = settings.verify, samples.source
        precision = effective_precision(source, settings.precision, settings.casting)
        wider = _WIDER.get(precision)
        return VerifySpec(
            samples=samples,
            tolerance=verdict.tolerance_for(verify, precision),
            at_tf32=verdict.tolerance_for(verify, "tf32") if precision == "fp32" else None,
            # A file's own fp16 or Q/DQ nodes round in any precision.
            wider_precision=wider if wider and effective_precision(source, wider, settings.casting) == wider else None,
            quantized_here=built.ranges is not None or bool(built.graph and built.graph.conversion.quantized),
            task=TaskConfig.of(verify),
            mixing_fails=verify.batch_check == "fail" or (verify.batch_check == "auto" and bool(settings.batch)),
            graph=built.graph,
            plan=built.plan,
            cannot_run=built.cannot_run or (Skip(_OWN_NOISE) if settings.engine and source.info.draws_noise else None),
            engine_spec=built.engine_spec,
        )


@dataclass(frozen=True)
class VerifyResult(StageResult[VerifyFacts]):
    """Holds the verify stage's result, with what a repair needs to go on from it."""

    comparator: Comparator
    mismatch: Check | None = None  # the engine's check if that failed, or else the graph's
    crashed: bool = False  # the engine could not be loaded or run


@dataclass(frozen=True)
class BuiltModel:
    """Says how to run what is compared with the reference: one graph and its engine, or those of a chain."""

    graph_digest: str | None  # None if the graph is not known
    check_graph: Callable[[Comparator], Check]
    engine_digest: str
    run_engine: Callable[[list[Arrays]], list[ByProfile]]  # takes the feeds of every case


def run_verify(spec: VerifySpec, context: JobContext) -> VerifyResult:
    """Checks the graph and the engine, and returns the verdict without storing it."""

    def check_graph(comparator: Comparator) -> Check:
        if spec.graph is None:
            return Check("skipped", "the graph behind engine= is not known")
        return verdict.check_graph(verdict.GraphCheckSpec(comparator, spec.graph), context)

    def run_engine(feeds: list[Arrays]) -> list[ByProfile]:
        assert spec.plan
        twin = noise_twin.get_or_create(spec.engine_spec, context)
        results = _run_engine(spec.plan, feeds, context)
        if twin is None:
            return results
        context.note("the model draws random numbers, so its engine was checked through a twin with fixed noise.")
        same_shapes = not context.host.can.data_dependent_shapes
        return [
            {index: twin.to_compare(shipped[index], fixed[index], same_shapes=same_shapes) for index in shipped}
            for shipped, fixed in zip(results, _run_engine(twin.plan, feeds, context), strict=True)
        ]

    graph_digest, engine_digest = spec.graph.digest if spec.graph else None, spec.plan.sha256 if spec.plan else ""
    return compare(spec, BuiltModel(graph_digest, check_graph, engine_digest, run_engine), context)


def compare(spec: VerifySpec, built: BuiltModel, context: JobContext) -> VerifyResult:
    """Compares what was built with the reference, and returns the verdict."""
    samples = spec.samples
    if not spec.cannot_run:
        # Loading an engine can take seconds of compiling, so it runs while this thread makes the reference.
        feeds = [pixel_inputs.paired_feeds(samples.source, case.feeds, case.frames)[1] for case in samples.cases]
        outputs = in_background(built.run_engine, feeds)
    comparator = Comparator(reference.get_or_create(samples, context), spec.tolerance, spec.task)
    findings, crash = comparator.reference.findings, None
    for warning in (*samples.warnings, *findings.weak):
        context.warn(warning)
    graph = built.check_graph(comparator)
    meets_tf32, picture_files = False, {}
    if spec.cannot_run:
        engine = Check("skipped", spec.cannot_run.reason, spec.cannot_run.wants_gpu)
    else:
        try:
            results = outputs()
        except BuildError as fault:
            engine, crash = Check("failed", fault.message), fault
            context.child.close()  # a CUDA error can spoil the whole process
        else:
            first_load = context.first_loads.get(spec.plan.path) if spec.plan else None
            engine = replace(comparator.check(results), runtime_cache=first_load)
            pictures.draw(comparator, built.engine_digest, engine, results.__getitem__, context)
            picture_files = pictures.run_files(comparator, built.engine_digest, engine, context)
            if engine.status == "failed" and spec.at_tf32 and context.host.can.ignores_tf32_off:
                meets_tf32 = dataclasses.replace(comparator, tolerance=spec.at_tf32).check(results).status == "passed"
    if built.graph_digest and not engine.outputs:
        picture_files = pictures.run_files(comparator, built.graph_digest, graph, context)
    graph, engine = (_with_unreached_parts(check, spec.graph) for check in (graph, engine))
    decisive = engine if engine.outputs else graph
    facts = VerifyFacts(
        graph=graph,
        engine=engine,
        inputs="real" if samples.are_real else "synthetic",
        cases=tuple(CaseFacts(case.label, case.point, case.real) for case in comparator.reference.cases),
        tolerance=Limits(**vars(spec.tolerance)),
        samples_independent=None if findings.batch_first is None else not findings.batch_problems,
        batch_first_outputs=findings.batch_first,
        coverage=samples.coverage,
        lacks_evidence=(", and ".join(decisive.shortfalls) or None) if spec.quantized_here else None,
    )
    if not samples.are_recorded:
        _note_what_was_compared(spec, decisive, facts.lacks_evidence, context)
    if crash:
        return VerifyResult(failed(crash, facts), comparator, crashed=True, error=crash)
    verified = _refuse_tf32(facts, comparator, context) if meets_tf32 else _conclude(spec, facts, comparator, context)
    return dataclasses.replace(verified, files=picture_files)


def _with_unreached_parts(check: Check, graph: PreparedGraph | None) -> Check:
    """Adds a caveat if conversion found a branch or a loop that none of the inputs ran."""
    kept = graph.conversion.kept_fp32 if graph and check.outputs else None
    if not any(node.reason.startswith("no input reached") for node in kept or ()):
        return check
    return replace(check, caveats=(*check.caveats, "no input reached one of the model's branches or loops"))


def _refuse_tf32(facts: VerifyFacts, comparator: Comparator, context: JobContext) -> VerifyResult:
    error = VerificationError(
        f"the engine has the accuracy of tf32 and not of fp32, as {context.host.can.title} may use TF32 even when it "
        f"is turned off: {facts.engine.reason}.",
        "set precision=tf32, whose limits this engine meets, or build with classic TensorRT for true fp32.",
    )
    return VerifyResult(failed(error, facts), comparator, facts.engine, error=error)


def _note_what_was_compared(spec: VerifySpec, check: Check, lacks_evidence: str | None, context: JobContext) -> None:
    if guesses := [(row.task or "", row.name) for row in check.outputs if row.guessed]:
        context.note(
            f"the outputs were compared as {describe(guesses)}, which is a guess. Set verify.task if it is wrong."
        )
    if check.outputs and (coverage := spec.samples.coverage):
        context.note(coverage.describe())
    if check.scores and spec.tolerance.max_drop is None:
        names = " and the ".join(score.name for score in check.scores)
        context.note(f"a drop in the {names} is only reported. Set verify.max_drop to fail on it.")
    if check.status != "passed":
        return
    if lacks_evidence:
        context.warn(f"this engine cannot be exported, because {lacks_evidence}. To export it, {MORE_EVIDENCE}")
    elif check.caveats:
        more = "more or better inputs" if spec.samples.data else "real inputs with verify.data="
        text = f"this check says little about the model's answers, because {' and '.join(check.caveats)}. Give {more}."
        context.note(text, "warning" if spec.samples.data or spec.tolerance.budget else "note")


def _conclude(spec: VerifySpec, facts: VerifyFacts, comparator: Comparator, context: JobContext) -> VerifyResult:
    for which, check in (("engine", facts.engine), ("graph", facts.graph)):
        if check.status == "failed":
            message = f"the {which} does not match the source model: {check.reason}."
            error = VerificationError(message, _fix(spec, check, comparator))
            return VerifyResult(failed(error, facts), comparator, check, error=error)
    for problem in comparator.reference.findings.batch_problems:
        if spec.mixing_fails:  # the engine matches such a model, but not what its user expects of a batch
            error = VerificationError(
                f"in the source model, {problem}",
                "look for a Reshape or a reduction over the batch axis, and export again. If it is meant, set "
                "verify.batch_check=warn.",
            )
            return VerifyResult(failed(error, facts), comparator, error=error)
        context.warn(f"in the source model, {problem}")
    if skip := spec.cannot_run:
        checked = "; the graph check passed" if facts.graph.status == "passed" else ""
        return VerifyResult(
            Skip(f"the engine was not checked ({skip.reason}){checked}", skip.wants_gpu).step(facts), comparator
        )
    return VerifyResult(Step("passed", facts), comparator)


def _run_engine(plan: PlanFile, feeds: list[Arrays], context: JobContext) -> list[ByProfile]:
    from pipeline.runtime import engine_loading, remote

    with engine_loading.loaded(plan, context):
        for case_feeds in feeds[:1]:  # the first context compiles the most, and others may use the GPU meanwhile
            context.child.call(remote.compile_kernels, plan.path, case_feeds)
        with context.gpu_alone():
            full = [context.child.call(remote.run, plan.path, case_feeds) for case_feeds in feeds]
            uncrowded = [engine_loading.uncrowded_results(plan, case_feeds, context) for case_feeds in feeds]
    return [
        results | {~profile: outputs for profile, outputs in second.items()}
        for results, second in zip(full, uncrowded, strict=True)
    ]


def _fix(spec: VerifySpec, check: Check, comparator: Comparator) -> str:
    """Lists only the changes that can make this check pass."""
    ways = []
    if check.failing_case is not None and comparator.reference.cases[check.failing_case].stretched:
        ways.append(WIDER_CALIBRATION)
    if spec.wider_precision:
        ways.append(f"set precision={spec.wider_precision}")
    if any(row.guessed and row.status == "failed" for row in check.outputs) and check.limit:
        ways.append("say what the outputs are for with verify.task")
    if check.limit in ("max_error", "rms_error"):
        ways.append("raise verify.max_error and verify.rms_error if this error is acceptable")
    elif check.limit:
        ways.append(
            f"{'lower' if check.limit.startswith('min_') else 'raise'} verify.{check.limit} if this is acceptable"
        )
    return ", or ".join(ways or ["check that the inputs suit the model, and give real ones with verify.data="]) + "."
