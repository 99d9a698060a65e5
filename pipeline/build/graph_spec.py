"""Describes the graph that TensorRT is given, and the precision that it computes in."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pipeline.build.calibration import CalibrationData, CalibrationRanges
from pipeline.build.component import Component
from pipeline.config.precision import CALIBRATED, QUANTIZED, CastingSettings
from pipeline.config.settings import Settings
from pipeline.core.signature.info import TensorInfo
from pipeline.sources.known_faults import FaultPolicy
from pipeline.sources.samples import Samples
from pipeline.sources.source_model import RewrittenModel, SourceModel

_LOSSINESS = ("fp32", "tf32", "fp16", "bf16", "fp8", "int8", "int4")


@dataclass(frozen=True)
class Int4Spec:
    """Holds what decides how precision=int4 rounds the weights."""

    block_size: int
    int8_nodes: tuple[str, ...]
    data: CalibrationData | None


@dataclass(frozen=True)
class GraphSpec:
    """Holds everything that decides the prepared graph."""

    base: RewrittenModel
    precision: str  # tf32 is fp32 here: only the builder tells them apart
    casting: CastingSettings
    samples: Samples | None  # where ranges are measured
    ranges: dict[str, float] | None  # where nodes are quantized
    skip_nodes: tuple[str, ...]
    means: dict[str, list[float]]
    faults: FaultPolicy | None  # None for a graph that only the CPU will run
    int4: Int4Spec | None = None
    uncrowded: bool = False  # suppression has room only for an uncrowded frame

    @staticmethod
    def of(
        component: Component,
        settings: Settings,
        calibration: CalibrationRanges | None,
        faults: FaultPolicy | None,
        weight_data: CalibrationData | None = None,
    ) -> GraphSpec:
        """Returns the spec of the graph that these settings ask for."""
        precision, casting = settings.precision.replace("tf32", "fp32"), settings.casting
        options = settings.calibration
        int4 = Int4Spec(options.block_size, options.int8_nodes, weight_data) if precision == "int4" else None
        skip_nodes = (
            (*calibration.skip_nodes, *options.skip_nodes) if calibration else options.skip_nodes if int4 else ()
        )
        return GraphSpec(
            base=RewrittenModel(component.source, settings.tuning.rewrites, settings.tuning.forms),
            precision=precision,
            casting=casting,
            samples=component.range_inputs if casting.protect and precision not in ("native", "fp32") else None,
            ranges=calibration.ranges if calibration else None,
            skip_nodes=tuple(dict.fromkeys(skip_nodes)),
            means=calibration.means if calibration else {},
            faults=faults,
            int4=int4,
        )

    @property
    def source(self) -> SourceModel:
        """Returns the model that the graph is made from."""
        return self.base.source

    def shortfall(self, shares: Mapping[str, float]) -> str | None:
        """Returns a warning if under half of the multiply-adds are in the precision asked for or a narrower one."""
        share = sum(part for name, part in shares.items() if name in (self.precision, *CALIBRATED))
        if self.precision in ("native", "fp32", "int4") or not shares or share >= 0.5:
            return None
        most = max(shares, key=shares.__getitem__)
        return (
            f"only {share:.1%} of the multiply-adds are in {self.precision} and {shares[most]:.1%} are in {most}, "
            f"so expect little gain from precision={self.precision}."
        )


def effective_precision(source: SourceModel, asked: str, casting: CastingSettings) -> str:
    """Names the lossiest arithmetic in the engine, which sets the limits."""
    return lossiest_arithmetic(source.info.precision, source.info.outputs, asked, casting.io)


def lossiest_arithmetic(file_precision: str, outputs: Sequence[TensorInfo], asked: str, io: str | None) -> str:
    """Returns `effective_precision` from what a run's record says of the model's file."""
    if asked == "native":
        asked = "tf32" if file_precision == "fp32" else file_precision
    # A file's fp16 outputs, or its Q/DQ nodes, round whatever the precision.
    rounds = io == "fp16" or file_precision == "fp16" or any(output.dtype == "float16" for output in outputs)
    return max(
        asked,
        file_precision if file_precision in QUANTIZED else asked,
        "fp16" if rounds else asked,
        key=_LOSSINESS.index,
    )
