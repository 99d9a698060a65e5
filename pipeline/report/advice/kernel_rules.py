"""These advice rules are about the kernels that TensorRT chose."""

from __future__ import annotations

from pipeline.core.record.advice import Finding
from pipeline.core.units import format_ms
from pipeline.report.advice.evidence import Evidence
from pipeline.report.advice.layer_rules import is_misaligned, slowest
from pipeline.trt.roofline.engine_layers import EngineLayer, total_ms

_IMAGE_CHANNELS = 4
_USUAL_OF_PEAK = 0.5  # what a well-suited kernel reaches


def profile_off(evidence: Evidence) -> Finding | None:
    """Reports that the layers' times do not add up to the engine's time."""
    if not evidence.doubt:
        return None
    why = "TensorRT's profiler inflates small layers, and counts overlapping ones twice."
    action = "Profile a larger batch."
    if evidence.os != "windows":
        action = "Profile a larger batch, or pip install cupti-python, with which the pipeline traces the kernels."
    if evidence.trace:
        why, action = "Something else shared the GPU.", "Run again on an idle GPU, with benchmark.streams=1."
    title = "The profile does not add up, so no advice rests on it"
    return Finding(title, f"{evidence.doubt} {why}", action, level="harmless")


def _rewrite_for(layer: EngineLayer) -> str | None:
    if "Conv" in layer.ops and layer.channels and layer.channels[0] <= _IMAGE_CHANNELS:
        return "space_to_depth"
    if is_misaligned(layer.channels, layer.precision):
        return "pad_channels" if "Conv" in layer.ops else "pad_products"
    return None


def fallback_kernels(evidence: Evidence) -> Finding | None:
    """Reports convolutions and matrix products that run in kernels written for an older GPU."""
    fallback_layers = [layer for layer in evidence.layers if layer.fallback]
    if (share := evidence.share(fallback_layers)) < 0.1:
        return None
    worst = max(fallback_layers, key=lambda layer: layer.ms)
    reach = f" The slowest reaches {worst.of_limit:.0%} of its limit." if worst.of_limit else ""
    action = "TensorRT falls back on them for few or unaligned channels, and for wide dilation."
    if not evidence.tuned:
        names = sorted(set(filter(None, map(_rewrite_for, fallback_layers))))
        action += " tune=true tries exact rewrites that avoid them" + (f": {', '.join(names)}." if names else ".")
    return Finding(
        f"Some products run in kernels for an older GPU ({worst.fallback})",
        f"{slowest(fallback_layers)}: {format_ms(total_ms(fallback_layers))}, {share:.0%} of the time.{reach}",
        action,
        sum(max(0, layer.ms - layer.roof_ms / _USUAL_OF_PEAK) for layer in fallback_layers) / 2 or None,
    )


def depthwise(evidence: Evidence) -> Finding | None:
    """Reports depthwise convolutions that take much of the time without using tensor cores."""
    layers = [layer for layer in evidence.layers if layer.depthwise and not layer.tensor_cores]
    if (share := evidence.share(layers)) < 0.2:
        return None
    return Finding(
        "Depthwise convolutions run without tensor cores",
        f"{len(layers)} of them take {format_ms(total_ms(layers))}, {share:.0%} of the time: {slowest(layers)}.",
        "No setting changes that. On a GPU, a model with dense convolutions is often faster despite more FLOPs.",
    )


def few_blocks(evidence: Evidence) -> Finding | None:
    """Reports kernels that have too few thread blocks to fill the GPU.

    A kernel that overlapped with others does not count, since they may have used the idle multiprocessors.
    """
    multiprocessors = evidence.gpu.multiprocessors
    layers = [
        layer
        for layer in evidence.layers
        if 0 < layer.blocks <= multiprocessors / 2 and layer.elapsed_ms < 1.5 * layer.ms
    ]
    if (share := evidence.share(layers)) < 0.4 or len(evidence.batch_curve) > 1:  # a curve measures what this infers
        return None
    return Finding(
        "Many kernels leave most of the GPU idle",
        f"{len(layers)} layers, with {share:.0%} of the time, have work for at most half of its {multiprocessors:.0f} "
        "multiprocessors.",
        "For more samples a second, use a larger batch, or overlap queries with benchmark.streams=4.",
    )
