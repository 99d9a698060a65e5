"""Takes one graph through the stages. They and the searches do the work, and only this module loops over attempts."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from pipeline.build.build_stage import BuildResult
from pipeline.config import budget
from pipeline.config.settings import Settings
from pipeline.core import files
from pipeline.core.errors import InputError
from pipeline.core.record.benchmark import BenchmarkFacts
from pipeline.core.record.run import RunRecord, RuntimeOptions
from pipeline.core.record.run_memory import memory_of
from pipeline.core.record.stage_result import StageResult
from pipeline.core.record.step import NOT_SELECTED, Skip
from pipeline.job_context import JobContext
from pipeline.report.run_recorder import RunRecorder
from pipeline.verify.evaluation import Attempt, Evaluation, Proposal, RunStage, evaluate
from pipeline.verify.repair import workarounds


def run_stages(attempt: Attempt, recorder: RunRecorder, run_stage: RunStage) -> Evaluation:
    """Builds, verifies, repairs, tunes and times a parsed model. Returns the last attempt, or raises its error."""
    settings = attempt.settings
    while True:
        recorder.update(runtime=runtime_options(settings))
        evaluation = evaluate(attempt, settings, verify_if=_needs_verifying, run_stage=run_stage)
        proposal = _examine(evaluation, recorder)
        if proposal.settings is None:
            break
        recorder.next_attempt()
        attempt, settings = evaluation.attempt.with_reason(proposal.reason), proposal.settings
    stop_if_failed(proposal, settings)
    record_benchmark(recorder, settings, _benchmark, evaluation.attempt, evaluation.built)
    return evaluation


def record_benchmark(
    recorder: RunRecorder, settings: Settings, benchmark: Callable[..., StageResult[BenchmarkFacts]], *arguments: object
) -> None:
    """Runs the benchmark stage, and records the objective that it gives."""
    timed = recorder.step("benchmark", benchmark, *arguments)
    stop_if_failed(timed, settings)
    recorder.update(objective=_objective(recorder.record, settings))


def _objective(record: RunRecord, settings: Settings) -> float | None:
    """Returns what a sweeper minimizes: the median latency, the time per sample or the error. None if over a limit."""
    timed, memory = record.benchmark.facts, memory_of(record)
    if not (timed and budget.excess(settings, timed.latency_ms.median, memory.total if memory else 0).fits):
        return None
    if settings.tuning.objective == "accuracy":
        error = record.verify.facts.engine.rms_error if record.verify.facts else None
        return None if error is None else max(error, sys.float_info.min)  # a sweep takes 0 for no result
    return timed.latency_ms.median if settings.tuning.objective == "latency" else 1000 / timed.samples_per_s


def _needs_verifying(attempt: Attempt, built: BuildResult) -> bool:
    """Says whether to verify an engine. One that is known to be wrong gets its recorded workaround at once."""
    return "verify" in attempt.settings.stages and not workarounds.recorded(attempt, built)


def _examine(evaluation: Evaluation, recorder: RunRecorder) -> Proposal[Any]:
    """Asks the search that fits the outcome for better settings. Searches load onnx, so each is imported on use."""
    attempt, built, verified = evaluation.attempt, evaluation.built, evaluation.verified
    if built.error:
        from pipeline.verify.repair import build_failures

        return recorder.amend("build", build_failures.search, attempt, built)
    if verified is None and (workaround := workarounds.recorded(attempt, built)):
        return workarounds.propose(attempt, built.step, workaround)
    stop_if_failed(built, attempt.settings)
    if verified is None:
        recorder.step("verify", StageResult, Skip(NOT_SELECTED).step())
    elif verified.error:
        from pipeline.verify.repair import mismatches

        return recorder.amend("verify", mismatches.search, attempt, built, verified)
    else:
        stop_if_failed(verified, attempt.settings)
    if attempt.settings.tune:
        from pipeline.tuning import tuner

        return recorder.amend("tuning", tuner.tune, attempt, built)
    return Proposal(built.step)


def _benchmark(attempt: Attempt, built: BuildResult) -> StageResult[BenchmarkFacts]:
    """Times the engine, or says why that is skipped. The benchmark loads numpy, so it is imported only to run."""
    if "benchmark" not in attempt.settings.stages:
        return StageResult(Skip(NOT_SELECTED).step())
    options = attempt.settings.benchmark
    point = attempt.samples.source.point_to_time(options.shapes)
    if built.cannot_run:
        return StageResult(built.cannot_run.step())
    from pipeline.tuning.benchmark import BenchmarkSpec, run_benchmark

    assert built.plan
    return run_benchmark(BenchmarkSpec(attempt.samples, options, point, built.plan, built.graph), attempt.context)


def stop_if_failed(result: StageResult[Any], settings: Settings) -> None:
    """Raises a stage's error, or one for a stage that was skipped though `require_gpu` is set."""
    if result.error:
        raise result.error
    if settings.require_gpu and result.step.wants_gpu:
        raise _gpu_required(result.step.reason)


def check_gpu(settings: Settings, context: JobContext) -> None:
    """Refuses `require_gpu=true` at once on a host where a stage would be skipped."""
    host = context.host
    needs_gpu = {"verify", "benchmark"} | (set() if host.can.builds_without_gpu and not settings.tune else {"build"})
    if settings.require_gpu and host.no_gpu and needs_gpu & set(settings.stages):
        raise _gpu_required(host.no_gpu)


def _gpu_required(reason: str) -> InputError:
    fix = "run on a host with a suitable GPU, or set require_gpu=false."
    return InputError(f"require_gpu=true, but {reason}.", fix)


def runtime_options(settings: Settings) -> RuntimeOptions:
    """Returns what the record keeps for `open_engine`."""
    cache, plugins = files.plain(settings.timing_cache), tuple(map(str, settings.builder.plugins))
    return RuntimeOptions(cache, plugins, settings.benchmark.cuda_graph, settings.benchmark.streams)
