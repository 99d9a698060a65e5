"""Declares what decides whether an engine ships, and where to."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from pipeline.config.options import number, one_of, option, path
from pipeline.core.units import parse_size

EXPORT_FORMATS = ("plain", "triton", "ultralytics")


def _memory_limit(value: object) -> int:
    if (size_bytes := parse_size(value)) < 1:
        raise ValueError("a size above zero, such as 500MiB or 2GiB; null for no limit")
    return size_bytes


@dataclass(frozen=True)
class GateSettings:
    """Holds the absolute limits of a run, and how much worse than its baseline it may be."""

    max_latency_ms: float | None = option(None, number(0.001), "Most median latency, with no baseline; exit 5 if over")
    max_memory: int | None = option(
        None, _memory_limit, "Most GPU memory for weights, scratch and buffers, written as `workspace`; exit 5 if over"
    )
    latency_margin: float = option(0.05, number(0), "Share by which times may grow, on top of measured noise")
    error_margin: float = option(0.5, number(0), "Share by which the error may grow")
    size_margin: float = option(0.05, number(0), "Share by which the engine may grow")


@dataclass(frozen=True)
class ExportSettings:
    """Holds where and in which format a job exports its engine."""

    to: Path | None = option(None, path, "Where a job that passes exports itself; a current export is left alone")
    format: str = option("plain", one_of(*EXPORT_FORMATS), "`plain`, `triton` or `ultralytics`")
