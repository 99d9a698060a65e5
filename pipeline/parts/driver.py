"""Runs the stages of a model in several parts: a job for each part, then the check and the timing of the whole."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from pipeline import engine_job
from pipeline.config.resolved import Config
from pipeline.config.settings import Settings
from pipeline.core.errors import GraphRefusedError, InputError, PipelineError
from pipeline.core.record.benchmark import BenchmarkFacts
from pipeline.core.record.parse import ParseFacts
from pipeline.core.record.stage_result import StageResult
from pipeline.core.record.step import NOT_SELECTED, Skip, Step
from pipeline.job_context import JobContext
from pipeline.parts import after_refusal, kinds, totals
from pipeline.parts.chain_model import ChainModel
from pipeline.parts.multipart_model import BuiltPart, BuiltParts, MultipartModel, cannot_run
from pipeline.parts.part_jobs import PartFailedError, PartJobs
from pipeline.report.run_recorder import PENDING, RunRecorder
from pipeline.verify.evaluation import RunStage


@dataclass(frozen=True)
class ParsedParts(StageResult[ParseFacts]):
    """Holds a model in several parts, or None where the parse stage is to go on with a single one."""

    model: MultipartModel | None = None


def parse(settings: Settings, context: JobContext, refusal: GraphRefusedError | None = None) -> ParsedParts:
    """Reads the model if it is in several parts, or divides one that TensorRT has refused as a single engine."""
    model = after_refusal.divide(refusal, settings, context) if refusal else kinds.parse(settings, context)
    if model is None:
        return ParsedParts(PENDING)
    if settings.engine:
        raise InputError(
            "engine= supplies one plan, and this model is in several parts.",
            "leave it out: engines that the store has are not built again.",
        )
    if settings.export.to:
        raise InputError(
            "a model in several parts cannot be exported yet.", "leave out export.to, and open the run's folder."
        )
    return ParsedParts(Step("passed", model.facts), model)


def run_stages(
    model: MultipartModel, config: Config, context: JobContext, recorder: RunRecorder, run_stage: RunStage
) -> None:
    """Runs the stages after parse. A failure is raised, once it is in the record."""
    settings = config.settings
    recorder.update(runtime=engine_job.runtime_options(settings))
    model, built = _build(model, config, context, recorder)
    engine_job.stop_if_failed(run_stage("build", totals.build, recorder.record.parts, settings), settings)
    if settings.tune:
        recorder.amend("tuning", totals.tuning, recorder.record.parts, built, config, recorder.folder.path)
    if "verify" in settings.stages:
        engine_job.stop_if_failed(run_stage("verify", model.verify, built, context), settings)
    else:
        run_stage("verify", StageResult, Skip(NOT_SELECTED).step())
    engine_job.record_benchmark(recorder, settings, _benchmark, model, built, settings, context)


def _build(
    model: MultipartModel, config: Config, context: JobContext, recorder: RunRecorder
) -> tuple[MultipartModel, dict[str, BuiltPart]]:
    """Runs each part's job. If one fails, the model may offer to be divided in another way."""
    while True:
        recorder.update(layout=model.layout, parts={})
        jobs = PartJobs(config, context, recorder)
        try:
            return model, jobs.run_all(model)
        except PartFailedError as failure:
            divide = model.divide_anew if isinstance(model, ChainModel) else None
            if (divided_anew := divide(failure.part, failure.cause) if divide else None) is None:
                raise _recorded(failure, recorder) from failure.cause
            jobs.discard()
            model = divided_anew


def _recorded(failure: PartFailedError, recorder: RunRecorder) -> PipelineError:
    """Fails the whole model's stage in which a part failed, and returns the error with the part's name."""
    message = f"part '{failure.part}': {failure.cause.message}"
    step: Step[Any] = getattr(recorder.record, failure.stage) or PENDING
    recorder.update(build=replace(PENDING, seconds=recorder.record.build.seconds))
    recorder.update(**{failure.stage: replace(step, status="failed", reason=message)})
    error = PipelineError(message, failure.cause.fix)
    error.exit_code = failure.cause.exit_code
    return error


def _benchmark(
    model: MultipartModel, built: BuiltParts, settings: Settings, context: JobContext
) -> StageResult[BenchmarkFacts]:
    if "benchmark" not in settings.stages:
        return StageResult(Skip(NOT_SELECTED).step())
    if skip := cannot_run(built):
        return StageResult(skip.step())
    return model.benchmark(built, context)
