"""Turns the exceptions of libraries and of the user's code into errors with a cause and a fix."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator

from pipeline.core.errors import InputError, PipelineError
from pipeline.sources.model_storage import is_disk_error

log = logging.getLogger(__name__)


def first_line(error: BaseException) -> str:
    """Returns an error's type and the first line of its message."""
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[0][:300]}".rstrip(" .:")


@contextlib.contextmanager
def failing_as(problem: str, fix: str) -> Iterator[None]:
    """Turns whatever a library or the user's code raises into an input error, and logs its traceback."""
    try:
        yield
    except (PipelineError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, OSError) and is_disk_error(error) and not isinstance(error, FileNotFoundError):
            raise
        log.info("%s", problem, exc_info=True)
        raise InputError(f"{problem}: {first_line(error)}.", fix) from error
