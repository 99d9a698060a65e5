"""Adds an engine's layers to the evidence, checks that their times add up, and sums up where the time goes."""

from __future__ import annotations

from pipeline.core.record.advice import ProfileOverview
from pipeline.core.record.kernels import KernelProfile
from pipeline.core.units import format_ms
from pipeline.report.advice.evidence import Evidence
from pipeline.trt.roofline.engine_layers import PROFILER_MS, join_layers, total_ms

_MOST_APART = 1.25  # the sum of the layers' times and the engine's own, as a ratio
_EVENTS_MS = 0.01  # what the benchmark measures round the kernels: the launch, and its two events


def join(evidence: Evidence) -> None:
    """Fills in `evidence.layers`, and `evidence.doubt` if their times do not add up."""
    evidence.layers = join_layers(evidence, evidence.nodes, evidence.trace)
    evidence.doubt = _trace_problem(evidence, evidence.trace) if evidence.trace else _profile_problem(evidence)


def _trace_problem(evidence: Evidence, trace: KernelProfile) -> str | None:
    busy_ms, compute_ms = total_ms(evidence.layers), evidence.compute_ms
    too_long = busy_ms > _MOST_APART * compute_ms
    # Outside a CUDA graph, the GPU may well wait between kernels.
    if too_long or (trace.cuda_graph and _MOST_APART * trace.span_ms + _EVENTS_MS < compute_ms):
        return f"The kernels sum to {format_ms(busy_ms)}, but the engine takes {format_ms(compute_ms)}."
    return None


def _profile_problem(evidence: Evidence) -> str | None:
    profiled_ms, compute_ms = total_ms(evidence.layers), evidence.times_ms.get("compute")
    if not profiled_ms:
        return None
    if compute_ms and not 1 / _MOST_APART <= profiled_ms / compute_ms <= _MOST_APART:
        return f"The layers sum to {format_ms(profiled_ms)}, but the engine takes {format_ms(compute_ms)}."
    if not compute_ms and profiled_ms > _MOST_APART * (profiled_ms - PROFILER_MS * len(evidence.layers)):
        mean = format_ms(profiled_ms / len(evidence.layers))
        return f"The layers take {mean} on average, and the profiler adds about {format_ms(PROFILER_MS)} to each."
    return None


def overview(evidence: Evidence) -> ProfileOverview | None:
    """Sums up where the layers' time goes, or returns None if their times are missing or unreliable.

    Inferred tensor-core use is a lower bound, as a slow layer may use them too.
    """
    layers, share = evidence.layers, evidence.share
    if not total_ms(layers) or evidence.doubt:
        return None
    inferred = any(layer.inferred for layer in layers)
    known = inferred or share(layer for layer in layers if layer.tensor_cores is not None) > 0.5
    roofed_ms = total_ms(layer for layer in layers if layer.roof_ms)
    return ProfileOverview(
        layers=len(layers),
        tensor_core_share=share(layer for layer in layers if layer.tensor_cores) if known else None,
        tensor_cores_inferred=inferred,
        reformat_share=share(layer for layer in layers if layer.reformat),
        bound_by={
            kind: share(layer for layer in layers if layer.bound == kind) for kind in ("compute", "memory", "launch")
        },
        roofline_share=sum(min(layer.roof_ms, layer.ms) for layer in layers) / roofed_ms if roofed_ms else None,
        kernels=len(evidence.trace.kernels) if evidence.trace else None,
        fallback_share=share(layer for layer in layers if layer.fallback),
    )
