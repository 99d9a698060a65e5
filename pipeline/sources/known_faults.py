"""Says which of TensorRT's known faults a build avoids. It is part of a graph's key, so it does not load onnx."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pipeline.config.lowering import LoweringSettings
from pipeline.config.precision import QUANTIZED
from pipeline.core.errors import GraphRefusedError
from pipeline.core.record.build import AvoidedFault
from pipeline.trt.environment import Backend

if TYPE_CHECKING:
    import onnx_ir as ir

    from pipeline.core.record.parse import LoweredNode
    from pipeline.graph.faults import Fault
    from pipeline.graph.lowering import ReplacedNode, UnloweredNode

_NAMES_SHOWN = 3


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
    def of(backend: Backend, settings: LoweringSettings, precision: str) -> FaultPolicy:
        return FaultPolicy(backend.name, backend.version, precision == "fp32", settings.enabled, settings.assume_fixed)

    def possible_faults(self) -> tuple[Fault, ...]:
        from pipeline.graph import faults

        possible = faults.affecting(self.backend, self.version, self.assume_fixed)
        return tuple(fault for fault in possible if self.true_fp32 or fault is not faults.TF32_PRODUCTS)


def by_fault(changes: Iterable[ReplacedNode | LoweredNode]) -> list[AvoidedFault]:
    """Group the replaced nodes by the fault that each avoids."""
    groups: dict[tuple[str, str], list[str]] = {}
    for change in changes:
        if change.fault:
            groups.setdefault((change.fault, change.becomes), []).append(change.node)
    return [AvoidedFault(fault, tuple(nodes), becomes) for (fault, becomes), nodes in groups.items()]


def describe(avoided: AvoidedFault) -> str:
    subject = f"'{avoided.nodes[0]}' is" if len(avoided.nodes) == 1 else f"each of {len(avoided.nodes)} nodes is"
    return f"to avoid TensorRT's known fault {avoided.fault}, {subject} built as {avoided.becomes}."


def refuse_matches(model: ir.Model, possible: Sequence[Fault]) -> None:
    """Refuse a model that matches a fault, for a run that may not replace nodes."""
    from pipeline.graph import faults

    matches = faults.find(model, possible)
    if fault := next(iter(matches.values()), None):
        nodes = [(node.op_type, str(node.name)) for node in matches if matches[node] is fault]
        fix = f"set lowering.enabled=true, which builds a safe form; or {fault.way_out}."
        raise GraphRefusedError(f"{_accusation(fault, nodes)}.", fix, [name for _, name in nodes])


def refuse_remaining(remaining: Sequence[UnloweredNode]) -> None:
    """Refuse a model in which a node that matches a fault could not be given its safe form."""
    for first in remaining:
        if fault := first.fault:
            nodes = [(other.op, other.node) for other in remaining if other.fault is fault]
            raise GraphRefusedError(
                f"{_accusation(fault, nodes)}. There is no safe form for '{first.node}': {first.reason}.",
                f"{fault.way_out}. If the engine check passes on your GPU with lowering.assume_fixed=[{fault.name}], "
                "your TensorRT does not have this fault.",
                [name for _, name in nodes],
            )


def _accusation(fault: Fault, nodes: Sequence[tuple[str, str]]) -> str:
    listed = ", ".join(f"{op} '{name}'" for op, name in nodes[:_NAMES_SHOWN])
    more = f" and {len(nodes) - _NAMES_SHOWN} more" if len(nodes) > _NAMES_SHOWN else ""
    return f"TensorRT may {fault.symptom} (the known fault {fault.name}). This model has that at {listed}{more}"


def faults_in(model: ir.Model, backend: str, version: str, precision: str) -> tuple[str, ...]:
    """Name the faults that a normalized source graph matches, or would match once it has this precision."""
    from pipeline.graph import faults
    from pipeline.graph.edit import MULTIPLY_ADD_OPS, all_nodes
    from pipeline.graph.faults import patterns

    possible = FaultPolicy(backend, version, precision == "fp32").possible_faults()
    matched = list(faults.find(model, possible).values())
    if precision in ("fp16", "bf16", *QUANTIZED) and any(
        patterns.follows_pointwise_convolution(node) for node in all_nodes(model.graph)
    ):
        matched += [fault for fault in possible if fault.matches is patterns.is_mergeable_convolution]
    made_by_conversion = {
        "fp32": (faults.TF32_PRODUCTS, MULTIPLY_ADD_OPS),
        "fp8": (faults.FP8_CONVOLUTION, {"Conv"}),
    }
    made, operators = made_by_conversion.get(precision, (None, ()))
    if any(node.op_type in operators for node in all_nodes(model.graph)):
        matched += [fault for fault in possible if fault is made]
    return tuple(dict.fromkeys(fault.name for fault in matched))
