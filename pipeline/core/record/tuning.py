"""Defines what a search for a faster engine records."""

from __future__ import annotations

from msgspec import Struct

from pipeline.core.overrides import Overrides


class Trial(Struct, frozen=True, omit_defaults=True):
    """Records one candidate's changes and how it did."""

    changes: Overrides
    outcome: str
    speedup: float | None = None
    latency_ms: float | None = None
    at_stake_ms: float | None = None  # the time of the layers that its rewrites change


class TuningFacts(Struct, frozen=True, omit_defaults=True):
    """Holds the results of tuning."""

    objective: str
    speedup: float
    changes: Overrides
    command: str
    finished: bool
    trials: tuple[Trial, ...]
    profiled_by: str | None = None  # "cupti" or "tensorrt", whose layer times the candidates were ordered by
