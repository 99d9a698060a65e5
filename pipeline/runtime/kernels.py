"""Traces the true name and time of each kernel as the engine really runs, inside its CUDA graph."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from pipeline.core.errors import BuildError
from pipeline.core.record.kernels import FORMAT, Kernel, KernelProfile
from pipeline.runtime.engine import Engine
from pipeline.runtime.input_arrays import read_inputs
from pipeline.trt import cupti
from pipeline.trt.cupti import Launch

_RUNS = 11
_NS_PER_MS = 1e6


def trace(
    engine: Engine, feeds: Mapping[str, np.ndarray], tactics: Mapping[str, str], cuda_graph: bool
) -> KernelProfile:
    """Runs the engine under CUPTI, and returns its kernels.

    `tactics` has those of the layers that launch something, by layer and in running order.
    """
    cuda = engine.session.cuda
    arrays, point = read_inputs(engine.inputs, feeds)
    with engine.lane_pool.reserve(1) as (lane,):
        for _ in range(2):  # fills the device buffers, and captures the graph
            lane.submit(arrays, point)
            lane.finish()
        context = lane.context(point)
        graph = context.graph if cuda_graph else None
        with cupti.tracing() as launches:
            for _ in range(_RUNS):
                if graph is not None:
                    cuda.launch(graph, lane.stream)
                elif not context.native.execute_async_v3(lane.stream):
                    raise engine.session.failure("run the engine")
            cuda.sync_stream(lane.stream)
    return summarize(launches, _RUNS, tactics)


def summarize(launches: Sequence[Launch], runs: int, tactics: Mapping[str, str]) -> KernelProfile:
    """Returns each kernel's median start and time over several runs."""
    ordered = sorted(launches, key=lambda launch: (launch.call, launch.graph_node))
    first = ordered[: len(ordered) // runs]
    if not first or [launch.name for launch in ordered] != [launch.name for launch in first] * runs:
        raise BuildError("CUPTI did not report the same kernels for each run")
    times = np.array([(launch.start_ns, launch.end_ns) for launch in ordered], np.int64).reshape(runs, -1, 2)
    times = (times - times.min(axis=(1, 2), keepdims=True)) / _NS_PER_MS
    figures = [times[..., 0], times[..., 1] - times[..., 0], [_shares(run) for run in times]]
    medians = np.median(np.array(figures), axis=1).round(6).T.tolist()
    streams = list(dict.fromkeys(launch.stream for launch in first))
    kernels = (
        Kernel(launch.name, start_ms, ms, share_ms, streams.index(launch.stream), launch.blocks, layer)
        for launch, layer, (start_ms, ms, share_ms) in zip(first, _layers(first, tactics), medians, strict=True)
    )
    span_ms = float(np.median(times.max(axis=(1, 2))))
    return KernelProfile(FORMAT, runs, bool(first[0].graph_node), span_ms, tuple(kernels))


def _shares(spans: np.ndarray) -> np.ndarray:
    """Kernels overlap: on other streams, and because one may start before the one ahead of it has ended."""
    moments, places = np.unique(spans, return_inverse=True)
    first, last = places.reshape(-1, 2).T
    running = np.cumsum(np.bincount(first, minlength=len(moments)) - np.bincount(last, minlength=len(moments)))
    elapsed = np.concatenate([[0], np.cumsum(np.diff(moments) / np.maximum(running[:-1], 1))])
    return elapsed[last] - elapsed[first]


def _layers(launches: Sequence[Launch], tactics: Mapping[str, str]) -> list[str | None]:
    """Layers launch in order, and some kernels bear their layer's tactic as a name. Between two of those, kernels are
    given to layers only if there is one layer, or one for each."""
    names, layers = [launch.name for launch in launches if launch.blocks], list(tactics)
    by_kernel: list[str | None] = []
    for (layer, kernel), (next_layer, next_kernel) in itertools.pairwise(
        [(-1, -1), *_anchors(names, list(tactics.values())), (len(layers), len(names))]
    ):
        between, count = layers[layer + 1 : next_layer], next_kernel - kernel - 1
        by_kernel += between if len(between) == count else [between[0] if len(between) == 1 else None] * count
        by_kernel += layers[next_layer : next_layer + 1]
    # A fill or a copy prepares for the next kernel.
    before = itertools.accumulate((bool(launch.blocks) for launch in launches[:-1]), initial=0)
    return [by_kernel[index] if index < len(by_kernel) else None for index in before]


def _anchors(names: Sequence[str], tactics: Sequence[str]) -> list[tuple[int, int]]:
    """Pairs of a layer and its kernel, by index, in order."""
    pairs: list[tuple[int, int]] = []
    for tactic in set(tactics) - {""}:
        layers = [index for index, other in enumerate(tactics) if other == tactic]
        kernels = [index for index, name in enumerate(names) if name.startswith(tactic)]
        pairs += zip(layers, kernels, strict=True) if len(layers) == len(kernels) else []
    anchors: list[tuple[int, int]] = []
    for layer, kernel in sorted(pairs):
        if not anchors or kernel > anchors[-1][1]:
            anchors.append((layer, kernel))
    return anchors
