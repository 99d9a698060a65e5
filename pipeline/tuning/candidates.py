"""Builds tuning candidates and times them against each other.

Each worker builds and compiles in a TensorRT process of its own, so that a crash costs one candidate. Only the timings
take turns, and only they hold the GPU.
"""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import psutil

from pipeline.build.build_stage import BuildResult
from pipeline.cache.plans import PlanFile
from pipeline.cache.runtime_caches import RuntimeCache
from pipeline.config.settings import Settings
from pipeline.core import system
from pipeline.core.errors import BuildError, PipelineError
from pipeline.core.process import ChildProcess, in_background
from pipeline.core.units import GIB
from pipeline.job_context import JobContext
from pipeline.runtime import remote, statistics
from pipeline.runtime.timer import TimingSamples
from pipeline.trt import library
from pipeline.tuning import benchmark
from pipeline.tuning.tuning_options import LayerTimeShares
from pipeline.verify.evaluation import Attempt, evaluate

_ROUNDS = 7
_ROUND_SECONDS = 0.03
_ROUND_ITERATIONS = 5
_MOST_WORKERS = 8
_PROCESS_BYTES = GIB  # of TensorRT and a CUDA context, on the host and on the GPU
_COPIES = 12  # of the plan, in a worker's graphs, onnxruntime's session and TensorRT's builder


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
    """Records how a candidate did against another."""

    candidate: Candidate
    speedup: float
    wins: bool  # by more than the noise
    latency_ms: float
    saved_ms: float


