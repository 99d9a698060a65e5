"""Keeps the known faults of TensorRT out of the graph that it is given, and tells the user what that took.

The table is in `graph.faults`. It loads onnx, so it is imported only when a graph is made.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from msgspec.structs import replace

from pipeline.core.record.build import AvoidedFault, Conversion
from pipeline.core.signature import shapes
from pipeline.sources.known_faults import (
    by_fault,
    describe,
    refuse_matches,
    refuse_remaining,
)

if TYPE_CHECKING:
    import onnx_ir as ir

    from pipeline.build.graph_spec import GraphSpec
    from pipeline.job_context import JobContext


def unquantizable(model: ir.Model, spec: GraphSpec) -> list[ir.Node]:
    """Lists the nodes that quantization must leave in fp16, because quantizing them would match a known fault."""
    from pipeline.graph import faults

    if spec.precision != "fp8" or spec.faults is None or faults.FP8_CONVOLUTION not in spec.faults.possible_faults():
        return []
    return [node for node in model.graph if node.op_type == "Conv"]


def apply(model: ir.Model, conversion: Conversion, spec: GraphSpec, context: JobContext) -> tuple[ir.Model, Conversion]:
    """Gives the converted graph the safe form of each fault that it matches, and records that in the conversion."""
    from pipeline.graph import lowering

    if spec.faults is None:
        return model, conversion
    possible, source = spec.faults.possible_faults(), spec.source
    if not spec.faults.may_replace:
        refuse_matches(model, possible)
    outcome = lowering.avoid_faults(model, possible, shapes.all_corners(source.profiles), source.shape_tensors)
    refuse_remaining(outcome.remaining)
    avoided = (*_left_unquantized(outcome.model, conversion, spec), *by_fault(outcome.lowered))
    for change in avoided:
        context.note(describe(change))
    return outcome.model, replace(conversion, avoided_faults=avoided)


def _left_unquantized(model: ir.Model, conversion: Conversion, spec: GraphSpec) -> list[AvoidedFault]:
    from pipeline.graph import faults

    if conversion.quantized is None or not (nodes := unquantizable(model, spec)):
        return []
    return [AvoidedFault(faults.FP8_CONVOLUTION.name, tuple(str(node.name) for node in nodes), "an fp16 convolution")]
