"""Says how far an engine is from the GPU's limits, and which layers hold the difference."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from pipeline.core.record.benchmark import DistanceFromLimit, SlowLayer
from pipeline.trt.roofline.engine_layers import LAUNCH_MS, PROFILER_MS, EngineLayer, total_ms

_MOST_LISTED = 10
_LEAST_LISTED = 0.005  # of the compute time


def shares_ms(layers: Sequence[EngineLayer], compute_ms: float) -> list[float]:
    """Divides the engine's compute time among its layers.

    TensorRT's profiler adds about the same time to each layer, which would make many small layers look like the slow
    part of an engine. So that is taken off first, as far as the layers' sum is too large.
    """
    if not total_ms(layers):
        return [0.0] * len(layers)
    traced = any(layer.kernels for layer in layers)
    overhead_ms = 0 if traced else min(PROFILER_MS, max(0, total_ms(layers) - compute_ms) / len(layers))
    times = [max(layer.ms - overhead_ms, min(layer.ms, LAUNCH_MS / 2)) for layer in layers]
    scale = min(1, compute_ms / sum(times))  # layers on different streams overlap
    return [ms * scale for ms in times]


def from_limit(layers: Sequence[EngineLayer], compute_ms: float) -> DistanceFromLimit | None:
    """Compares the layers with their limits. Returns None if they have no times, or no limit is known."""
    if not total_ms(layers) or not any(layer.limit_ms for layer in layers):
        return None
    alike: dict[object, list[tuple[EngineLayer, float]]] = defaultdict(list)
    limit_ms = launch_ms = 0.0
    for layer, ms in zip(layers, shares_ms(layers, compute_ms), strict=True):
        alike[_kind_of(layer)].append((layer, ms))
        limit_ms += min(layer.limit_ms, ms)  # a layer whose data stays in the GPU's cache can beat its limit
        launch_ms += max(0, min(LAUNCH_MS, ms) - layer.limit_ms)
    groups = sorted(map(_as_one, alike.values()), key=lambda group: group.limit_ms - group.ms)
    slow = [group for group in groups if group.ms - group.limit_ms >= _LEAST_LISTED * compute_ms]
    return DistanceFromLimit(
        compute_ms=compute_ms,
        limit_ms=limit_ms,
        launch_ms=launch_ms,
        layers=tuple(slow[:_MOST_LISTED]),
        estimated=not any(layer.kernels for layer in layers),
    )


def _kind_of(layer: EngineLayer) -> object:
    """Returns what layers have in common if they do the same work in different places."""
    if layer.flops:
        return layer.flops, layer.channels, layer.main_op
    return (tuple(layer.ops), layer.traffic_bytes) if layer.traffic_bytes else layer.name


def _as_one(timed: Sequence[tuple[EngineLayer, float]]) -> SlowLayer:
    first = timed[0][0]
    return SlowLayer(
        name=first.main_node if first.main_op else next(iter(first.nodes), first.name),
        ops=tuple(dict.fromkeys(filter(None, (first.main_op, *first.ops)))),
        count=len(timed),
        ms=sum(ms for _, ms in timed),
        limit_ms=sum(min(layer.limit_ms, ms) for layer, ms in timed),
        bound=first.bound,
    )
