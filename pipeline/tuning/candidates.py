"""Builds whole models as tuning candidates, and times them against each other.

Candidates are built and compiled at the same time. Only the timings take turns, and only they hold the GPU.
"""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pipeline.build import prepared_graph
from pipeline.build.build_stage import BuildResult
from pipeline.cache.plans import PlanFile
from pipeline.cache.runtime_caches import RuntimeCache
from pipeline.config.settings import Settings
from pipeline.config.speed import BenchmarkSettings
from pipeline.core.errors import BuildError
from pipeline.core.process import ChildProcess
from pipeline.core.record.memory import GpuMemory
from pipeline.runtime import engine_loading, remote, statistics
from pipeline.runtime.timer import TimedRounds, TimingSamples
from pipeline.trt import cupti
from pipeline.tuning import benchmark, engine_memory, layer_times
from pipeline.tuning.layer_times import EngineProfile
from pipeline.verify.evaluation import Attempt, evaluate

log = logging.getLogger(__name__)

_ROUNDS = 7
_ROUND_SECONDS = 0.01
_ROUND_ITERATIONS = 5
_MOST_RACES = 4
_QUIET_NOISE = 0.03  # rounds differ by more than this only while another program uses the GPU
_FINAL_SECONDS, _FINAL_WARMUP_MS = 0.3, 100.0


@dataclass(frozen=True)
class Candidate:
    """Holds an engine and the settings that it was built with."""

    settings: Settings
    built: BuildResult
    kernels: bytes | None = None  # a runtime cache that holds its compiled kernels

    @property
    def plan(self) -> PlanFile:
        """Returns the candidate's plan."""
        assert self.built.plan
        return self.built.plan


@dataclass(frozen=True)
class TimingComparison:
    """Records how a candidate did against a base."""

    candidate: Candidate
    speedup: float
    wins: bool  # by more than the noise
    is_disturbed: bool  # the noise stayed too high to rely on the result
    saved_ms: float
    timing: TimingSamples  # the candidate's, as the benchmark would take it
    base_timing: TimingSamples
    memory_bytes: int  # the GPU memory that deploying it takes; 0 unless that has a limit
    base_memory_bytes: int

    @property
    def latency_ms(self) -> float:
        """Returns the candidate's median latency."""
        return float(np.median(self.timing.latency_ms))

    @property
    def base_latency_ms(self) -> float:
        """Returns the base's median latency."""
        return float(np.median(self.base_timing.latency_ms))


