"""Records how one step of a run ended, and what it found."""

from __future__ import annotations

from typing import Generic, Literal, TypeVar

from msgspec import Struct

STAGES = ("parse", "build", "verify", "benchmark")


Status = Literal["passed", "failed", "skipped"]
Facts = TypeVar("Facts")
NOT_SELECTED = "not in stages="


class Step(Struct, Generic[Facts], frozen=True, omit_defaults=True):
    """Records the status and results of one step.

    A skipped or failed step may have facts too: a graph is prepared even where no engine can be built.
    """

    status: Status
    facts: Facts | None = None
    reason: str = ""
    wants_gpu: bool = False
    seconds: float | None = None


class Skip(Struct, frozen=True):
    """Says why something cannot run."""

    reason: str
    wants_gpu: bool = False

    def step(self, facts: Facts | None = None) -> Step[Facts]:
        """Returns a skipped step with this reason."""
        return Step("skipped", facts, self.reason, self.wants_gpu)


class Note(Struct, frozen=True):
    """Holds a note or a warning for the user."""

    level: Literal["note", "warning"]
    text: str
