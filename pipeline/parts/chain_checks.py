"""Verifies and times a chain as one model. Importing this loads numpy."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from pipeline.build.build_stage import BuildResult
from pipeline.cache.plans import PlanFile
from pipeline.config.settings import Settings
from pipeline.config.speed import BenchmarkSettings
from pipeline.core import files
from pipeline.core.errors import VerificationError
from pipeline.core.record.benchmark import BenchmarkFacts
from pipeline.core.record.parts import ChainLayout
from pipeline.core.record.stage_result import StageResult, failed
from pipeline.core.record.step import Step
from pipeline.core.record.verify import UNKNOWN_GRAPHS, Check, VerifyFacts
from pipeline.core.signature import shapes
from pipeline.graph.execution.synthetic import Arrays
from pipeline.job_context import JobContext
from pipeline.parts import cpu_parts
from pipeline.parts.chain_simulation import SimulatedChain
from pipeline.parts.check_variants import CheckVariants
from pipeline.parts.exact_parts import MagnifiedRounding
from pipeline.parts.multipart_model import BuiltParts, cannot_run
from pipeline.runtime import engine_loading, remote_chain
from pipeline.runtime.remote_chain import ChainFiles
from pipeline.sources.samples import Samples
from pipeline.tuning import benchmark as engine_benchmark
from pipeline.verify import noise_twin, verdict, verify_stage
from pipeline.verify.metrics.tensor_errors import TOLERANCES
from pipeline.verify.verdict import Comparator
from pipeline.verify.verdict_rules import ByProfile
from pipeline.verify.verify_stage import BuiltModel, VerifyResult, VerifySpec


@dataclass(frozen=True)
class _ChainCheckSpec:
    """Holds what decides the graph check of a chain, and so its key in the store."""

    comparator: Comparator
    digest: str  # of the layout, every graph and every profile


def verify(
    layout: ChainLayout,
    parts: BuiltParts,
    samples: Samples,
    settings: Settings,
    variants: CheckVariants,
    context: JobContext,
) -> StageResult[VerifyFacts]:
    """Compares the chain with the whole model, within the limits of its least exact part."""
    builds = {name: built.build for name, built in parts.items() if built.build}
    prepared = {name: build.graph for name, build in builds.items() if build.graph}
    on_cpu = {name: cpu_parts.read(path, context).file for name, path in _cpu_graphs(layout, parts).items()}
    on_cpu |= variants.graphs
    simulated = SimulatedChain(layout, prepared, on_cpu, variants.with_more_feeds)
    knows_graphs = prepared.keys() == builds.keys()
    twins = {  # an engine that draws random numbers is stood in for by one that has the reference's
        name: twin.plan
        for name, build in builds.items()
        if not build.cannot_run and (twin := noise_twin.get_or_create(build.engine_spec, context))
    }

    def run_engines(cases: list[Arrays]) -> list[ByProfile]:
        fed, graphs = list(map(variants.with_more_feeds, cases)), {name: file.path for name, file in on_cpu.items()}
        with _loaded(layout, _plans(parts) | twins, graphs, context) as chain, context.gpu_alone():
            return [{0: outputs} for outputs in context.child.call(remote_chain.check, chain, fed)]

    precisions = [built.effective_precision for built in parts.values() if built.effective_precision]
    whole = dataclasses.replace(settings, precision=max(precisions, key=_rms_limit, default="fp32"))
    spec = dataclasses.replace(
        VerifySpec.of(whole, samples, BuildResult(Step("passed"), cannot_run=cannot_run(parts))),
        quantized_here=any(graph.conversion.quantized for graph in prepared.values()),
    )
    built = BuiltModel(
        graph_digest=simulated.digest if knows_graphs else None,
        check_graph=lambda comparator: (
            _check_graphs(simulated, comparator, context) if knows_graphs else UNKNOWN_GRAPHS
        ),
        engine_digest=files.fingerprint([simulated.digest, [plan.sha256 for plan in _plans(parts).values()]]),
        run_engine=run_engines,
    )
    verified = verify_stage.compare(spec, built, context)
    return _explained(verified, simulated, parts, settings, context) if verified.mismatch else verified


def _check_graphs(chain: SimulatedChain, comparator: Comparator, context: JobContext) -> Check:
    spec = _ChainCheckSpec(comparator, chain.digest)
    return verdict.check_simulation(spec, comparator, chain.digest, lambda: chain.open(context), context)


def _explained(
    verified: VerifyResult, chain: SimulatedChain, parts: BuiltParts, settings: Settings, context: JobContext
) -> StageResult[VerifyFacts]:
    """Adds to a failure the inputs that show it, and the part whose rounding causes it if there is one."""
    from pipeline.verify.repair.mismatches import FAILING_INPUTS, as_npz  # loads onnx

    facts, error, mismatch = verified.step.facts, verified.error, verified.mismatch
    assert facts and error and mismatch
    message, fix, saved = error.message, error.fix, dict(verified.files)
    if facts.graph != UNKNOWN_GRAPHS:  # an export's parts have no checks of their own
        message += " No part fails alone."
    rounding = [name for name, built in parts.items() if built.effective_precision not in (None, "fp32", "tf32")]
    magnified = None
    for name in rounding[: settings.verify.repair_trials] if facts.graph.status == "failed" else ():
        without = _check_graphs(chain.without_rounding_in(name), verified.comparator, context)
        if without.status == "passed":
            message += f" What follows part '{name}' magnifies its rounding."
            fix = f"set model.parts.{name}.precision=tf32 or fp32, as the graphs pass without that rounding; or {fix}"
        if without.status == "passed" or 0 < 4 * (without.rms_error or 0) < (facts.graph.rms_error or 0):
            magnified = name
            break
    if mismatch.failing_case is not None:
        saved[FAILING_INPUTS] = as_npz(verified.comparator.reference.cases[mismatch.failing_case].feeds)
        facts = replace(facts, failing_inputs=FAILING_INPUTS)
    error = VerificationError(message, fix)
    return MagnifiedRounding(failed(error, facts), magnified, error=error, files=saved)


def _rms_limit(precision: str) -> float:
    return TOLERANCES[precision].rms_error


def _plans(parts: BuiltParts) -> dict[str, PlanFile]:
    return {name: built.build.plan for name, built in parts.items() if built.build and built.build.plan}


def _cpu_graphs(layout: ChainLayout, parts: BuiltParts) -> dict[str, Path]:
    """Returns the files that onnxruntime may have to run."""
    on_cpu = [step.part for step in layout.steps if step.runtime == "onnxruntime" or step.cpu_graph]
    return {name: parts[name].part.onnx for name in on_cpu}


@contextlib.contextmanager
def _loaded(
    layout: ChainLayout, plans: Mapping[str, PlanFile], graphs: dict[str, Path], context: JobContext
) -> Iterator[ChainFiles]:
    with contextlib.ExitStack() as stack:
        for plan in plans.values():
            stack.enter_context(engine_loading.loaded(plan, context))
        yield ChainFiles(layout, {name: plan.path for name, plan in plans.items()}, graphs)


def benchmark(
    layout: ChainLayout, parts: BuiltParts, samples: Samples, options: BenchmarkSettings, context: JobContext
) -> StageResult[BenchmarkFacts]:
    """Times calls of the chain on the host's clock, from host arrays to host arrays, as a user would make them."""
    point = samples.source.point_to_time(options.shapes)
    feeds = engine_benchmark.feeds_at(samples, point)
    if not options.transfers or options.streams > 1 or not options.cuda_graph:
        context.note(
            "benchmark.transfers, .streams and .cuda_graph have no effect on the timing of the whole chain, which "
            "runs one call at a time, with its copies."
        )
    options = dataclasses.replace(options, transfers=True, streams=1)
    with _loaded(layout, _plans(parts), _cpu_graphs(layout, parts), context) as chain, context.gpu_alone():
        context.progress("timing", 0, None)
        timing, parts_ms = context.child.call(remote_chain.measure, chain, feeds, options, context.host.gpu)
    facts = engine_benchmark.summarize(timing, options, point, shapes.batch_size(samples.source.info.inputs, point))
    step = Step("passed", replace(facts, parts_ms=parts_ms))
    return StageResult(step, files=engine_benchmark.sample_files(timing, options))
