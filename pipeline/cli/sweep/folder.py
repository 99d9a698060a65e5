"""Prepares a sweep's folder, which may have been used before, or may hold files of the user's."""

from __future__ import annotations

import re
from pathlib import Path

from pipeline.core.errors import InputError

JOBS = ".jobs"
# What a sweep writes, and a mark that the start of each such file has.
_MARKS = {
    "summary.json": rb'^\{\s*"format": \d+,\s*"jobs": \[',
    "summary.csv": rb"^(\xef\xbb\xbf)?job,settings,",
    "report.html": rb"(?s)^<!doctype html>.*(default-src (&#x27;|')none|--ink)",
    "multirun.yaml": rb"(?s)^hydra:.*\n    name: pipeline\r?\n",
}
_JOB_MARK = rb'^\{\s*"folder": '
_HEAD_BYTES = 1 << 16


def _has_mark(path: Path, mark: bytes) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(re.search(mark, file.read(_HEAD_BYTES)))


def clear(root: Path) -> None:
    """Removes an earlier sweep's job files. If the sweep would overwrite a user's file, it refuses first."""
    earlier = [path for path in (root / JOBS).glob("*.json") if path.stem.isdigit()]
    marks = {root / name: mark for name, mark in _MARKS.items()} | dict.fromkeys(earlier, _JOB_MARK)
    foreign = [path for path, mark in marks.items() if path.exists() and not _has_mark(path, mark)]
    if stray := next(iter(foreign), root / JOBS if (root / JOBS).is_file() else None):
        raise InputError(
            f"the sweep would overwrite '{stray}', which the pipeline did not write.",
            "move it, or choose another hydra.sweep.dir.",
        )
    for path in earlier:
        path.unlink()
