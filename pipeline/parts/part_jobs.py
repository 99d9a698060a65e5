"""Runs each part of a model as a single-model job, in a run folder of its own."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pipeline import engine_job
from pipeline.config import unused
from pipeline.config.resolved import Config
from pipeline.core import files
from pipeline.core.errors import PipelineError, expected
from pipeline.core.record.build import BuildFacts
from pipeline.core.record.folder import CONFIG
from pipeline.core.record.run import RunRecord
from pipeline.core.record.stage_result import StageResult
from pipeline.core.record.step import Note
from pipeline.job_context import JobContext
from pipeline.parts import cpu_parts, part_settings
from pipeline.parts.multipart_model import BuiltPart, MultipartModel, Part
from pipeline.report import headline
from pipeline.report.run_recorder import PENDING, RunRecorder
from pipeline.trt import cupti
from pipeline.verify.evaluation import Attempt, parse

log = logging.getLogger(__name__)
_STEPS = ("parse", "build", "verify", "tuning", "benchmark")


class PartFailedError(Exception):
    """A part's own job ended with an expected error, in this stage."""

    def __init__(self, part: str, stage: str, cause: PipelineError) -> None:
        super().__init__(part, stage, cause)
        self.part, self.stage, self.cause = part, stage, cause


@dataclass(frozen=True)
class _Planned(StageResult[BuildFacts]):
    parts: Sequence[Part]
    configs: dict[str, Config]  # of the parts that become engines


@dataclass(frozen=True)
class _Finished(StageResult[BuildFacts]):
    built: BuiltPart | PartFailedError


class PartJobs:
    """Runs the jobs of one division of a model into parts. Their time counts as the whole model's build stage."""

    def __init__(self, config: Config, context: JobContext, recorder: RunRecorder) -> None:
        self._config, self._context, self._recorder = config, context, recorder
        self._forwarded: list[Note] = []

    def run_all(self, model: MultipartModel, rms_limits: Mapping[str, float]) -> dict[str, BuiltPart]:
        """Runs the jobs in turn, and raises `PartFailedError` at the first that fails."""
        planned, built = self._recorder.amend("build", self._plan, model, rms_limits), {}
        try:
            for part in planned.parts:
                outcome = self._recorder.amend("build", self._run, part, planned.configs.get(part.name)).built
                if isinstance(outcome, PartFailedError):
                    raise outcome
                built[part.name] = outcome
        finally:
            self._forward_notes(list(planned.configs))
        return built

    def discard(self) -> None:
        """Removes the parts' folders and notes, before their jobs run again."""
        self._context.notes[:] = [note for note in self._context.notes if note not in self._forwarded]
        self._recorder.folder.clear_parts(self._config.values)

    def _plan(self, model: MultipartModel, rms_limits: Mapping[str, float]) -> _Planned:
        parts = model.parts(self._context)
        configs = part_settings.configs_of(parts, self._config, self._context)
        configs |= {
            name: configs[name].changed({"verify.rms_error": limit})
            for name, limit in rms_limits.items()
            if name in configs
        }
        return _Planned(PENDING, parts, configs)

    def _run(self, part: Part, config: Config | None) -> _Finished:
        log.info("Part '%s' starts.", part.name)
        if config is None:
            self._add(part, cpu_parts.record_of(part, self._recorder.record, self._context))
            return _Finished(PENDING, BuiltPart(part))
        folder = self._recorder.folder.of_part(part.name)
        folder.clear([self._config.values, config.values])
        recorder, context = RunRecorder(folder, config.values), self._context_of(part)
        recorder.follow(context)
        recorder.update(part_of=headline.model(self._recorder.record))
        with recorder.logging():
            try:
                built = _run_job(part, config, context, recorder)
            except (Exception, KeyboardInterrupt) as error:
                self._add(part, record := recorder.finish(error))
                if (cause := expected(error)) is None:
                    raise
                return _Finished(PENDING, PartFailedError(part.name, _failed_stage(record), cause))
            self._add(part, recorder.finish(None))
        return _Finished(PENDING, built)

    def _context_of(self, part: Part) -> JobContext:
        def progress(words: str, done: float, total: float | None) -> None:
            self._context.progress(f"{part.name}: {words}", done, total)

        return dataclasses.replace(self._context.quiet(), progress=progress)

    def _add(self, part: Part, record: RunRecord) -> None:
        self._recorder.update(parts=self._recorder.record.parts | {part.name: record})

    def _forward_notes(self, engines: Sequence[str]) -> None:
        """Adds the parts' notes to the run's. One that every engine has is given once, with no part's name."""
        records = self._recorder.record.parts
        known = len(self._context.notes)
        for name, record in records.items():
            for note in (note for note in record.notes if note not in self._context.notes):
                is_common = len(engines) > 1 and all(
                    other in records and note in records[other].notes for other in engines
                )
                self._context.note(note.text if is_common else f"part '{name}': {note.text}", note.level)
        self._forwarded = self._context.notes[known:]


def _run_job(part: Part, config: Config, context: JobContext, recorder: RunRecorder) -> BuiltPart:
    settings = config.settings
    recorder.folder.write(CONFIG, files.as_yaml(config.values).encode())
    for note in unused.notes(settings):
        context.note(note)
    recorder.update(tuning=PENDING if settings.tune else None)
    attempt = Attempt(settings, parse(settings, context, recorder.step), context, config, recorder.folder.path)
    evaluation = engine_job.run_stages(attempt, recorder, recorder.step)
    if recorder.record.benchmark.facts and settings.benchmark.layers and cupti.is_installed():
        context.child.close()  # CUPTI stays attached to it, which would slow whatever is timed next
    final = evaluation.attempt
    return BuiltPart(part, final.settings, evaluation.built, final.effective_precision, settings)


def _failed_stage(record: RunRecord) -> str:
    return next((name for name in _STEPS if (step := getattr(record, name)) and step.status == "failed"), "build")
