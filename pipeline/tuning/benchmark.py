"""Times the engine, then its layers and other batch sizes.

Importing this loads numpy, so it is imported only for a run that benchmarks.
"""

from __future__ import annotations

import dataclasses
import io
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from pipeline.build import prepared_graph
from pipeline.build.prepared_graph import PreparedGraph
from pipeline.cache.plans import PlanFile
from pipeline.config.speed import BenchmarkSettings
from pipeline.core import files
from pipeline.core.errors import BuildError
from pipeline.core.record.benchmark import BenchmarkFacts, Clocks, CurvePoint, Noise, TimingMethod
from pipeline.core.record.kernels import KernelProfile
from pipeline.core.record.stage_result import StageResult
from pipeline.core.record.step import Step
from pipeline.core.signature import shapes
from pipeline.core.signature.shapes import Point
from pipeline.core.units import format_ms
from pipeline.graph.execution import synthetic
from pipeline.job_context import JobContext
from pipeline.runtime import engine_loading, remote, statistics
from pipeline.runtime.inspector import LayerProfile
from pipeline.runtime.timer import COLUMNS, TimingSamples
from pipeline.sources import pixel_inputs
from pipeline.sources.samples import Samples
from pipeline.trt import cupti
from pipeline.trt.roofline import distance
from pipeline.tuning import engine_memory, layer_times

_CURVE_SECONDS = 0.3


@dataclass(frozen=True)
class BenchmarkSpec:
    """Holds what the benchmark stage needs."""

    samples: Samples
    options: BenchmarkSettings
    point: Point
    plan: PlanFile
    graph: PreparedGraph | None


def feeds_at(samples: Samples, point: Point) -> synthetic.Arrays:
    """Returns the engine's inputs at these shapes: real ones if a case has them, or else synthetic ones."""
    real = next((case.feeds for case in samples.cases if case.point == point), None) if samples.data else None
    return pixel_inputs.paired_feeds(
        samples.source, real or pixel_inputs.synthetic_feeds(samples.source, point, samples.seed)
    )[1]


def run_benchmark(spec: BenchmarkSpec, context: JobContext) -> StageResult[BenchmarkFacts]:
    """Times the engine, and returns the results with the files for the run's folder."""
    source, options, full_plan = spec.samples.source, spec.options, spec.plan.path
    feeds, deployed, saved = feeds_at(spec.samples, spec.point), spec.plan, {}
    costs = prepared_graph.costs(spec.graph, spec.point, context) if spec.graph else None
    if costs and spec.point != source.opt:
        saved["costs.json"] = files.as_json(costs, compact=True)
    with engine_loading.loaded(spec.plan, context):
        context.child.call(remote.compile_kernels, full_plan, feeds)  # others may use the GPU meanwhile
        with context.gpu_alone():
            context.progress("timing", 0, None)
            spec = dataclasses.replace(spec, plan=_plan_that_serves(spec.plan, feeds, options, context))
            timing = context.child.call(remote.measure, spec.plan.path, feeds, options, context.host.gpu)
            curve = _batch_curve(spec, context) if options.batch_curve else ()
        memory = engine_memory.measure(deployed, options.streams, context.child)
    facts = summarize(timing, options, spec.point, shapes.batch_size(source.info.inputs, spec.point))
    if options.layers:
        layers, kernels = profile(spec.plan, feeds, options, context)
        saved |= {"profile.json": files.as_json(layers.profile()), "layers.json": files.as_json(layers.information)}
        saved |= {"kernels.json": files.as_json(kernels)} if kernels else {}
        joined = layer_times.join(layers, kernels, costs, context.host)
        facts = replace(facts, limit=distance.from_limit(joined, facts.compute_ms.median))
    if options.cuda_graph and not timing.cuda_graph:
        cause = "pycuda cannot capture one" if options.cuda == "pycuda" else "this engine cannot be captured"
        context.note(f"timed without a CUDA graph: {cause}.")
    facts = replace(facts, batch_curve=curve, gpu_memory=memory, runtime_cache=context.first_loads.get(full_plan))
    return StageResult(Step("passed", facts), files=saved | sample_files(timing, options))


def _plan_that_serves(
    plan: PlanFile, feeds: synthetic.Arrays, options: BenchmarkSettings, context: JobContext
) -> PlanFile:
    """Returns the engine that `open_engine` answers these inputs with. The full one's time goes in a note."""
    if not (plan.uncrowded and engine_loading.uncrowded_results(plan, feeds, context)):
        return plan
    briefly = dataclasses.replace(options, duration_s=min(options.duration_s, _CURVE_SECONDS))
    compute_ms = np.median(context.child.call(remote.measure, plan.path, feeds, briefly, None).column("compute_ms"))
    context.note(
        "the times are those of the engine for uncrowded frames. The full engine, which serves crowded frames and "
        f"other runtimes, computes for {format_ms(float(compute_ms))}."
    )
    return plan.uncrowded


