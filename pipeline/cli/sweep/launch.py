"""Launches a sweep through Hydra's sweeper and launcher, and sums it up from the jobs' records."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra._internal.hydra import Hydra
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.types import HydraContext, RunMode

from pipeline.cli.sweep import folder, jobs
from pipeline.cli.sweep.jobs import JobTracker
from pipeline.cli.sweep.plan import SweepPlan
from pipeline.cli.sweep.signed_urls import ConcealingLoader, conceal
from pipeline.config import options
from pipeline.config.settings import Settings
from pipeline.core.errors import EXIT_BUG, EXIT_INTERRUPTED, BuildError, InputError
from pipeline.core.record.stored import read_run
from pipeline.deploy.staleness import ExportPaths, folder_of
from pipeline.report import comparison_page, summary, terminal


def run(hydra: Hydra, config_name: str, overrides: Sequence[str]) -> int:
    """Runs a sweep, writes its summary and report, and returns the exit code."""
    hydra.config_loader = configs = ConcealingLoader(hydra.config_loader.get_search_path())
    config = hydra.compose_config(config_name, [*overrides, "hydra.mode=MULTIRUN"], RunMode.MULTIRUN)
    tracker, plan = JobTracker(Path(config.hydra.sweep.dir).absolute()), SweepPlan(configs, config_name, config)
    check = functools.partial(_check_jobs, plan, tracker.root, ExportPaths())
    if plan.is_a_grid:
        check(plan.jobs(), 0)
    folder.clear(tracker.root)
    callbacks = Callbacks(config)
    callbacks.on_multirun_start(config=config, config_name=config_name)
    context = HydraContext(config_loader=hydra.config_loader, callbacks=callbacks)
    sweeper = Plugins.instance().instantiate_sweeper(
        config=config, hydra_context=context, task_function=functools.partial(jobs.task, plan.swept_keys())
    )
    owner: Any = getattr(sweeper, "sweeper", sweeper)  # Optuna's and Ax's wrap the real one
    owner.launcher = launcher = _SupervisedLauncher(owner.launcher, tracker, None if plan.is_a_grid else check)
    interrupted = False
    try:
        with terminal.sweep_view(lambda: tracker.states(launcher.planned)):
            sweeper.sweep(arguments=plan.command_line)
    except KeyboardInterrupt:
        interrupted = True
    finally:
        for number in launcher.planned:
            tracker.close(
                number, KeyboardInterrupt() if interrupted else BuildError("the launcher did not run this job.")
            )
        rows = (
            summary.write(
                tracker.root,
                [(number, tracker.job_folder(number), launcher.planned[number]) for number in launcher.planned],
            )
            if launcher.planned
            else []
        )
    comparison_page.write(tracker.root / "report.html", summary.job_folders(tracker.root))
    callbacks.on_multirun_end(config=config, config_name=config_name)
    _warn_of_ungated_jobs(tracker, launcher.planned)
    terminal.show_sweep(rows, tracker.root)
    codes = [row["exit_code"] for row in rows]
    return EXIT_BUG if EXIT_BUG in codes else EXIT_INTERRUPTED if interrupted else max(codes, default=0)


def _check_jobs(
    plan: SweepPlan, root: Path, export_paths: ExportPaths, batch: Sequence[Sequence[str]], first: int
) -> None:
    """Refuses what would harm another job, or the baseline. What is wrong with one job alone is that job's row."""
    for number, overrides in enumerate(batch, first):
        try:
            settings = options.read(Settings, plan.values(overrides))
        except InputError:
            continue
        if settings.baseline and settings.baseline.resolve() == root.resolve():
            raise InputError(
                "the baseline is this sweep's own folder, and would be overwritten.", "change hydra.sweep.dir."
            )
        if target := folder_of(settings):
            export_paths.add(number, target)


def _warn_of_ungated_jobs(tracker: JobTracker, planned: Iterable[int]) -> None:
    for number in planned:
        record = read_run(tracker.job_folder(number))
        if record.gate and record.gate.status == "skipped" and not record.error:
            terminal.say(f"warning: job {number} was not gated: {record.gate.reason}.", "yellow")


class _SupervisedLauncher:
    """Wraps a Hydra launcher so that a sweep survives the death of a worker.

    Hydra's launchers end the whole sweep when one worker dies. This one loses at most that worker's job.
    """

    def __init__(
        self, launcher: Any, tracker: JobTracker, check: Callable[[Sequence[Sequence[str]], int], None] | None
    ) -> None:
        self._launcher, self._tracker, self._check = launcher, tracker, check
        self.planned: dict[int, list[str]] = {}

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> list[JobReturn]:
        job_overrides = [list(map(conceal, overrides)) for overrides in job_overrides]  # a sweeper resolves its params
        if self._check:
            self._check(job_overrides, initial_job_idx)
        numbers = range(initial_job_idx, initial_job_idx + len(job_overrides))
        self.planned |= {number: list(overrides) for number, overrides in zip(numbers, job_overrides, strict=True)}
        pending = list(numbers)
        while pending:
            # A launcher numbers jobs consecutively, so each launch is of an unbroken stretch.
            stretch = [number for offset, number in enumerate(pending) if number == pending[0] + offset]
            self._launch(stretch)
            pending = [number for number in pending if not self._tracker.is_done(number)]
        return [self._returned(number) for number in numbers]

    def _launch(self, numbers: list[int]) -> None:
        failure: Exception = BuildError("the launcher did not run this job.")
        with _submitted() as submitted:
            try:
                for result in self._launcher.launch([self.planned[number] for number in numbers], numbers[0]):
                    result.return_value  # noqa: B018  (raises what the job raised)
            except Exception as error:
                if not submitted and not any(map(self._tracker.has_started, numbers)):
                    raise  # the launcher itself does not work
                first_line = str(error).strip().partition("\n")[0]
                failure = BuildError(f"the launcher lost this job's worker: {first_line[:200]}", "run the sweep again.")
                for job in submitted:
                    job.wait()
        lost = [number for number in numbers if self._tracker.has_started(number) and not self._tracker.is_done(number)]
        # joblib kills its other workers when one dies, so the jobs that were running get one more try.
        again = [] if submitted else [number for number in lost if self._tracker.retry(number)]
        for number in lost if lost and not submitted else numbers:
            if number not in again:
                self._tracker.close(number, failure)

    def _returned(self, number: int) -> JobReturn:
        result = JobReturn(overrides=self.planned[number], status=JobStatus.COMPLETED)
        result.return_value = self._tracker.objective(number)
        return result


@contextlib.contextmanager
def _submitted() -> Iterator[list[Any]]:
    """Collects the jobs that submitit is given during the block.

    Its launcher drops them at the first failure, while the others still run.
    """
    jobs: list[Any] = []
    try:
        from submitit import AutoExecutor
    except ImportError:
        yield jobs
        return
    original = AutoExecutor.map_array

    def remembering(*arguments: Any) -> list[Any]:
        jobs.extend(original(*arguments))
        return jobs

    AutoExecutor.map_array = remembering  # type: ignore[method-assign, assignment]
    try:
        yield jobs
    except KeyboardInterrupt:
        for job in jobs:
            job.cancel(check=False)
        raise
    finally:
        AutoExecutor.map_array = original  # type: ignore[method-assign]
