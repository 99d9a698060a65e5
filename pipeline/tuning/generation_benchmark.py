"""Runs the benchmark stage of a generative model: time to the first token, tokens a second, and memory."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping

import numpy as np
from msgspec.structs import replace

from pipeline.cache.plans import PlanFile
from pipeline.config.settings import Settings
from pipeline.core.record.benchmark import BenchmarkFacts, GenerationSpeed
from pipeline.core.record.generation import INPUT_IDS, GenerationLayout
from pipeline.core.record.stage_result import StageResult
from pipeline.core.record.step import Step
from pipeline.core.signature.shapes import Point
from pipeline.job_context import JobContext
from pipeline.runtime import engine_loading, statistics
from pipeline.runtime.generation import remote
from pipeline.runtime.generation.options import GenerationOptions
from pipeline.runtime.generation.prompts import Prompt
from pipeline.runtime.generation.step_runner import DECODER
from pipeline.runtime.timer import TimingSamples
from pipeline.tuning.benchmark import sample_files, summarize


def benchmark(
    plans: Mapping[str, PlanFile],
    layout: GenerationLayout,
    prompt: Prompt,
    options: GenerationOptions,
    settings: Settings,
    context: JobContext,
) -> StageResult[BenchmarkFacts]:
    """Times `generation.max_new_tokens` tokens from one prompt. The latency is that of the whole generation."""
    if not settings.benchmark.transfers or settings.benchmark.streams > 1:
        context.note("benchmark.transfers and .streams apply to each part alone. Generations are timed one at a time.")
    method = dataclasses.replace(settings.benchmark, transfers=True, streams=1)
    options = options.changed(max_new_tokens=settings.generation.max_new_tokens)
    paths = {name: plan.path for name, plan in plans.items()}
    with contextlib.ExitStack() as stack:
        for plan in plans.values():
            stack.enter_context(engine_loading.loaded(plan, context))
        with context.gpu_alone():
            context.progress("timing", 0, None)
            measured = context.child.call(remote.measure, paths, layout, prompt, options, method, context.host.gpu)
    if method.cuda_graph and not measured.cuda_graph and measured.times.new_tokens > 1:
        context.note("timed without a CUDA graph: the decoder's step could not be captured.")
    times, memory = measured.times, dict(measured.memory_bytes)
    zeros = np.zeros_like(times.start_ms)
    samples = np.column_stack([times.start_ms, zeros, times.end_ms - times.start_ms, zeros, zeros, times.end_ms])
    engine_bytes = sum(path.stat().st_size for path in paths.values())
    later_ms = float(np.median(times.end_ms - times.first_token_ms))
    speed = GenerationSpeed(
        prompt_tokens=prompt.encoder_inputs[INPUT_IDS].size if layout.encoder_lengths else len(prompt.tokens),
        new_tokens=times.new_tokens,
        sampled=options.samples,
        first_token_ms=statistics.latency_stats(times.first_token_ms - times.start_ms),
        tokens_per_s=1000 * (times.new_tokens - 1) / later_ms if times.new_tokens > 1 else None,
        memory_bytes=engine_bytes + memory["buffers"] + memory["scratch"] + memory["contexts"],
        engine_bytes=engine_bytes,
        cache_bytes=measured.cache_bytes,
    )
    timing = TimingSamples(samples, measured.cuda_graph, 0, memory, measured.clocks)
    shapes: Point = {name: array.shape for name, array in prompt.encoder_inputs.items()}
    facts = summarize(timing, method, shapes or {INPUT_IDS: (1, len(prompt.tokens))}, batch=1)
    facts = replace(facts, generation=speed, runtime_cache=context.first_loads.get(paths[DECODER]))
    return StageResult(Step("passed", facts), files=sample_files(timing, method))