class CandidateBenchmarker:
    """Builds candidates in worker processes, and times each against a base."""

    def __init__(self, attempt: Attempt, built: BuildResult) -> None:
        self._attempt, self._context, self._plain = attempt, attempt.context, Candidate(attempt.settings, built)
        self._deadline = time.monotonic() + attempt.settings.tuning.budget_s
        point = attempt.samples.source.point_to_time(attempt.settings.benchmark.shapes)
        self._feeds = benchmark.feeds_at(attempt.samples, point)
        count = attempt.settings.tuning.workers or _workers(self._plain.plan, self._context)
        self._workers = [ChildProcess("TensorRT") for _ in range(count)]

    def close(self) -> None:
        """Ends the worker processes."""
        for worker in self._workers:
            worker.retire()

    @property
    def out_of_time(self) -> bool:
        """Returns whether `tuning.budget_s` is used up."""
        return time.monotonic() >= self._deadline

    def plain(self) -> Candidate:
        """Loads the engine that has no changes, and returns it."""
        return self._loaded(self._plain, self._context.child, self._stored(self._plain))

    def profile(self, candidate: Candidate) -> tuple[LayerTimeShares, float]:
        """Returns a candidate's layer times, and its cost in milliseconds.

        The process ends afterwards, since CUPTI would slow what it timed later.
        """
        with contextlib.closing(self._workers[-1]) as worker:
            self._loaded(candidate, worker, candidate.kernels)
            with self._context.gpu_alone():
                cost_ms = self._cost_ms(self._time_once(candidate, worker))
            options = candidate.settings.benchmark
            context = dataclasses.replace(self._context, child=worker)
            return LayerTimeShares.of(*benchmark.profile(candidate.plan, self._feeds, options, context)), cost_ms

    def compare_all(
        self, base: Candidate, variants: Sequence[Settings], kernels: bytes | None
    ) -> list[TimingComparison | str | None]:
        """Builds a candidate with each of these settings, and times it against the base.

        Each result is a comparison, the reason why there is none, or None if the time ran out first.
        """
        results: list[TimingComparison | str | None] = [None] * len(variants)
        pending = deque(enumerate(variants))

        def work(worker: ChildProcess) -> None:
            while not self.out_of_time:
                try:
                    index, settings = pending.popleft()
                except IndexError:
                    return
                try:
                    results[index] = self._try(base, settings, kernels, worker)
                except PipelineError as error:
                    worker.close()  # a CUDA error can spoil the whole process
                    results[index] = f"failed: {error.message}"
                self._context.progress("tuning", sum(result is not None for result in results), len(results))

        self._context.progress("tuning", 0, len(results))
        for wait in [in_background(work, worker) for worker in self._workers[: len(variants)]]:
            wait()
        return results

    def load_in_main_process(self, candidate: Candidate) -> None:
        """Loads a candidate in the run's own process, and stores its kernels, so that no later stage compiles them."""
        self._loaded(candidate, self._context.child, candidate.kernels)
        if candidate.kernels and (cache := self._cache(candidate)) and cache.data is None:
            with contextlib.suppress(OSError):  # the next stage tries again, and reports it
                cache.save(candidate.kernels, taken=False, context_s=None)

    def compare(self, base: Candidate, candidate: Candidate, child: ChildProcess) -> TimingComparison:
        """Times two engines in short alternating rounds, so that heat and clocks treat both alike.

        `child` is the process that has loaded the candidate.
        """
        main_process = self._context.child
        old: list[TimingSamples] = []
        new: list[TimingSamples] = []
        with self._context.gpu_alone():  # which also keeps workers from calling the run's own process at once
            main_process.call(remote.load, self._context.target(gpu=True), base.plan.path, base.kernels)
            sides = [(base, main_process, old), (candidate, child, new)]
            for turn in range(_ROUNDS):
                for timed, process, timings in reversed(sides) if turn % 2 else sides:
                    timings.append(self._time_once(timed, process))
        old_ms, new_ms = (list(map(self._cost_ms, timings)) for timings in (old, new))
        speedup, wins = statistics.paired_speedup(old_ms, new_ms)
        saved_ms = sorted(old_ms)[_ROUNDS // 2] * (1 - 1 / speedup)
        return TimingComparison(candidate, speedup, wins, statistics.latency_stats(new[-1].latency_ms).median, saved_ms)

    def _try(
        self, base: Candidate, settings: Settings, kernels: bytes | None, worker: ChildProcess
    ) -> TimingComparison:
        in_worker = dataclasses.replace(self._context.quiet(), child=worker, progress=lambda *update: None)
        worker.post(library.load, in_worker.target(gpu=False))  # it starts while the graph is prepared
        attempt = dataclasses.replace(self._attempt, context=in_worker)
        built = evaluate(attempt, settings, verify_if=lambda attempt, built: False).built  # only a winner is verified
        if built.error:
            raise built.error
        if built.cannot_run:
            raise BuildError(built.cannot_run.reason)
        candidate = Candidate(settings, built)
        candidate = self._loaded(candidate, worker, self._stored(candidate) or kernels)
        comparison = self.compare(base, candidate, worker)
        worker.call(remote.unload, candidate.plan.path)
        return comparison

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

    def _time_once(self, candidate: Candidate, child: ChildProcess) -> TimingSamples:
        options = candidate.settings.benchmark
        seconds, iterations = min(options.duration_s, _ROUND_SECONDS), min(options.iterations, _ROUND_ITERATIONS)
        options = dataclasses.replace(options, warmup_ms=250 * seconds, duration_s=seconds, iterations=iterations)
        return child.call(remote.measure, candidate.plan.path, self._feeds, options, None)

    def _cost_ms(self, timing: TimingSamples) -> float:
        # Every candidate copies the same bytes, so for latency the copies would only add noise.
        by_latency = self._attempt.settings.tuning.objective == "latency"
        return (
            statistics.latency_stats(timing.column("compute_ms")).median if by_latency else 1000 / timing.queries_per_s
        )


def _workers(plan: PlanFile, context: JobContext) -> int:
    """Chooses the number of workers.

    Classic TensorRT builds on the GPU, one at a time, so there a second worker only prepares the next graph.
    """
    assert context.host.gpu
    plan_bytes = plan.path.stat().st_size
    limits = (
        _MOST_WORKERS if context.host.can.builds_without_gpu else 2,
        system.usable_cores() // 2,
        psutil.virtual_memory().available // (_PROCESS_BYTES + _COPIES * plan_bytes),
        context.host.gpu.memory_bytes // 2 // (_PROCESS_BYTES + 2 * plan_bytes),
    )
    return max(1, min(limits))
