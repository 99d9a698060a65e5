"""Defines the settings of TensorRT's builder and its timing cache."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.config.options import existing_path, flag, many, number, one_of, option, whole


def _compute_capability(value: Any) -> str:
    match = re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)", str(value).strip().lower())
    if not match:
        raise ValueError("compute capabilities such as [8.6,8.9]")
    return f"{match[1]}.{match[2]}"


@dataclass(frozen=True)
class BuilderSettings:
    """Holds the `builder.*` settings."""

    optimization_level: int | None = option(None, whole(0, 5), "0 to 5; higher searches longer. TensorRT's own if null")
    aux_streams: int | None = option(None, whole(0, 64), "Most extra streams inside one inference")
    opt_profile: bool = option(False, flag, "Add a fixed profile at the opt of each range, which can run faster")
    sparsity: bool = option(False, flag, "Use 2:4 sparse kernels where the weights allow")
    hardware_compatibility: str | None = option(
        None, one_of("ampere_plus", "same_compute_capability"), "`ampere_plus` or `same_compute_capability` (classic)"
    )
    version_compatible: bool = option(False, flag, "Let later TensorRT releases load the engine")
    compute_capabilities: tuple[str, ...] = option((), many(_compute_capability), "Targets, such as `[8.6,8.9]` (RTX)")
    platform: str | None = option(None, one_of("windows"), "`windows` builds on Linux for Windows (classic)")
    plugins: tuple[Path, ...] = option((), many(existing_path), "Plugin libraries to load")
    device: int | None = option(None, whole(0), "CUDA device index. If null 0, and a sweep spreads over all")
    timeout_s: float | None = option(None, number(0.001), "Stop a build that takes longer; 6 hours if null")
    verbose: bool = option(False, flag, "Put TensorRT's verbose messages in the log")


@dataclass(frozen=True)
class CacheSettings:
    """Holds the `cache.*` settings."""

    strict: bool = option(False, flag, "Fail on any timing-cache miss, for repeatable builds (classic)")
