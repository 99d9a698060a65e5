"""Declares what decides whether an engine ships, and where to."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from pipeline.config.options import number, one_of, option, path

EXPORT_FORMATS = ("plain", "triton", "ultralytics")


@dataclass(frozen=True)
class GateSettings:
    """Holds how much worse than its baseline a run may be."""

    latency_margin: float = option(0.05, number(0), "Share by which times may grow, on top of measured noise")
    error_margin: float = option(0.5, number(0), "Share by which the error may grow")
    size_margin: float = option(0.05, number(0), "Share by which the engine may grow")


@dataclass(frozen=True)
class ExportSettings:
    """Holds where and in which format a job exports its engine."""

    to: Path | None = option(None, path, "Where a job that passes exports itself; a current export is left alone")
    format: str = option("plain", one_of(*EXPORT_FORMATS), "`plain`, `triton` or `ultralytics`")
