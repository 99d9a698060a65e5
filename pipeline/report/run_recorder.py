"""Keeps the record of a run while it goes on, and writes it with its reports however the run ends."""

from __future__ import annotations

import contextlib
import logging
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, TypeVar

from msgspec.structs import replace

import pipeline
from pipeline.core import files, interrupts
from pipeline.core.credentials import without_credentials, without_secrets
from pipeline.core.errors import EXIT_BUG, EXIT_INTERRUPTED, expected
from pipeline.core.overrides import Values
from pipeline.core.record import stored
from pipeline.core.record.folder import LOG, PROGRESS, REPORT, RunFolder
from pipeline.core.record.run import Failure, RunRecord
from pipeline.core.record.stage_result import StageResult
from pipeline.core.record.step import STAGES, Note, Step
from pipeline.core.record.verify import Check, VerifyFacts
from pipeline.job_context import JobContext
from pipeline.report import ci, run_page
from pipeline.trt.environment import describe_machine

R = TypeVar("R", bound=StageResult[Any])
_REPEATED = ("build", "verify")
PENDING: Step[Any] = Step("skipped")  # its reason is known once the run has ended


class _LogFormatter(logging.Formatter):
    """Keeps credentials out of the log, where a library's traceback could put them."""

    def format(self, record: logging.LogRecord) -> str:
        return without_credentials(super().format(record))


class RunRecorder:
    """Records a run's stages, notes and outcome in its folder."""

    def __init__(self, folder: RunFolder, values: Values, *, watched: bool = False) -> None:
        """Starts the record. With `watched`, progress is also written to a file that a sweep reads."""
        self.folder, self._watched, self._started = folder, watched, time.monotonic()
        self._running: str | None = None
        self._context: JobContext | None = None
        self._attempt_notes: list[Note] = []
        self.record = RunRecord(
            pipeline=pipeline.__version__,
            started=files.now(),
            status="incomplete",
            exit_code=0,
            seconds=0,
            environment=describe_machine(),
            config=without_secrets(values),
            notes=(),
            parse=PENDING,
            build=PENDING,
            verify=PENDING,
            benchmark=PENDING,
        )

    def follow(self, context: JobContext) -> None:
        """Records the context's host, and from now on its notes."""
        self._context, self.record = context, replace(self.record, environment=context.host.describe())

    def note(self, text: str, level: Literal["note", "warning"] = "note") -> None:
        """Adds a note or a warning to the record."""
        if self._context:
            self._context.note(text, level)
        else:
            self.record = replace(self.record, notes=(*self.record.notes, Note(level, text)))

    def _take_notes(self) -> None:
        if context := self._context:
            for damage in context.store.damaged:
                context.warn(damage)
            self.record = replace(self.record, notes=tuple(context.notes))

    def recover(self) -> bool:
        """Takes over from a run whose process was lost. Returns False if it had not reached a stage."""
        if not (path := self.folder.path / PROGRESS).exists():
            return False
        data = files.read_json(path)
        self.record, self._running = stored.from_json(data, path), data["running"]
        return True

    def update(self, **fields: object) -> None:
        """Replaces fields of the record."""
        self.record = replace(self.record, **fields)

    def step(self, name: str, run: Callable[..., R], *arguments: object) -> R:
        """Runs a stage."""
        notes = self._context.notes if self._context else []
        known = len(notes)
        result = self.amend(name, run, *arguments)
        if name in _REPEATED:
            self._attempt_notes += notes[known:]
        return result

    def next_attempt(self) -> None:
        """Drops the stages' notes and the verdict of the last attempt, and keeps the searches' notes."""
        assert self._context
        self._context.notes[:] = [note for note in self._context.notes if note not in self._attempt_notes]
        self._attempt_notes = []
        self.update(verify=replace(PENDING, seconds=self.record.verify.seconds))

    def start_over(self, notes: list[Note]) -> None:
        """Forgets the stages so far, but for their time, and all notes but these."""
        assert self._context
        self._context.notes[:], self._attempt_notes, self._running = notes, [], None
        self.update(**{name: replace(PENDING, seconds=getattr(self.record, name).seconds) for name in STAGES})

    def amend(self, name: str, run: Callable[..., R], *arguments: object) -> R:
        """Runs a search, whose result takes the step's place.

        Its time adds to that of the step's earlier tries.
        """
        self._running, started = name, time.monotonic()
        if self._watched:
            progress = stored.as_json(self.record) | {"running": name, "pid": os.getpid()}
            self.folder.write(PROGRESS, files.as_json(progress, compact=True))
        step = getattr(self.record, name) or PENDING
        before_s = step.seconds or 0
        try:
            result = run(*arguments)
            step = result.step
            for file, data in result.files.items():
                self.folder.write(file, data)
        finally:
            timed = replace(step, seconds=round(before_s + time.monotonic() - started, 3))
            self.record = replace(self.record, **{name: timed})
            self._take_notes()
        self._running = None
        return result

    def finish(self, error: BaseException | None) -> RunRecord:
        """Sets the run's status, writes its record and reports, and returns the record."""
        self._take_notes()
        record = _ended(self.record, error, self._running, self.folder.path)
        record = replace(record, seconds=round(time.monotonic() - self._started, 3))
        try:
            try:
                record, evidence = run_page.with_advice(self.folder.path, record)
                run_page.write(self.folder.claim(REPORT), self.folder.path, record, evidence)
                if record.config.get("baseline") or record.gate:
                    self.folder.claim("junit.xml")
                    self.folder.claim("summary.md")
                    ci.write(self.folder.path, record)
            finally:
                self.folder.write(stored.RECORD, files.as_json(stored.as_json(record)))
                (self.folder.path / PROGRESS).unlink(missing_ok=True)
        except OSError:
            if error is None:  # otherwise a full disk has stopped the run already, and that is the message
                raise
        return record

    @contextlib.contextmanager
    def logging(self) -> Iterator[None]:
        """Sends the log to the run's folder while the block runs."""
        handler = logging.FileHandler(self.folder.claim(LOG), encoding="utf-8", errors="backslashreplace")
        handler.setFormatter(_LogFormatter("[%(asctime)s] %(message)s"))
        handler.handleError = lambda record: None  # type: ignore[method-assign]  # a full disk is reported elsewhere
        loggers = logging.getLogger("pipeline"), logging.getLogger("onnx_ir")
        loggers[0].setLevel(logging.INFO)
        propagated = loggers[0].propagate  # not so in a part's job, which logs to the whole run's file too
        for logger in loggers:
            logger.addHandler(handler)
            logger.propagate = False
        try:
            yield
        finally:
            for logger in loggers:
                logger.removeHandler(handler)
                logger.propagate = propagated
            with contextlib.suppress(OSError):
                handler.close()


