"""Keeps a 1-D convolution apart from a single number that is added to it, as in `conv(x) + zeros_like(...)`.

At a dynamic length, TensorRT-RTX merges that number into a bias of the wrong rank, and the build fails.
"""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir

from pipeline.graph.edit import attribute, is_op, made_by
from pipeline.graph.lowering.rule import LoweringContext, LoweringRule, Results


def _is_convolved_in_1d(value: ir.Value | None) -> bool:
    if (convolution := made_by(value, "Conv")) is None or (weights := convolution.inputs[1]) is None:
        return False
    return len(attribute(convolution, "kernel_shape") or (weights.shape or ())[2:]) == 1


def _is_single_number(value: ir.Value | None) -> bool:
    source = spreading.inputs[0] if (spreading := made_by(value, "Expand")) else value
    is_constant = source is not None and source.const_value is not None and source.const_value.size == 1
    return is_constant or made_by(source, "ConstantOfShape") is not None


def _convolved_side(node: ir.Node) -> int | None:
    for side in (0, 1) if is_op(node, "Add", "Sub") else ():
        if _is_convolved_in_1d(node.inputs[side]) and _is_single_number(node.inputs[1 - side]):
            return side
    return None


def _behind_activation(ctx: LoweringContext) -> Results:
    if (side := _convolved_side(ctx.node)) is None:
        return None
    operands = list(ctx.node.inputs)
    operands[side] = ctx.op.LeakyRelu(ctx.input(side), alpha=1.0)
    return ctx.again(operands)


def _claims(node: ir.Node, refused: Collection[str]) -> bool:
    """Claims each such node of a graph with dynamic inputs, since a failed build leads to only one at a time."""
    inputs = node.graph.inputs if node.graph is not None and _convolved_side(node) is not None else ()
    return any(value.shape is not None and value.shape.is_dynamic() for value in inputs)


RULE = LoweringRule(
    "scalar_bias",
    "the same sum behind a LeakyRelu of slope 1",
    dict.fromkeys(("Add", "Sub"), _behind_activation),
    _claims,
)
