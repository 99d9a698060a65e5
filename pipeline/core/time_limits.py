"""Sets default limits on waits that could otherwise last for ever.

They are far above what honest work takes, so they have no settings of their own. `job_timeout_s` replaces them all,
since a job that has it is stopped from outside.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., object])

MINUTE_S, HOUR_S = 60.0, 3600.0
LONGER = "If it really needs longer, set job_timeout_s, which replaces this limit."
_job_is_limited = False


@dataclass(frozen=True)
class CallLimit:
    """Says how long a call in a child process may take, and what to tell the user when it does not end."""

    activity: str
    seconds: Callable[..., float]  # from the call's arguments
    fix: str


_OTHER_CALLS = CallLimit(
    "reading the model or its caches", lambda *arguments: HOUR_S, "the log has its last output; try another release."
)


def use_job_limit(job_timeout_s: float | None) -> None:
    """Turns the default limits off for a job that has a limit of its own. Such a job has its process to itself."""
    global _job_is_limited
    _job_is_limited = job_timeout_s is not None


def in_force(default_s: float) -> float | None:
    """Returns the default limit, or None where the job's own limit replaces it."""
    return None if _job_is_limited else default_s


def limited(activity: str, seconds: Callable[..., float], fix: str) -> Callable[[F], F]:
    """Gives a function the limit that applies when it is called in a child process."""

    def mark(function: Any) -> Any:
        function.time_limit = CallLimit(activity, seconds, fix)
        return function

    return mark


def limit_of(function: Callable[..., object]) -> CallLimit:
    """Returns a function's own limit, or else the general one."""
    return getattr(function, "time_limit", _OTHER_CALLS)