def summarize(timing: TimingSamples, options: BenchmarkSettings, point: Point, batch: int) -> BenchmarkFacts:
    """Returns the record of one series of times."""
    compute = timing.column("compute_ms")
    return BenchmarkFacts(
        shapes=point,
        batch=batch,
        profile=timing.profile,
        method=TimingMethod(
            warmup_ms=options.warmup_ms,
            duration_s=options.duration_s,
            transfers=options.transfers,
            streams=options.streams,
            cuda=options.cuda,
            cuda_graph=timing.cuda_graph,
        ),
        iterations=len(compute),
        latency_ms=statistics.latency_stats(timing.latency_ms),
        copy_in_ms=statistics.latency_stats(timing.column("copy_in_ms")),
        compute_ms=statistics.latency_stats(compute),
        copy_out_ms=statistics.latency_stats(timing.column("copy_out_ms")),
        enqueue_ms=statistics.latency_stats(timing.column("enqueue_ms")),
        queries_per_s=timing.queries_per_s,
        samples_per_s=timing.queries_per_s * batch,
        variation=float(compute.std() / (compute.mean() or 1)),
        noise=Noise(statistics.drift(timing.latency_ms), statistics.drift(compute)),
        histogram=statistics.histogram(timing.latency_ms),
        memory_bytes=timing.memory_bytes,
        clocks=Clocks(**files.plain(timing.clocks)),
        batch_curve=(),
        samples="samples.csv",
    )


def profile(
    plan: PlanFile, feeds: synthetic.Arrays, options: BenchmarkSettings, context: JobContext
) -> tuple[LayerProfile, KernelProfile | None]:
    """Times the layers and kernels of an engine that is loaded.

    Nothing should be timed in its process afterwards, since CUPTI stays attached.
    """
    with context.gpu_alone():
        context.progress("timing layers", 0, None)
        layers = context.child.call(remote.layers, plan.path, feeds)
        if not cupti.is_installed():
            return layers, None
        try:
            return layers, context.child.call(remote.trace, plan.path, feeds, layers.tactics, options.cuda_graph)
        except BuildError as error:
            context.note(f"kernels were not traced, so layer times are TensorRT's own: {error.message}")
            return layers, None


def _batch_curve(spec: BenchmarkSpec, context: JobContext) -> tuple[CurvePoint, ...]:
    """Measures compute time at powers of two and at the profiles' own batch sizes, other dimensions unchanged."""
    source = spec.samples.source
    axes, points = shapes.batch_axes(source.info.inputs), {}
    profile_sizes = {shapes.batch_size(source.info.inputs, corner) for corner in shapes.all_corners(source.profiles)}
    for size in sorted(profile_sizes | {2**power for power in range(max(profile_sizes).bit_length())}):
        point = spec.point | {name: shapes.with_size(spec.point[name], axis, size) for name, axis in axes.items()}
        if any(shapes.holds(profile, point) for profile in source.profiles):
            points[size] = point
    seconds = min(spec.options.duration_s, _CURVE_SECONDS)
    options = dataclasses.replace(spec.options, duration_s=seconds, transfers=False, streams=1)

    def measure(size: int) -> CurvePoint:
        context.progress(f"timing batch {size}", 0, None)
        feeds = feeds_at(spec.samples, points[size])
        timing = context.child.call(remote.measure, spec.plan.path, feeds, options, context.host.gpu)
        compute_ms = statistics.latency_stats(timing.column("compute_ms")).median
        return CurvePoint(size, compute_ms, 1000 * size / compute_ms, timing.profile)

    return tuple(map(measure, points)) if axes and len(points) > 1 else ()


def sample_files(timing: TimingSamples, options: BenchmarkSettings) -> dict[str, bytes]:
    """Returns the files that hold the time of each iteration, for the run's folder."""
    table = io.BytesIO()
    np.savetxt(table, timing.samples, "%.5f", ",", header=",".join(COLUMNS), comments="", encoding="utf-8")
    if not options.export_times:
        return {"samples.csv": table.getvalue()}
    rows = [
        {"startH2dMs": start, "endH2dMs": start + h2d, "startD2hMs": end - d2h, "endD2hMs": end, "enqueueMs": enqueue}
        | {"startComputeMs": end - d2h - compute, "endComputeMs": end - d2h}
        | {"h2dMs": h2d, "computeMs": compute, "d2hMs": d2h, "latencyMs": h2d + compute + d2h}
        for start, h2d, compute, d2h, enqueue, end in timing.samples.tolist()
    ]
    return {"samples.csv": table.getvalue(), "times.json": files.as_json(rows, compact=True)}
