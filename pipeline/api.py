"""Runs the pipeline from Python."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.cli import timed_run
from pipeline.cli.compose import loader
from pipeline.cli.compose.arguments import clean_overrides
from pipeline.core.record import stored


@dataclass(frozen=True)
class Run:
    """Holds a finished run's folder and record."""

    folder: Path
    record: dict[str, Any]  # run.json

    @property
    def status(self) -> str:
        """Returns the run's status, as run.json gives it."""
        return self.record["status"]

    @property
    def exit_code(self) -> int:
        """Returns the code that the command line would have exited with."""
        return self.record["exit_code"]

    @property
    def engine(self) -> Path | None:
        """Returns the path of the plan file, or None if no engine was built."""
        path = self.record["stages"]["build"].get("engine")
        return Path(path) if path else None


def run(
    *overrides: str, folder: str | os.PathLike[str] | None = None, config_dir: str | os.PathLike[str] | None = None
) -> Run:
    """Runs the pipeline with command-line overrides, as in `run("model=yolov5", "precision=fp16")`.

    Overrides that do not compose raise InputError. Any later failure is in the result's status and record.
    """
    values, default_folder = loader.resolve(
        clean_overrides(overrides, sweep=False), os.fspath(config_dir) if config_dir else None
    )
    run_folder = Path(os.path.abspath(folder or default_folder))
    result = Run(run_folder, stored.as_json(timed_run.run(values, run_folder)))
    if result.status == "interrupted":
        raise KeyboardInterrupt
    return result
