"""Defines what the advice rules record."""

from __future__ import annotations

from msgspec import Struct


class Finding(Struct, frozen=True):
    """Holds one piece of advice, with the numbers that it rests on."""

    title: str
    numbers: str
    action: str
    at_stake_ms: float | None = None  # a rough figure for what one inference might gain
    level: str = "advice"  # or serious, or harmless; in `explain`, failed
    rule: str = ""


class ProfileOverview(Struct, frozen=True):
    """Summarizes a layer profile as shares of the layers' time."""

    layers: int
    tensor_core_share: float | None
    tensor_cores_inferred: bool
    reformat_share: float
    bound_by: dict[str, float]
    roofline_share: float | None
    kernels: int | None = None  # how many were traced; None where the times are those of TensorRT's profiler
    fallback_share: float = 0.0  # in products written for an older architecture
