"""Declares the top-level settings, and the groups under them."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.config.builder import Builder, Cache
from pipeline.config.lowering import Lowering
from pipeline.config.model import Model
from pipeline.config.options import existing_path, flag, group, many, number, one_of, option, path
from pipeline.config.precision import PRECISIONS, Calibration, Casting
from pipeline.config.release import Export, Gate
from pipeline.config.speed import Benchmark, Tuning
from pipeline.config.verify import Verify
from pipeline.core.units import parse_size
from pipeline.signature.shapes import Given, read_batch, read_shapes

STAGES = ("parse", "build", "verify", "benchmark")


def _stages(value: Any) -> tuple[str, ...]:
    chosen = many(one_of(*STAGES))(value)
    if not chosen:
        raise ValueError(f"at least one of: {', '.join(STAGES)}")
    return chosen


@dataclass(frozen=True)
class Settings:
    """Holds every setting of a job."""

    shapes: Given | None = option(None, read_shapes, "`name:1x3x8x8` or a list of them; replaces `model.profiles`")
    batch: tuple[int, int, int] | None = option(None, read_batch, "`8` or `[min,opt,max]`; applied last")
    precision: str = option(
        "native", one_of(*PRECISIONS), ", ".join(f"`{name}`" for name in PRECISIONS), inherit="${model.precision}"
    )
    workspace: int | None = option(
        None, parse_size, "`3GiB`, `512MiB`, `3G`; a bare number is MiB. No limit if null", inherit="${model.workspace}"
    )
    timing_cache: Path | None = option(
        None, path, "A trtexec cache file, a folder that hosts share, or null", inherit="${model.timing_cache}"
    )
    backend: str = option("auto", one_of("auto", "tensorrt", "tensorrt_rtx"), "`auto`, `tensorrt` or `tensorrt_rtx`")
    engines_dir: Path = option("engines", path, "The engine store")
    stages: tuple[str, ...] = option(STAGES, _stages, "Which stages to run; parse always does")
    require_gpu: bool = option(False, flag, "Exit 2 where a stage would be skipped for want of a GPU")
    engine: Path | None = option(
        None, existing_path, "Verify and benchmark this plan or export instead of building one"
    )
    tune: bool = option(False, flag, "Search for a faster engine that still verifies")
    baseline: Path | None = option(
        None, existing_path, "The folder of a run, a sweep or an export; exit 5 if this run is worse"
    )
    job_timeout_s: float | None = option(None, number(0.001), "Stop a run, or a sweep's job, that takes longer")
    model: Model = group(Model)
    builder: Builder = group(Builder)
    lowering: Lowering = group(Lowering)
    casting: Casting = group(Casting)
    calibration: Calibration = group(Calibration)
    cache: Cache = group(Cache)
    verify: Verify = group(Verify)
    benchmark: Benchmark = group(Benchmark)
    tuning: Tuning = group(Tuning)
    gate: Gate = group(Gate)
    export: Export = group(Export)
