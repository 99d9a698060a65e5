"""Generates inside the TensorRT process, with engines that `runtime.remote` has loaded."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from pipeline.core.record.generation import GenerationLayout
from pipeline.core.time_limits import HOUR_S, limited
from pipeline.runtime import remote
from pipeline.runtime.generation import loop
from pipeline.runtime.generation.gpu_runner import GpuStepRunner
from pipeline.runtime.generation.options import GenerationOptions
from pipeline.runtime.generation.prompts import Prompt
from pipeline.runtime.generation.results import GeneratedTokens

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
