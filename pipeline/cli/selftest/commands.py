"""Runs the pipeline's commands as a user would, in a folder of their own where none of the user's configs apply."""

from __future__ import annotations

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pipeline
from pipeline.core import files
from pipeline.core.record.run import RunRecord
from pipeline.core.record.stored import RECORD, read_run

_LIMIT_S = 600
# A failure is to be reported, not repaired, and the times are only to show that timing works.
_ALWAYS = ("verify.repair_budget_s=0", "benchmark.duration_s=0.05", "benchmark.warmup_ms=0")


class CommandError(Exception):
    """A command failed, and left no record that says more."""


@dataclass(frozen=True)
class CommandRunner:
    """Runs the pipeline in child processes, with one working folder and one backend."""

    folder: Path
    backend: str

    def call(self, *words: str) -> None:
        """Runs `python -m pipeline` with these arguments, and raises a CommandError if it fails."""
        path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(pipeline.__file__).parents[1])]))
        variables = os.environ | {"PYTHONPATH": path, "PYTHONIOENCODING": "utf-8"}
        errors = self.folder / "errors.txt"
        try:
            # Not a pipe, which stays open for as long as any process that has inherited it lives.
            with errors.open("wb") as file:
                subprocess.run(
                    [sys.executable, "-m", "pipeline", *words],
                    cwd=self.folder,
                    env=variables,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=file,
                    timeout=_LIMIT_S,
                    check=True,
                )
        except subprocess.CalledProcessError as error:
            printed = errors.read_text(encoding="utf-8", errors="replace").strip()
            raise CommandError(f"exit code {error.returncode}: {printed[-1500:]}") from error
        except subprocess.TimeoutExpired as error:
            raise CommandError(f"it was stopped after {_LIMIT_S} s.") from error

    def run(self, *overrides: str) -> RunRecord:
        """Runs the main command, and returns its record even if it failed."""
        run_folder = files.temporary_beside(self.folder / "run")
        try:
            self.call(*overrides, *_ALWAYS, f"backend={self.backend}", f"hydra.run.dir={run_folder.name}")
        except CommandError:
            if not (run_folder / RECORD).exists():
                raise
        return read_run(run_folder)
