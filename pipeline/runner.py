"""Runs one job from top to bottom: the set-up, the stages of one engine or of several, the gate and the export."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from pipeline import engine_job
from pipeline.config import unused
from pipeline.config.resolved import Config
from pipeline.core import files
from pipeline.core.credentials import without_secrets
from pipeline.core.errors import GraphRefusedError, InputError, expected
from pipeline.core.overrides import Values
from pipeline.core.process import Progress
from pipeline.core.record.folder import RunFolder
from pipeline.core.record.run import RunRecord
from pipeline.deploy import verify_export
from pipeline.deploy.release_job import ReleaseJob
from pipeline.job_context import JobContext
from pipeline.parts import after_refusal, driver, part_settings
from pipeline.parts.precision_walk import PrecisionWalk
from pipeline.report.run_recorder import PENDING, RunRecorder
from pipeline.trt import early_start
from pipeline.verify.evaluation import Attempt, RunStage, parse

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
    folder, child, failure = RunFolder(path), early_start.take(), None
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
    engine_job.check_gpu(config.settings, context)
    for note in unused.notes(config.settings):
        context.note(note)
    recorder.update(tuning=PENDING if config.settings.tune else None)
    run_stage: RunStage = recorder.step
    if config.settings.model.needs_converting:
        config, run_stage = _convert(config, context, recorder)
    in_parts = run_stage("parse", driver.parse, config.settings, context).model
    refusal = None
    if in_parts is None and (refusal := _run_as_one_engine(config, context, recorder, run_stage, release)):
        in_parts = run_stage("parse", driver.parse, config.settings, context, refusal).model
    if in_parts:
        release.check_parsed()
        PrecisionWalk(config, context, recorder, run_stage).run(
            in_parts, lambda settings: run_stage("parse", driver.parse, settings, context, refusal).model
        )


def _run_as_one_engine(
    config: Config, context: JobContext, recorder: RunRecorder, run_stage: RunStage, release: ReleaseJob
) -> GraphRefusedError | None:
    """Runs the stages. If TensorRT refuses a model that can be divided, forgets them and returns the refusal."""
    settings, notes_before = config.settings, list(context.notes)
    try:
        attempt = Attempt(settings, parse(settings, context, run_stage), context, config, recorder.folder.path)
        part_settings.check_names(settings, ())
        release.check_parsed()
        engine_job.run_stages(attempt, recorder, run_stage)
    except GraphRefusedError as refusal:
        if not after_refusal.may_divide(refusal, settings, context):
            raise
        recorder.start_over(notes_before)
        return refusal
    return None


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


def _folder_of(baseline: str) -> Path | None:
    try:
        path = files.match_case(files.user_path(baseline.strip())).resolve()
    except (InputError, ValueError):  # reading the settings reports it
        return None
    return path.parent if path.is_file() else path
