"""Times whole generations on the host's clock, as a user would wait for them."""

from __future__ import annotations

import dataclasses
import time
from dataclasses import dataclass

import numpy as np

from pipeline.config.speed import BenchmarkSettings
from pipeline.runtime.generation import loop
from pipeline.runtime.generation.options import GenerationOptions
from pipeline.runtime.generation.prompts import Prompt
from pipeline.runtime.generation.step_runner import StepRunner


@dataclass(frozen=True)
class GenerationTimes:
    """Holds when each generation started, gave its first token and gave its last."""

    start_ms: np.ndarray
    first_token_ms: np.ndarray
    end_ms: np.ndarray
    new_tokens: int


def without_end(options: GenerationOptions) -> GenerationOptions:
    """Returns options under which every generation has the same length."""
    return dataclasses.replace(options, eos_token_id=(), forced_eos_token_id=())


def measure(
    runner: StepRunner, prompt: Prompt, options: GenerationOptions, benchmark: BenchmarkSettings
) -> GenerationTimes:
    """Generates from one prompt again and again, past any end token."""
    options, rows = without_end(options), list[tuple[float, float, float]]()
    for _ in range(2):  # compiles the kernels, and captures the CUDA graphs
        (tokens,) = loop.generate(runner, [prompt], options)
    origin = time.perf_counter()

    def now_ms() -> float:
        return (time.perf_counter() - origin) * 1000

    while len(rows) < benchmark.iterations or rows[-1][-1] - rows[0][0] < benchmark.duration_s * 1000:
        start_ms = now_ms()
        arrivals_ms = [now_ms() for _ in loop.stream(runner, [prompt], options)]
        if start_ms >= benchmark.warmup_ms:
            rows.append((start_ms, arrivals_ms[0], arrivals_ms[-1]))
    starts, firsts, ends = np.array(rows).T
    return GenerationTimes(starts, firsts, ends, len(tokens))
