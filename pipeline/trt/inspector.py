"""Each layer's time and description, from a pass of its own: the profiler slows the engine down."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from pipeline.trt.arrays import read_inputs
from pipeline.trt.engine import Engine
from pipeline.trt.lane import Lane

_RUNS = 20


def profile_layers(engine: Engine, feeds: Mapping[str, np.ndarray]) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Times and layer information, in the forms of trtexec's --exportProfile and --exportLayerInfo."""
    trt = engine.session.lib.trt
    times: dict[str, list[float]] = defaultdict(list)

    class Profiler(trt.IProfiler):  # type: ignore[name-defined]
        def report_layer_time(self, layer_name: str, ms: float) -> None:
            times[layer_name].append(ms)

    arrays, point = read_inputs(engine.inputs, feeds)
    lane, profiler = Lane(engine.session, engine.pool, max_graphs=1, use_graphs=False), Profiler()
    try:
        for run in range(_RUNS + 1):
            lane.submit(arrays, point)
            lane.finish()
            if run == 0:
                lane.context(point).native.profiler = profiler
        inspector = engine.session.engine.create_engine_inspector()
        inspector.execution_context = lane.context(point).native
        text = inspector.get_engine_information(trt.LayerInformationFormat.JSON)
        del inspector
    finally:
        lane.close()
    total = sum(map(sum, times.values())) or 1.0
    rows = [
        {
            "name": name,
            "timeMs": sum(values),
            "averageMs": sum(values) / _RUNS,
            "medianMs": float(np.median(values)) * len(values) / _RUNS,
            "percentage": 100 * sum(values) / total,
        }
        for name, values in times.items()
    ]
    return [{"count": _RUNS}, *rows], json.loads(text or "{}", strict=False)
