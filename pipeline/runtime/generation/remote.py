"""Generates inside the TensorRT process, with engines that `runtime.remote` has loaded."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.config.speed import BenchmarkSettings
from pipeline.core.record.generation import GenerationLayout
from pipeline.core.record.gpu import Gpu
from pipeline.core.time_limits import HOUR_S, limited
from pipeline.runtime import remote
from pipeline.runtime.generation import loop, timing
from pipeline.runtime.generation.gpu_runner import GpuStepRunner
from pipeline.runtime.generation.options import GenerationOptions
from pipeline.runtime.generation.prompts import Prompt
from pipeline.runtime.generation.results import GeneratedTokens
from pipeline.trt.cuda import devices

Plans = Mapping[str, Path]  # by the parts' names
_generates = limited(
    "generating", lambda *arguments: HOUR_S, "use fewer prompts or a smaller generation.max_new_tokens."
)


def _runner(plans: Plans, layout: GenerationLayout, *, cuda_graphs: bool = True) -> contextlib.closing[GpuStepRunner]:
    sessions = {name: remote.loaded_engine(plan).session for name, plan in plans.items()}
    return contextlib.closing(GpuStepRunner(layout, sessions, cuda_graphs=cuda_graphs))


@_generates
def generate(
    plans: Plans, layout: GenerationLayout, prompts: Sequence[Prompt], options: GenerationOptions
) -> list[GeneratedTokens]:
    """Runs `loop.generate` on the engines."""
    with _runner(plans, layout) as runner:
        return loop.generate(runner, prompts, options)


@_generates
def teacher_force(
    plans: Plans, layout: GenerationLayout, prompts: Sequence[Prompt], continuations: Sequence[Sequence[int]]
) -> list[np.ndarray]:
    """Runs `loop.teacher_force` on the engines."""
    with _runner(plans, layout) as runner:
        return loop.teacher_force(runner, prompts, continuations)


@dataclass(frozen=True)
class MeasuredGeneration:
    """Holds the times of a benchmark, and the state of the GPU at its end."""

    times: timing.GenerationTimes
    cuda_graph: bool
    memory_bytes: dict[str, int]
    cache_bytes: int
    clocks: dict[str, Any]


@limited("timing the generation", lambda *arguments: 3 * HOUR_S, "use a smaller generation.max_new_tokens.")
def measure(
    plans: Plans,
    layout: GenerationLayout,
    prompt: Prompt,
    options: GenerationOptions,
    benchmark: BenchmarkSettings,
    gpu: Gpu,
) -> MeasuredGeneration:
    """Runs `timing.measure` on the engines."""
    with _runner(plans, layout, cuda_graphs=benchmark.cuda_graph) as runner:
        times = timing.measure(runner, prompt, options, benchmark)
        in_use = gpu.memory_bytes - runner.cuda.free_bytes()  # first, since measuring the contexts adds some
        return MeasuredGeneration(
            times,
            cuda_graph=runner.step_graph is not None,
            memory_bytes=runner.memory_bytes() | {"device_in_use": in_use},
            cache_bytes=runner.cache_bytes,
            clocks=devices.clocks(gpu),
        )
