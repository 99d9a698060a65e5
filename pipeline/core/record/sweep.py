"""Reads a sweep's jobs, from its summary."""

from __future__ import annotations

from pathlib import Path

import msgspec

from pipeline.core import files
from pipeline.core.errors import InputError
from pipeline.core.record.stored import RECORD

FORMAT = 1
SUMMARY = "summary.json"


class Job(msgspec.Struct, frozen=True):
    """Holds a job's number, folder and overrides."""

    job: int
    folder: str
    overrides: tuple[str, ...]


def is_sweep(folder: Path) -> bool:
    """Returns whether a folder holds a sweep. One that a single run has used too holds what was written last."""
    summary, record = folder / SUMMARY, folder / RECORD
    return summary.is_file() and not (record.is_file() and record.stat().st_mtime > summary.stat().st_mtime)


def jobs_of(folder: Path) -> list[Job]:
    """Reads the jobs that a sweep's summary lists."""
    data = files.read_json(folder / SUMMARY)
    files.check_format(data, FORMAT, folder / SUMMARY)
    try:
        return msgspec.convert(data.get("jobs"), list[Job])
    except msgspec.ValidationError as error:
        raise InputError(
            f"'{folder / SUMMARY}' is not a sweep's summary: {error}.", "give a sweep's folder."
        ) from error
