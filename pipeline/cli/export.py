"""python -m pipeline export FOLDER --to DIR: write a run's engine, or each of a sweep's, in a form to deploy."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from pipeline.cli.compose.arguments import ArgumentParser, existing
from pipeline.config.release import EXPORT_FORMATS
from pipeline.core import files
from pipeline.core.errors import InputError, PipelineError
from pipeline.core.record import sweep
from pipeline.core.record.figures import figures_of
from pipeline.core.record.run import RunRecord
from pipeline.core.record.stored import read_run
from pipeline.deploy import export_folder, write_export
from pipeline.report import terminal, text
from pipeline.sources import supplied_engine


def main(words: Sequence[str]) -> int:
    """Runs the `export` command, and returns the exit code."""
    parser = ArgumentParser(prog="python -m pipeline export", description=__doc__)
    parser.add_argument("run", metavar="FOLDER", help="of a run or a sweep")
    parser.add_argument(
        "--to", required=True, metavar="DIR", help="a new or empty folder; for Triton, the model repository"
    )
    parser.add_argument("--format", type=str.lower, choices=EXPORT_FORMATS, default="plain")
    arguments = parser.parse_intermixed_args(words)
    source, to = existing(arguments.run), files.user_path(arguments.to)
    if sweep.is_sweep(source):
        return _export_sweep(source, to, arguments.format)
    record = read_run(source)
    target = export_folder.folder_for(to, arguments.format, _model(record))
    _check_vacant(target)
    _export(source if source.is_dir() else source.parent, record, target, arguments.format)
    return 0


def _model(record: RunRecord) -> str:
    return figures.model.name if (figures := figures_of(record)) else ""


def _check_vacant(target: Path) -> None:
    if not export_folder.is_vacant(target):
        raise InputError(f"'{target}' exists and is not empty.", "choose another --to, or remove it.")


def _export(folder: Path, record: RunRecord, target: Path, layout: str) -> None:
    supplied_engine.check_exportable(record)
    for warning in write_export.write(folder, record, target, layout):
        terminal.say(f"warning: {warning}", "yellow")
    terminal.say(f"Wrote {terminal.short(target)}")


def _export_sweep(root: Path, to: Path, layout: str) -> int:
    """Exports each job of a sweep to a folder of the job's name.

    In a Triton repository, a model with one job keeps the model's name.
    """
    jobs = [(job, read_run(root / job.folder)) for job in sweep.jobs_of(root)]
    names = Counter(files.slug(_model(record), 100).lower() for _, record in jobs)
    targets = [
        export_folder.folder_for(to, layout, _model(record))
        if layout == "triton" and names[files.slug(_model(record), 100).lower()] == 1
        else to / files.slug(job.folder, 100)
        for job, record in jobs
    ]
    for target in targets:
        _check_vacant(target)
    codes = [0]
    for (job, record), target in zip(jobs, targets, strict=True):
        try:
            if record.error:
                raise PipelineError(
                    f"it did not pass: {record.error.message}", "run it again, or export it by its own folder."
                )
            _export(root / job.folder, record, target, layout)
        except PipelineError as error:
            text.print_error(f"job {job.job} was not exported: {error.message}", error.fix)
            codes.append(record.exit_code if record.exit_code in (3, 4, 5) else error.exit_code)
    return max(codes)