class CandidateBenchmarker:
    """Builds, profiles and times whole models at the benchmark's shapes."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self._context = attempt, attempt.context
        self._point = attempt.samples.source.point_to_time(attempt.settings.benchmark.shapes)
        self._feeds = benchmark.feeds_at(attempt.samples, self._point)
        self._by_compute = attempt.settings.tuning.objective != "throughput"
        self._stream_bytes = 0  # the buffers and the context of one stream of one engine, which no candidate changes

    def plain(self, built: BuildResult) -> Candidate:
        """Loads the engine that has no changes, and returns it."""
        candidate = Candidate(self._attempt.settings, built)
        candidate = self._loaded(candidate, self._context.child, self._stored(candidate))
        if candidate.settings.gate.max_memory:
            _, buffers, context = self._context.child.call(remote.stream_memory, candidate.plan.path)
            self._stream_bytes = buffers + context
        return candidate

    def measure(self, candidate: Candidate) -> tuple[float, GpuMemory]:
        """Returns a candidate's median latency and its memory as the benchmark stage would, though in less time."""
        context, options = self._context, candidate.settings.benchmark
        options = dataclasses.replace(
            options,
            duration_s=min(options.duration_s, _FINAL_SECONDS),
            warmup_ms=min(options.warmup_ms, _FINAL_WARMUP_MS),
        )
        self.load_in_main_process(candidate)
        with engine_loading.loaded(candidate.plan, context.quiet()):
            with context.gpu_alone():
                is_uncrowded = bool(engine_loading.uncrowded_results(candidate.plan, self._feeds, context))
                serving = candidate.plan.uncrowded if is_uncrowded and candidate.plan.uncrowded else candidate.plan
                timing = context.child.call(remote.measure, serving.path, self._feeds, options, None)
            memory = engine_memory.measure(candidate.plan, options.streams, context.child)
        if candidate.settings != self._attempt.settings:  # a large model's precisions would not fit side by side
            for plan in reversed(engine_memory.plans_of(candidate.plan)):
                context.child.call(remote.unload, plan.path)
        return float(np.median(timing.latency_ms)), memory

    def profile(self, candidate: Candidate) -> EngineProfile:
        """Returns where a candidate's time goes. CUPTI gets a process of its own, since it slows what follows it."""
        with contextlib.ExitStack() as stack:
            child = self._context.child
            if cupti.is_installed():
                child = stack.enter_context(contextlib.closing(ChildProcess("TensorRT")))
            self._loaded(candidate, child, candidate.kernels)
            options = dataclasses.replace(_round_options(candidate), transfers=False, streams=1)
            with self._context.gpu_alone():
                timing = child.call(remote.measure, candidate.plan.path, self._feeds, options, None)
            context = dataclasses.replace(self._context, child=child)
            layers, kernels = benchmark.profile(candidate.plan, self._feeds, options, context)
        assert candidate.built.graph
        costs = prepared_graph.costs(candidate.built.graph, self._point, self._context)
        joined = layer_times.join(layers, kernels, costs, self._context.host)
        return EngineProfile.of(joined, float(np.median(timing.column("compute_ms"))), layers.streams)

    def build_and_compare(
        self, base: Candidate, settings: Settings, kernels: bytes | None, worker: ChildProcess
    ) -> TimingComparison:
        """Builds a candidate in a worker's process, compiles it starting from these kernels, and times it."""
        started = time.monotonic()
        in_worker = dataclasses.replace(self._context.quiet(), child=worker, progress=lambda *update: None)
        attempt = dataclasses.replace(self._attempt, context=in_worker)
        built = evaluate(attempt, settings, verify_if=lambda attempt, built: False).built  # only a winner is verified
        if built.error:
            raise built.error
        if built.cannot_run:
            raise BuildError(built.cannot_run.reason)
        built_at, candidate = time.monotonic(), Candidate(settings, built)
        candidate = self._loaded(candidate, worker, self._stored(candidate) or kernels)
        compiled_at = time.monotonic()
        comparison = self.compare(base, candidate, worker)
        if candidate.plan.path != base.plan.path:
            worker.call(remote.unload, candidate.plan.path)
        seconds = (built_at - started, compiled_at - built_at, time.monotonic() - compiled_at)
        log.info(
            "A candidate at %.3fx took %.1f s to build, %.1f s to compile and %.1f s to time.",
            comparison.speedup,
            *seconds,
        )
        return comparison

    def load_in_main_process(self, candidate: Candidate) -> None:
        """Loads a candidate in the run's own process, and stores its kernels, so that no later stage compiles them."""
        self._loaded(candidate, self._context.child, candidate.kernels)
        if candidate.kernels and (cache := self._cache(candidate)) and cache.data is None:
            with contextlib.suppress(OSError):  # the next stage tries again, and reports it
                cache.save(candidate.kernels, taken=False, context_s=None)

    def compare(self, base: Candidate, candidate: Candidate, child: ChildProcess) -> TimingComparison:
        """Times two engines in one process, which has loaded the candidate already."""
        child.call(remote.load, self._context.target(gpu=True), base.plan.path, base.kernels)
        child.call(remote.compile_kernels, base.plan.path, self._feeds)
        plans = [(timed.plan.path, _round_options(timed)) for timed in (base, candidate)]
        old, new = self._quietest_race(plans, child)
        old_ms, new_ms = self._costs_ms(old), self._costs_ms(new)
        speedup, wins = statistics.paired_speedup(old_ms, new_ms)
        saved_ms = float(np.median(old_ms)) * (1 - 1 / speedup)
        return TimingComparison(
            candidate,
            speedup,
            wins,
            is_disturbed=statistics.paired_noise(old_ms, new_ms) > _QUIET_NOISE,
            saved_ms=saved_ms,
            timing=new.as_asked,
            base_timing=old.as_asked,
            memory_bytes=self._memory_bytes(candidate, new.as_asked),
            base_memory_bytes=self._memory_bytes(base, old.as_asked),
        )

    def _quietest_race(self, plans: list[tuple[Path, BenchmarkSettings]], child: ChildProcess) -> list[TimedRounds]:
        """Races two engines again while their rounds disagree, and returns the race in which they agree best."""
        races: dict[float, list[TimedRounds]] = {}  # by their noise
        for _ in range(_MOST_RACES):
            with self._context.gpu_alone():
                race = child.call(remote.measure_in_turns, plans, self._feeds, _ROUNDS, self._by_compute)
            races[statistics.paired_noise(*map(self._costs_ms, race))] = race
            if min(races) <= _QUIET_NOISE:
                break
        return races[min(races)]

    def _memory_bytes(self, candidate: Candidate, timing: TimingSamples) -> int:
        """Adds up a raced engine's memory. A detector's second engine is taken to need the scratch of its first."""
        if not candidate.settings.gate.max_memory:
            return 0
        working = timing.memory_bytes["scratch"] + self._stream_bytes * candidate.settings.benchmark.streams
        return sum(plan.path.stat().st_size + working for plan in engine_memory.plans_of(candidate.plan))

    def _loaded(self, candidate: Candidate, child: ChildProcess, kernels: bytes | None) -> Candidate:
        """Loads a candidate and compiles its kernels.

        Engines of one model have most of their kernels in common, so any one's cache saves most of the compiling.
        """
        child.call(remote.load, self._context.target(gpu=True), candidate.plan.path, kernels)
        child.call(remote.compile_kernels, candidate.plan.path, self._feeds)
        return dataclasses.replace(candidate, kernels=child.call(remote.runtime_cache, candidate.plan.path)[0])

    def _cache(self, candidate: Candidate) -> RuntimeCache | None:
        host, location = self._context.host, self._context.caches
        if location is None or not host.can.compiles_at_run_time:
            return None
        return RuntimeCache(location, candidate.plan.sha256, host.origin)

    def _stored(self, candidate: Candidate) -> bytes | None:
        cache = self._cache(candidate)
        return cache.data if cache else None

    def _costs_ms(self, timed: TimedRounds) -> list[float]:
        if self._by_compute:
            return [float(np.median(timing.column("compute_ms"))) for timing in timed.rounds]
        return [1000 / timing.queries_per_s for timing in timed.rounds]


def _round_options(candidate: Candidate) -> BenchmarkSettings:
    """Returns the candidate's benchmark settings, shortened to one round of a race."""
    options = candidate.settings.benchmark
    # Throughput counts the gaps between iterations too, so it needs more of them.
    longest_s = _ROUND_SECONDS * (3 if candidate.settings.tuning.objective == "throughput" else 1)
    seconds, iterations = min(options.duration_s, longest_s), min(options.iterations, _ROUND_ITERATIONS)
    return dataclasses.replace(options, warmup_ms=250 * seconds, duration_s=seconds, iterations=iterations)
