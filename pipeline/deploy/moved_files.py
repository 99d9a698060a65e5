"""Finds a file that a run recorded, after the project's folder was moved, renamed or mounted on another host."""

from __future__ import annotations

import re
from pathlib import Path

from pipeline.core import files


def find_moved_file(recorded: str, run_folder: Path, sha256: str | None = None) -> Path | None:
    """Returns the recorded path, or its longest end that exists under the working folder or one above the run."""
    parts = [part for part in re.split(r"[\\/]", recorded) if part and not part.endswith(":")]
    roots = dict.fromkeys((run_folder, *run_folder.absolute().parents, Path.cwd()))
    ends = (root.joinpath(*parts[start:]) for start in range(len(parts)) for root in roots)
    for path in (run_folder / recorded, *ends):
        if (path.is_file() and files.sha256_of(path) == sha256) if sha256 else path.exists():
            return path
    return None
