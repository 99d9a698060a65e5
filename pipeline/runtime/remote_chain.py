"""Runs a chain inside the TensorRT process, on engines that are loaded there."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pipeline.config.speed import BenchmarkSettings
from pipeline.core.record.gpu import Gpu
from pipeline.core.record.parts import ChainLayout
from pipeline.core.time_limits import HOUR_S, limited
from pipeline.runtime import remote
from pipeline.runtime.chain import Chain
from pipeline.runtime.timer import TimingSamples
from pipeline.trt.cuda import devices

_CALLS_TIMED_BY_PART = 10
_HANGS = "look for a Loop that never ends, or else try another precision or TensorRT release, as a kernel may hang."


@dataclass(frozen=True)
class ChainFiles:
    """Names the files of a chain, by part."""

    layout: ChainLayout
    plans: dict[str, Path]
    graphs: dict[str, Path]

    def open(self) -> Chain:
        """Returns the chain of the loaded engines. It must not be closed, since they stay loaded."""
        return Chain(self.layout, {name: remote.loaded_engine(plan) for name, plan in self.plans.items()}, self.graphs)


@limited("running the chain", lambda files, cases: remote.RUN_LIMIT_S * (1 + len(cases)), _HANGS)
def check(files: ChainFiles, cases: list[dict[str, np.ndarray]]) -> list[dict[str, np.ndarray]]:
    """Returns the outputs for each case. Each is the second run's, since from then on CUDA graphs are what runs.

    The steps on onnxruntime are opened as the reference is, so that both sides draw the same random numbers.
    """
    from pipeline.graph.execution import cpu

    chain, outputs = files.open(), []
    with contextlib.ExitStack() as stack:
        for engine in chain.engines.values():
            stack.enter_context(remote.checking(engine))
        cpu_steps = {name: stack.enter_context(cpu.open_file(path)) for name, path in files.graphs.items()}
        for feeds in cases:
            chain.run(dict(feeds), {}, cpu_steps)
            outputs.append(chain.run(dict(feeds), {}, cpu_steps))
    return outputs


@limited("timing the chain", lambda files, feeds, options, gpu: HOUR_S + 2 * options.duration_s, _HANGS)
def measure(
    files: ChainFiles, feeds: Mapping[str, np.ndarray], options: BenchmarkSettings, gpu: Gpu
) -> tuple[TimingSamples, dict[str, float]]:
    """Times whole calls, and then each part within a call. Returns those samples, and each part's median."""
    chain, rows = files.open(), list[tuple[float, ...]]()
    for _ in range(2):  # compiles the kernels, and captures the CUDA graphs
        chain(feeds)
    origin = time.perf_counter()
    while len(rows) < options.iterations or rows[-1][-1] - rows[0][0] < options.duration_s * 1000:
        start_ms = (time.perf_counter() - origin) * 1000
        chain(feeds)
        end_ms = (time.perf_counter() - origin) * 1000
        if start_ms >= options.warmup_ms:
            rows.append((start_ms, 0, end_ms - start_ms, 0, 0, end_ms))
    clocks, sessions = devices.clocks(gpu), [engine.session for engine in chain.engines.values()]
    memory = {"scratch": sum(session.scratch_bytes for session in sessions)}
    if sessions:
        memory["device_in_use"] = gpu.memory_bytes - sessions[0].cuda.free_bytes()
    can_capture = bool(sessions) and options.cuda != "pycuda"
    return TimingSamples(np.array(rows), can_capture, 0, memory, clocks), _time_by_part(chain, feeds)


def _time_by_part(chain: Chain, feeds: Mapping[str, np.ndarray]) -> dict[str, float]:
    times_ms: dict[str, list[float]] = defaultdict(list)
    last = 0.0

    def note_time(part: str) -> None:
        nonlocal last
        times_ms[part].append(((now := time.perf_counter()) - last) * 1000)
        last = now

    for _ in range(_CALLS_TIMED_BY_PART):
        last = time.perf_counter()
        chain.run(dict(feeds), {}, after_step=note_time)
    return {part: statistics.median(times) for part, times in times_ms.items()}
