"""Says which of TensorRT's known faults a build avoids. It is part of a graph's key, so it does not load onnx."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from pipeline.config.lowering import Lowering
from pipeline.trt.environment import Backend

if TYPE_CHECKING:
    from pipeline.graph.faults import Fault


@dataclass(frozen=True)
class FaultPolicy:
    """Everything that decides which faults a build avoids."""

    backend: str
    version: str
    true_fp32: bool
    may_replace: bool = True  # otherwise a model that matches a fault is refused
    assume_fixed: tuple[str, ...] = ()

    @staticmethod
    def of(backend: Backend, settings: Lowering, precision: str) -> FaultPolicy:
        return FaultPolicy(backend.name, backend.version, precision == "fp32", settings.enabled, settings.assume_fixed)

    def possible_faults(self) -> tuple[Fault, ...]:
        from pipeline.graph import faults

        possible = faults.affecting(self.backend, self.version, self.assume_fixed)
        return tuple(fault for fault in possible if self.true_fp32 or fault is not faults.TF32_PRODUCTS)
