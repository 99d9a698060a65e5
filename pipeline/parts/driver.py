"""Runs the stages of a model in several parts: a job for each part, then the check and the timing of the whole."""

from __future__ import annotations

import dataclasses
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
from pipeline.core.record.verify import VerifyFacts
from pipeline.deploy import consumers
from pipeline.job_context import JobContext
from pipeline.parts import accuracy_budget, after_refusal, exact_parts, exported_parts, kinds, totals
from pipeline.parts.chain_model import ChainModel
from pipeline.parts.exported_parts import ExportedParts
from pipeline.parts.multipart_model import BuiltPart, BuiltParts, MultipartModel, cannot_run
from pipeline.parts.part_jobs import PartFailedError, PartJobs
from pipeline.report.run_recorder import PENDING, RunRecorder
from pipeline.verify import verdict_store
from pipeline.verify.evaluation import RunStage


@dataclass(frozen=True)
class ParsedParts(StageResult[ParseFacts]):
    """Holds a model in several parts, or None where the parse stage is to go on with a single one."""

    model: MultipartModel | ExportedParts | None = None


def parse(settings: Settings, context: JobContext, refusal: GraphRefusedError | None = None) -> ParsedParts:
    """Reads the model if it is in several parts, or divides one that TensorRT has refused as a single engine."""
    if exported := exported_parts.parse(settings, context):
        return ParsedParts(Step("passed", exported.model.facts), exported)
    model = after_refusal.divide(refusal, settings, context) if refusal else kinds.parse(settings, context)
    if model is None:
        return ParsedParts(PENDING)
    if settings.engine:
        raise InputError(
            "engine= supplies one plan, and this model is in several parts.",
            "give the model's export, or leave it out: engines that the store has are not built again.",
        )
    if settings.export.to:
        consumers.check_takes_parts(settings.export.format)
    return ParsedParts(Step("passed", model.facts), model)


def run_stages(
    model: MultipartModel | ExportedParts,
    config: Config,
    context: JobContext,
    recorder: RunRecorder,
    run_stage: RunStage,
) -> None:
    """Runs the stages after parse. A failure is raised, once it is in the record."""
    settings = config.settings
    recorder.update(runtime=engine_job.runtime_options(settings))
    if isinstance(model, ExportedParts):
        _check_export(model, settings, context, recorder, run_stage)
        return
    stages = _Stages(model, config, context, recorder, run_stage)
    try:
        verified = stages.build_within_budget()
    except PartFailedError as failure:
        raise _recorded(failure, recorder) from failure.cause
    verdict_store.store_whole_verdict(recorder.record, settings.precision, verified.error, context)
    engine_job.stop_if_failed(verified, settings)
    engine_job.record_benchmark(recorder, settings, _benchmark, stages.model, stages.built, settings, context)


def _check_export(
    exported: ExportedParts, settings: Settings, context: JobContext, recorder: RunRecorder, run_stage: RunStage
) -> None:
    """Verifies and times the parts of an export together, with no job for each."""
    recorder.update(layout=exported.manifest.parts_layout, parts=exported.records(recorder.record, context))
    run_stage("build", exported.build_step)
    if settings.tune:
        recorder.update(tuning=Skip("tuning builds engines, so it needs no engine=").step())
    no_gpu = Skip(context.host.no_gpu, wants_gpu=True) if context.host.no_gpu else None
    if "verify" in settings.stages:
        to_check = exported.built(settings, no_gpu or exported.cannot_check(settings, context))
        engine_job.stop_if_failed(run_stage("verify", exported.model.verify, to_check, context), settings)
    else:
        run_stage("verify", StageResult, Skip(NOT_SELECTED).step())
    built = exported.built(settings, no_gpu)
    engine_job.record_benchmark(recorder, settings, _benchmark, exported.model, built, settings, context)


class _Stages:
    """Builds the parts and verifies the whole, as often as that takes. The record keeps the last round."""

    def __init__(
        self, model: MultipartModel, config: Config, context: JobContext, recorder: RunRecorder, run_stage: RunStage
    ) -> None:
        self.model, self.built = model, dict[str, BuiltPart]()
        self._config, self._context, self._recorder, self._run_stage = config, context, recorder, run_stage
        self._jobs = PartJobs(config, context, recorder)

    def build_within_budget(self) -> StageResult[VerifyFacts]:
        """Returns the whole model's verdict. While that fails, the parts that round most get tighter limits."""
        context, limits = self._context, dict[str, float]()
        verified = self._build_and_verify(limits)
        while isinstance(verified, exact_parts.MagnifiedRounding) and isinstance(self.model, ChainModel):
            records, settings = self._recorder.record.parts, self._config.settings
            pieces = exact_parts.with_part_in_fp32(verified.part, self.model.pieces, records, settings, context)
            if pieces is None:
                break
            self.model = dataclasses.replace(self.model, pieces=pieces)
            verified = self._again(limits)
        for _ in range(accuracy_budget.MOST_ROUNDS):
            known = len(context.notes)
            tighter = accuracy_budget.tightened(verified.step.facts, self.built, self._recorder.record.parts, context)
            if not tighter:
                break
            about_this_round = context.notes[known:]
            try:
                verified = self._again(limits | tighter)
            except PartFailedError as failure:
                if failure.stage != "verify":
                    raise
                # The user never set that limit, so the run ends with the round before, which the store still has.
                context.notes[:] = [note for note in context.notes if note not in about_this_round]
                return self._again(limits)
            limits |= tighter
        return verified

    def _again(self, rms_limits: dict[str, float]) -> StageResult[VerifyFacts]:
        self._recorder.next_attempt()
        self._jobs.discard()
        return self._build_and_verify(rms_limits)

    def _build_and_verify(self, rms_limits: dict[str, float]) -> StageResult[VerifyFacts]:
        settings, recorder = self._config.settings, self._recorder
        self._build(rms_limits)
        engine_job.stop_if_failed(self._run_stage("build", totals.build, recorder.record.parts, settings), settings)
        if settings.tune:
            recorder.amend(
                "tuning", totals.tuning, recorder.record.parts, self.built, self._config, recorder.folder.path
            )
        if "verify" not in settings.stages:
            return self._run_stage("verify", StageResult, Skip(NOT_SELECTED).step())
        return self._run_stage("verify", self.model.verify, self.built, self._context)

    def _build(self, rms_limits: dict[str, float]) -> None:
        """Runs each part's job. If one fails, the model may offer to be divided in another way."""
        while True:
            self._recorder.update(layout=self.model.layout, parts={})
            try:
                self.built = self._jobs.run_all(self.model, rms_limits)
                return
            except PartFailedError as failure:
                divide = self.model.divide_anew if isinstance(self.model, ChainModel) else None
                if (divided_anew := divide(failure.part, failure.cause) if divide else None) is None:
                    raise
                self._jobs.discard()
                self.model = divided_anew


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