def _ended(record: RunRecord, error: BaseException | None, running: str | None, folder: Path) -> RunRecord:
    steps: dict[str, Step[Any]] = {
        name: step for name in (*STAGES, "tuning", "gate", "export") if (step := getattr(record, name))
    }
    if error is None:
        record = replace(record, status="incomplete" if any(step.wants_gpu for step in steps.values()) else "passed")
    else:
        code, failure = _failure(error, folder)
        record = replace(
            record, status="interrupted" if code == EXIT_INTERRUPTED else "failed", exit_code=code, error=failure
        )
        if running in steps:
            steps[running] = replace(steps[running], status="failed", reason=failure.message)
    cause = next((name for name, step in steps.items() if step.status == "failed"), "the set-up")
    reason = "the run was interrupted" if record.status == "interrupted" else f"{cause} failed"
    steps |= {
        name: replace(step, reason=reason)
        for name, step in steps.items()
        if step.status == "skipped" and not step.reason
    }
    if (verify := steps["verify"]).facts is None:
        steps["verify"] = replace(
            verify, facts=VerifyFacts(Check("skipped", verify.reason), Check("skipped", verify.reason))
        )
    return replace(record, **steps)


def _failure(error: BaseException, folder: Path) -> tuple[int, Failure]:
    if interrupts.was_interrupted(error):
        return EXIT_INTERRUPTED, Failure("interrupted.", "")
    if known := expected(error):
        return known.exit_code, Failure(known.message, known.fix)
    last_line = without_credentials(str(error)).strip().rpartition("\n")[2]
    fix = f"please report it, with the traceback in '{folder / LOG}'."
    return EXIT_BUG, Failure(f"a bug in the pipeline: {type(error).__name__}: {last_line}", fix)
