"""Runs one job from top to bottom. Stages and searches do the work, and only this module loops over attempts."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from pipeline.build.build_stage import BuildResult
from pipeline.config import unused
from pipeline.config.resolved import Config
from pipeline.config.settings import Settings
from pipeline.core import files
from pipeline.core.credentials import without_secrets
from pipeline.core.errors import InputError, expected
from pipeline.core.overrides import Values
from pipeline.core.process import ChildProcess, Progress
from pipeline.core.record.benchmark import BenchmarkFacts
from pipeline.core.record.folder import RunFolder
from pipeline.core.record.run import RunRecord, RuntimeOptions
from pipeline.core.record.stage_result import StageResult
from pipeline.core.record.step import NOT_SELECTED, Skip
from pipeline.deploy import verify_export
from pipeline.deploy.release_job import ReleaseJob
from pipeline.job_context import JobContext
from pipeline.report.run_recorder import PENDING, RunRecorder
from pipeline.verify.evaluation import Attempt, Evaluation, Proposal, RunStage, evaluate, parse
from pipeline.verify.repair import workarounds

log = logging.getLogger(__name__)


def run(
    values: Values,
    path: Path,
    progress: Progress = lambda *update: None,
    *,
    watched: bool = False,
    swept: Sequence[str] = (),
) -> RunRecord:
    """Runs the resolved config into a folder. Failures are in the record, not raised."""
    if isinstance(baseline := values.get("baseline"), str) and path.resolve() == _folder_of(baseline):
        raise InputError("the baseline is this run's own folder, and would be overwritten.", "change hydra.run.dir.")
    folder, child, failure = RunFolder(path), ChildProcess("TensorRT"), None
    folder.clear(values)
    recorder = RunRecorder(folder, values, watched=watched)
    with recorder.logging():
        try:
            folder.write("config.yaml", files.as_yaml(values).encode())
            config = verify_export.with_export_settings(Config(values))
            release = ReleaseJob(config.settings, recorder, swept)
            if release.is_current:
                release.skip_stages()
            else:
                with release.building():
                    context = JobContext.start(config.settings, child, progress)
                    recorder.follow(context)
                    _run_stages(config, context, recorder, release)
                    release.gate_and_export()
        except (Exception, KeyboardInterrupt) as error:
            failure = error
            log.info("The run stopped: %s", error, exc_info=expected(error) is None)
        finally:
            child.retire()
        return recorder.finish(failure)


def _run_stages(config: Config, context: JobContext, recorder: RunRecorder, release: ReleaseJob) -> None:
    settings = config.settings
    _check_gpu(settings, context)
    for note in unused.notes(settings):
        context.note(note)
    recorder.update(tuning=PENDING if settings.tune else None)
    run_stage: RunStage = recorder.step
    if settings.model.needs_converting:
        config, run_stage = _convert(config, context, recorder)
        settings = config.settings
    attempt = Attempt(settings, parse(settings, context, run_stage), context, config, recorder.folder.path)
    release.check_parsed()
    while True:
        recorder.update(runtime=_runtime(settings))
        evaluation = evaluate(attempt, settings, verify_if=_needs_verifying, run_stage=run_stage)
        proposal = _examine(evaluation, recorder)
        if proposal.settings is None:
            break
        recorder.next_attempt()
        attempt, settings = evaluation.attempt.with_reason(proposal.reason), proposal.settings
    _stop_if_failed(proposal, settings)
    timed = recorder.step("benchmark", _benchmark, evaluation.attempt, evaluation.built)
    _stop_if_failed(timed, settings)
    recorder.update(
        objective=timed.step.facts
        and timed.step.facts.objective_ms(settings.tuning.objective, settings.tuning.latency_cap_ms)
    )


def _convert(config: Config, context: JobContext, recorder: RunRecorder) -> tuple[Config, RunStage]:
    """Converts a checkpoint, as part of the parse stage.

    Returns the config of its ONNX graph, and a way to run stages that keeps the conversion in the record.
    """
    from pipeline.sources.checkpoints import conversion

    converted = recorder.amend("parse", conversion.convert, config, context)
    recorder.update(
        config=without_secrets(converted.config.values), parse=replace(PENDING, seconds=recorder.record.parse.seconds)
    )

    def run_stage(name: str, *call: Any) -> Any:
        result = recorder.step(name, *call)
        recorder.update(parse=converted.described_in(recorder.record.parse))
        return result

    return converted.config, run_stage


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
    _stop_if_failed(built, attempt.settings)
    if verified is None:
        recorder.step("verify", StageResult, Skip(NOT_SELECTED).step())
    elif verified.error:
        from pipeline.verify.repair import mismatches

        return recorder.amend("verify", mismatches.search, attempt, built, verified)
    else:
        _stop_if_failed(verified, attempt.settings)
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


def _stop_if_failed(result: StageResult[Any], settings: Settings) -> None:
    if result.error:
        raise result.error
    if settings.require_gpu and result.step.wants_gpu:
        raise _gpu_required(result.step.reason)


def _check_gpu(settings: Settings, context: JobContext) -> None:
    host = context.host
    needs_gpu = {"verify", "benchmark"} | (set() if host.can.builds_without_gpu and not settings.tune else {"build"})
    if settings.require_gpu and host.no_gpu and needs_gpu & set(settings.stages):
        raise _gpu_required(host.no_gpu)


def _gpu_required(reason: str) -> InputError:
    fix = "run on a host with a suitable GPU, or set require_gpu=false."
    return InputError(f"require_gpu=true, but {reason}.", fix)


def _runtime(settings: Settings) -> RuntimeOptions:
    cache, plugins = files.plain(settings.timing_cache), tuple(map(str, settings.builder.plugins))
    return RuntimeOptions(cache, plugins, settings.benchmark.cuda_graph, settings.benchmark.streams)


def _folder_of(baseline: str) -> Path | None:
    try:
        path = files.match_case(files.user_path(baseline.strip())).resolve()
    except (InputError, ValueError):  # reading the settings reports it
        return None
    return path.parent if path.is_file() else path
