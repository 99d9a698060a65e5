"""Measures and describes each layer in a pass of its own, since the profiler slows the engine down."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.runtime.engine import Engine
from pipeline.runtime.inference_stream import InferenceStream
from pipeline.runtime.input_arrays import read_inputs

_RUNS = 20
_OUTLIER = 2  # times the median: the host was late with a launch
# These are reported like layers, but launch nothing.
_PSEUDO_LAYERS = frozenset({"signal", "wait", "shape_call", "NoOp", "Constant"})


@dataclass(frozen=True)
class LayerProfile:
    """Holds the times and descriptions of an engine's layers."""

    samples_ms: dict[str, list[float]]  # by layer, in running order
    runs: int
    information: dict[str, Any]  # as trtexec's --exportLayerInfo writes it

    @property
    def _described(self) -> dict[str, dict[str, Any]]:
        """Returns each layer's description by its name.

        An engine built without detailed profiling lists only names.
        """
        return {layer["Name"]: layer for layer in self.information.get("Layers", ()) if isinstance(layer, dict)}

    @property
    def streams(self) -> int:
        """Returns how many streams the layers use, or 0 where TensorRT does not say."""
        return len({layer["StreamId"] for layer in self._described.values() if "StreamId" in layer})

    @property
    def tactics(self) -> dict[str, str]:
        """Returns the tactic of each layer that launches something, in running order."""
        described = self._described
        return {
            name: described.get(name, {}).get("TacticName", "")
            for name, samples in self.samples_ms.items()
            if any(samples) and described.get(name, {}).get("LayerType") not in _PSEUDO_LAYERS
        }

    @property
    def average_ms(self) -> dict[str, float]:
        """Returns each layer's mean time in one run, without pseudo-layers and outliers."""

        def average(samples: np.ndarray) -> float:
            steady = samples[samples <= (_OUTLIER * np.median(samples) or np.inf)]
            return float(steady.mean()) * len(samples) / self.runs  # a layer in a loop reports many times

        return {name: average(np.array(self.samples_ms[name])) for name in self.tactics}

    def profile(self) -> list[dict[str, Any]]:
        """Returns the times as trtexec's --exportProfile writes them."""
        averages = self.average_ms
        total = sum(averages.values())
        rows = [
            {
                "name": name,
                "timeMs": ms * self.runs,
                "averageMs": ms,
                "medianMs": float(np.median(self.samples_ms[name])) * len(self.samples_ms[name]) / self.runs,
                "percentage": 100 * ms / total,
            }
            for name, ms in averages.items()
        ]
        return [{"count": self.runs}, *rows]


def profile_layers(engine: Engine, feeds: Mapping[str, np.ndarray]) -> LayerProfile:
    """Runs an engine under TensorRT's profiler, and reads its layers from the engine inspector."""
    trt = engine.session.lib.trt
    times: dict[str, list[float]] = defaultdict(list)

    class Profiler(trt.IProfiler):  # type: ignore[name-defined]
        def report_layer_time(self, layer_name: str, ms: float) -> None:
            times[layer_name].append(ms)

    arrays, point = read_inputs(engine.inputs, feeds)
    stream, profiler = InferenceStream(engine.session, engine.pool, max_graphs=1, use_graphs=False), Profiler()
    try:
        for run in range(_RUNS + 1):
            stream.submit(arrays, point)
            stream.finish()
            if run == 0:
                stream.context(point).native.profiler = profiler
        inspector = engine.session.engine.create_engine_inspector()
        inspector.execution_context = stream.context(point).native
        text = inspector.get_engine_information(trt.LayerInformationFormat.JSON)
        del inspector
    finally:
        stream.close()
    return LayerProfile(dict(times), _RUNS, json.loads(text or "{}", strict=False))
