"""Defines what a search for a faster engine records."""

from __future__ import annotations

from msgspec import Struct

from pipeline.core.overrides import Overrides
from pipeline.core.record.memory import GpuMemory


class Trial(Struct, frozen=True, omit_defaults=True):
    """Records one candidate's changes and how it did."""

    changes: Overrides
    outcome: str
    speedup: float | None = None
    latency_ms: float | None = None
    at_stake_ms: float | None = None  # the time of the layers that its rewrites change


class SiteTrial(Struct, frozen=True, omit_defaults=True):
    """Records how the equal forms of a layer did in tiny engines. Times are for all the layers that are like it."""

    site: str  # the first one's name
    count: int
    ms: float  # in the engine that the search started from
    limit_ms: float
    saved_ms: dict[str, float | None]  # by form; 0 within the noise, and None if it did not build or gave wrong values
    winner: str | None
    timed_now: bool  # False if the store knew every form


class MeasuredCandidate(Struct, frozen=True, omit_defaults=True):
    """Records the latency, the memory and the error of one of the candidates that tuning chose between."""

    changes: Overrides
    precision: str
    latency_ms: float
    memory: GpuMemory
    error: float | None
    outcome: str  # "chosen", "within the limits", "failed verification", or which limits it is over
    built: bool = False  # the run went on with it; where none fits, that is the plain build
    nearest_miss: bool = False


class TuningFacts(Struct, frozen=True, omit_defaults=True):
    """Holds the results of tuning."""

    objective: str
    speedup: float | None  # None if nothing was timed, and the changes are those that won on another host
    changes: Overrides
    command: str
    finished: bool
    trials: tuple[Trial, ...]
    profiled_by: str | None = None  # "cupti" or "tensorrt", whose layer times the candidates were ordered by
    sites: tuple[SiteTrial, ...] = ()
    timed_on: str | None = None  # the GPU and TensorRT of that other host
    # These are set where there are limits, or several precisions.
    candidates: tuple[MeasuredCandidate, ...] = ()
    error_measure: str | None = None
    max_latency_ms: float | None = None
    max_memory_bytes: float | None = None
