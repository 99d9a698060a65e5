"""Defines what every stage returns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Generic

from pipeline.core.errors import PipelineError
from pipeline.core.record.step import Facts, Step


@dataclass(frozen=True)
class StageResult(Generic[Facts]):
    """Holds a stage's step for the record, any error, and the files that it made."""

    step: Step[Facts]
    error: PipelineError | None = field(default=None, kw_only=True)  # for a failure that has findings too
    files: Mapping[str, bytes] = field(default_factory=dict, kw_only=True)  # for the run's folder


def failed(error: PipelineError, facts: Facts | None) -> Step[Facts]:
    """Returns a failed step whose reason is the error's message."""
    return Step("failed", facts, error.message)
