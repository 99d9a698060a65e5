"""Defines the failures that are not bugs of the pipeline.

Each has an exit code, a cause and a fix.
"""

from __future__ import annotations

import difflib
import errno
from collections.abc import Iterable

from pipeline.core.credentials import without_credentials

EXIT_BUG = 1
EXIT_INTERRUPTED = 130


class PipelineError(Exception):
    """An expected failure has a message that gives its cause, a fix and an exit code."""

    exit_code = 2

    def __init__(self, message: str, fix: str = "") -> None:
        self.message, self.fix = without_credentials(message), without_credentials(fix)
        super().__init__(self.message, self.fix)

    def __str__(self) -> str:
        return f"{self.message}\n  fix: {self.fix}" if self.fix else self.message


class InputError(PipelineError):
    """The config, the model file, the data or the environment cannot be used."""


class GraphRefusedError(InputError):
    """TensorRT has no implementation of some nodes."""

    def __init__(self, message: str, fix: str = "", nodes: Iterable[str] = ()) -> None:
        super().__init__(message, fix)
        self.nodes = tuple(nodes)  # their names, where those are known

    def offer_fallback(self) -> None:
        """Adds to the fix the setting that leaves the nodes to onnxruntime."""
        if self.nodes:
            self.fix = f"{self.fix}\n  Or add lowering.fallback=true, to run only that much on onnxruntime."


class BranchesDifferError(GraphRefusedError):
    """An input picks between branches that give different shapes, which one engine cannot do."""


class BuildError(PipelineError):
    """TensorRT failed, ran out of time, or its process died."""

    exit_code = 3


class UnbuildableError(BuildError):
    """TensorRT failed on the graph itself, not for want of memory, time or a cache."""


class VerificationError(PipelineError):
    """The graph or the engine does not match the source model."""

    exit_code = 4


class GateError(PipelineError):
    """The run is worse than its baseline."""

    exit_code = 5


def expected(error: BaseException) -> PipelineError | None:
    """Returns the failure as the user should see it, or None if it is a bug of the pipeline."""
    if isinstance(error, PipelineError):
        return error
    if isinstance(error, MemoryError):
        return InputError("this host ran out of memory.", "use smaller shapes or a smaller batch.")
    if not isinstance(error, OSError):
        return None
    place = f" '{error.filename}'" if error.filename else " a file"
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return InputError(
            f"the disk is full ({error.strerror}): cannot write{place}.",
            "free some space (see `python -m pipeline cache prune`), or move engines_dir= or hydra.run.dir=.",
        )
    return InputError(
        f"cannot use{place}: {error.strerror or error}.",
        "check the path and its permissions; engines_dir=, timing_cache= and hydra.run.dir= must be writable.",
    )


def choices(typed: str, valid: Iterable[str]) -> str:
    """Returns a fix that lists the valid choices, after the one closest to what was typed."""
    names = list(valid)
    close = difflib.get_close_matches(typed.lower(), names, n=1)
    lead = f"did you mean '{close[0]}'? " if close else ""
    return f"{lead}use one of: {', '.join(names)}."
