"""Holds a single run to `job_timeout_s`, in a process of its own, since only ending one stops it for certain."""

from __future__ import annotations

import contextlib
from pathlib import Path

from pipeline import runner
from pipeline.config.resolved import Config
from pipeline.core import process
from pipeline.core.errors import BuildError, InputError
from pipeline.core.overrides import Values
from pipeline.core.process import Progress
from pipeline.core.record.folder import RunFolder
from pipeline.core.record.run import RunRecord
from pipeline.report.run_recorder import RunRecorder


def run(values: Values, folder: Path, progress: Progress = lambda *update: None) -> RunRecord:
    """Runs one job, within its time limit if it has one, and returns its record."""
    limit_s = None
    with contextlib.suppress(InputError):  # the runner reports it, with a record
        limit_s = values.get("job_timeout_s") is not None and Config(values).settings.job_timeout_s
    if not limit_s:
        return runner.run(values, folder, progress)
    try:
        with contextlib.closing(process.ChildProcess("job")) as child:
            return child.call(_watched, values, folder, on_event=lambda update: progress(*update), timeout_s=limit_s)
    except (BuildError, KeyboardInterrupt) as error:
        return record_lost_run(
            values, folder, timeout_error(limit_s) if isinstance(error, process.ChildTimeoutError) else error
        )


def _watched(values: Values, folder: Path) -> RunRecord:
    return runner.run(values, folder, lambda *update: process.emit(update), watched=True)


def timeout_error(limit_s: float) -> BuildError:
    """Returns the error for a job that passed its time limit."""
    return BuildError(f"the job passed its time limit of {limit_s:g} s.", "raise job_timeout_s.")


def record_lost_run(values: Values, folder: Path, error: BaseException) -> RunRecord:
    """Writes the record of a run whose process could not write its own."""
    recorder = RunRecorder(RunFolder(folder), values)
    if not recorder.recover():
        recorder.folder.clear(values)
    return recorder.finish(error)
