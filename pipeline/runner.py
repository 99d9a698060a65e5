"""One job, top to bottom. Stages and searches do the work; only this loops over attempts."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pipeline.build.build_stage import BuildResult
from pipeline.config import unused
from pipeline.config.resolved import Config
from pipeline.config.settings import Settings
from pipeline.core import files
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
from pipeline.sources import parse_stage
from pipeline.sources.samples import Samples
from pipeline.verify.evaluation import Attempt, Proposal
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
    """Run the resolved config into a folder. Failures are in the record, not raised."""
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
    attempt = Attempt(config, _parse(settings, context, recorder), context, recorder.folder.path)
    release.check_parsed()
    while True:
        recorder.update(runtime=_runtime(attempt.settings))
        built = recorder.step("build", attempt.build)
        proposal = _examine(attempt, built, recorder)
        if not proposal.overrides:
            break
        recorder.next_attempt()
        before, attempt = attempt, attempt.adopt(proposal)
        if parse_stage.ParseSpec.of(attempt.settings) != parse_stage.ParseSpec.of(before.settings):
            attempt = dataclasses.replace(attempt, samples=_parse(attempt.settings, context, recorder))
    _stop_if_failed(proposal, settings)
    timed = recorder.step("benchmark", _benchmark, attempt, built)
    _stop_if_failed(timed, settings)
    recorder.update(
        objective=timed.step.facts
        and timed.step.facts.objective_ms(settings.tuning.objective, settings.tuning.latency_cap_ms)
    )


def _parse(settings: Settings, context: JobContext, recorder: RunRecorder) -> Samples:
    parsed = recorder.step("parse", parse_stage.run_parse, parse_stage.ParseSpec.of(settings), context)
    return Samples.of(settings, parsed.source, parsed.peak_bytes, context)


def _examine(attempt: Attempt, built: BuildResult, recorder: RunRecorder) -> Proposal[Any]:
    """Verify what was built, and ask the search that fits for something better. Searches load onnx, so only then."""
    if built.error:
        from pipeline.verify.repair import build_failures

        return recorder.amend("build", build_failures.search, attempt, built)
    if known := workarounds.recorded(attempt, built):
        return workarounds.propose(attempt, built.step, known)
    _stop_if_failed(built, attempt.settings)
    if "verify" not in attempt.settings.stages:
        recorder.step("verify", StageResult, Skip(NOT_SELECTED).step())
    elif (verified := recorder.step("verify", attempt.verify, built)).error:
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
