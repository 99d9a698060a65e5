"""Defines a part, and what each kind of model in several parts gives the driver."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from pipeline.build.build_stage import BuildResult
from pipeline.config.settings import Settings
from pipeline.core.overrides import Overrides
from pipeline.core.record.benchmark import BenchmarkFacts
from pipeline.core.record.parse import ParseFacts
from pipeline.core.record.parts import PartsLayout, Runtime
from pipeline.core.record.stage_result import StageResult
from pipeline.core.record.step import Skip
from pipeline.core.record.verify import VerifyFacts
from pipeline.core.signature.shapes import ProfileSetting
from pipeline.job_context import JobContext


@dataclass(frozen=True)
class Part:
    """Describes one graph of a model. On TensorRT it becomes a single-model job of its own."""

    name: str
    onnx: Path  # the reference for this part's own check
    runtime: Runtime = "tensorrt"
    profiles: tuple[ProfileSetting, ...] = ()  # the kind of model takes those in `model.parts` into account
    verify_calls: Path | None = None  # from `recording.record`; synthetic inputs are used without it
    calibration_calls: Path | None = None  # likewise, from `calibration.data`
    # Settings of its job that differ from the whole model's, by dotted key. Those in `model.parts` are applied last.
    overrides: Overrides = field(default_factory=dict)
    multiply_adds: int | None = None  # at the opt shapes, for a part on onnxruntime; a build counts those of the others


@dataclass(frozen=True)
class BuiltPart:
    """Holds a part once its own job has passed."""

    part: Part
    # The rest is None for a part on onnxruntime.
    settings: Settings | None = None  # after any repair and tuning
    build: BuildResult | None = None  # with `graph` and `plan`
    effective_precision: str | None = None  # the lossiest arithmetic in its engine
    first_settings: Settings | None = None  # before any repair or tuning


BuiltParts = Mapping[str, BuiltPart]


def cannot_run(parts: BuiltParts) -> Skip | None:
    """Says why this host cannot run the engines of these parts, or returns None if it can."""
    return next((built.build.cannot_run for built in parts.values() if built.build and built.build.cannot_run), None)


class MultipartModel(Protocol):
    """Is a model in several parts, once its files have been read and found to fit together."""

    @property
    def facts(self) -> ParseFacts:
        """Returns what the parse stage records of the whole model."""

    @property
    def layout(self) -> PartsLayout:
        """Returns how `open_engine` is to run the parts together."""

    def parts(self, context: JobContext) -> Sequence[Part]:
        """Returns the parts, after recording their inputs unless the store has them."""

    def verify(self, parts: BuiltParts, context: JobContext) -> StageResult[VerifyFacts]:
        """Checks the prepared graphs together and, unless `cannot_run(parts)`, the engines together."""

    def benchmark(self, parts: BuiltParts, context: JobContext) -> StageResult[BenchmarkFacts]:
        """Times the engines together. It is called only where they can run."""
