"""Runs one job of a sweep wherever the launcher puts it, and tracks the state of all jobs through files."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from pipeline.cli import timed_run
from pipeline.cli.compose import loader
from pipeline.cli.sweep import signed_urls, worker
from pipeline.cli.sweep.folder import JOBS
from pipeline.config import options
from pipeline.config.settings import Settings
from pipeline.core import files
from pipeline.core.errors import InputError, PipelineError
from pipeline.core.overrides import Values
from pipeline.core.process import ChildTimeoutError, call_once
from pipeline.core.record.folder import PROGRESS, RunFolder
from pipeline.core.record.stored import RECORD, read_run


class JobTracker:
    """Tracks the jobs of a sweep across processes and hosts.

    `.jobs/<number>.json` in the sweep's folder says where a job runs. Its run.json says that it has ended.
    """

    def __init__(self, root: Path) -> None:
        self.root, self.folder = root, root / JOBS
        self._retried: set[int] = set()
        self._final: dict[int, str] = {}

    def start(self, number: int, folder: Path, values: Values | None = None) -> None:
        """Clears a job's folder, and records that the job runs there."""
        RunFolder(folder).clear(values)
        files.write_json(self.folder / f"{number}.json", {"folder": folder})

    def has_started(self, number: int) -> bool:
        """Tells whether a job has recorded its folder."""
        return (self.folder / f"{number}.json").exists()

    def job_folder(self, number: int) -> Path:
        """Returns the folder of a job that has started."""
        return Path(files.read_json(self.folder / f"{number}.json")["folder"])

    def is_done(self, number: int) -> bool:
        """Tells whether a job has written its run record."""
        return self.has_started(number) and (self.job_folder(number) / RECORD).exists()

    def retry(self, number: int) -> bool:
        """Resets a lost job for one more try. Returns False if it has had that try already."""
        if number in self._retried:
            return False
        self._retried.add(number)
        (self.folder / f"{number}.json").unlink()
        return True

    def close(self, number: int, error: BaseException, values: Values | None = None) -> None:
        """Writes the record of a job that could not write its own."""
        if not self.has_started(number):
            self.start(number, self.root / f"{number}_not_started")
        if not self.is_done(number):
            timed_run.record_lost_run(values or {}, self.job_folder(number), error)

    def objective(self, number: int) -> float:
        """Returns what a sweeper minimizes, in milliseconds. It is infinite for a job that failed or was not timed."""
        return read_run(self.job_folder(number)).objective or math.inf

    def states(self, planned: Mapping[int, list[str]]) -> list[tuple[int, list[str], str]]:
        """Returns the number, the overrides and the current state of each planned job."""
        return [(number, overrides, self._state(number)) for number, overrides in list(planned.items())]

    def _state(self, number: int) -> str:
        with contextlib.suppress(OSError, InputError):  # the job may be replacing a file just now
            if number not in self._final and self.is_done(number):
                self._final[number] = read_run(self.job_folder(number)).status
            if number in self._final:
                return self._final[number]
            if not self.has_started(number):
                return "waiting"
            return files.read_json(self.job_folder(number) / PROGRESS).get("running", "starting")
        return "starting"


def task(swept: Sequence[str], config: DictConfig) -> float:
    """Runs one job, and returns its objective to the sweeper.

    The job gets a process of its own, so that a crash, a hang or running out of memory fails that job alone.
    """
    hydra = HydraConfig.get()
    tracker = JobTracker(Path(hydra.runtime.cwd) / hydra.sweep.dir)
    number, folder = int(hydra.job.num), Path(hydra.runtime.output_dir)
    values, limit_s = None, None
    try:
        try:
            values = loader.plain_values(config)
        finally:  # a job whose folder is refused gets its record in another
            tracker.start(number, folder, values)
        limit_s = options.read(Settings, values).job_timeout_s
        call_once("job", worker.run, signed_urls.reveal(values), folder, number, swept, timeout_s=limit_s)
    except ChildTimeoutError:
        tracker.close(number, timed_run.timeout_error(limit_s or 0), values)
    except KeyboardInterrupt as error:
        tracker.close(number, error, values)
        raise
    except (PipelineError, RuntimeError) as error:
        tracker.close(number, error, values)
    return tracker.objective(number)
