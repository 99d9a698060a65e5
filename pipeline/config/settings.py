"""Declares the top-level settings, and the groups under them."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.config.builder import BuilderSettings, CacheSettings
from pipeline.config.generation import GenerationSettings
from pipeline.config.lowering import LoweringSettings
from pipeline.config.model import ModelSettings
from pipeline.config.options import existing_path, flag, group, many, number, one_of, option, path
from pipeline.config.precision import PRECISIONS, CalibrationSettings, CastingSettings
from pipeline.config.release import ExportSettings, GateSettings
from pipeline.config.speed import BenchmarkSettings, TuningSettings
from pipeline.config.verify import VerifySettings
from pipeline.core.record.step import STAGES
from pipeline.core.signature.shapes import ProfileSetting, read_batch, read_shapes
from pipeline.core.units import parse_size


def _stages(value: Any) -> tuple[str, ...]:
    chosen = many(one_of(*STAGES))(value)
    if not chosen:
        raise ValueError(f"at least one of: {', '.join(STAGES)}")
    return chosen


@dataclass(frozen=True)
class Settings:
    """Holds every setting of a job."""

    shapes: ProfileSetting | None = option(
        None, read_shapes, "`name:1x3x8x8` or a list of them; replaces `model.profiles`"
    )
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
    model: ModelSettings = group(ModelSettings)
    builder: BuilderSettings = group(BuilderSettings)
    lowering: LoweringSettings = group(LoweringSettings)
    generation: GenerationSettings = group(GenerationSettings)
    casting: CastingSettings = group(CastingSettings)
    calibration: CalibrationSettings = group(CalibrationSettings)
    cache: CacheSettings = group(CacheSettings)
    verify: VerifySettings = group(VerifySettings)
    benchmark: BenchmarkSettings = group(BenchmarkSettings)
    tuning: TuningSettings = group(TuningSettings)
    gate: GateSettings = group(GateSettings)
    export: ExportSettings = group(ExportSettings)
