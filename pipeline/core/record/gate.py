"""Defines what the gate records."""

from __future__ import annotations

from msgspec import Struct

from pipeline.core.record.benchmark import Noise
from pipeline.core.record.memory import GpuMemory
from pipeline.core.record.step import Status
from pipeline.core.signature.shapes import Point


class GateTiming(Struct, frozen=True):
    """Holds median times, how far each moved while it was measured, and the conditions of the measurement."""

    latency_ms: float
    compute_ms: float
    noise: Noise
    gpu: str | None
    shapes: Point
    transfers: bool


class ModelIdentity(Struct, frozen=True):
    """Holds what tells a later version of a model from another model."""

    name: str
    named: bool  # by model.name, rather than after its file or its generator
    sha256: str
    place: str  # a fingerprint of its path
    inputs: tuple[str, ...]
    structure: str | None  # a fingerprint of what new weights leave unchanged; None if it has no weights


class GateFigures(Struct, frozen=True):
    """Holds the figures of a run that the gate compares."""

    model: ModelIdentity
    engine_bytes: int
    engine_error: float | None
    graph_error: float | None
    timing: GateTiming | None
    memory: GpuMemory | None = None


class GateCheck(Struct, frozen=True, omit_defaults=True):
    """Records how one figure compares with the baseline's, or with an absolute limit."""

    name: str
    status: Status
    summary: str
    baseline: float | None = None
    value: float | None = None
    limit: float | None = None


class GateFacts(Struct, frozen=True, omit_defaults=True):
    """Holds the results of the gate."""

    baseline: str | None  # None if there are only absolute limits
    checks: tuple[GateCheck, ...]
    memory: GpuMemory | None = None  # where an absolute limit is set
