"""Simplifies a node of any operator, by folding constants or by dropping outputs that nothing reads."""

from __future__ import annotations

import numpy as np
import onnx
import onnx_ir as ir

from pipeline.graph.analysis import static_shapes
from pipeline.graph.edit import subgraphs
from pipeline.graph.lowering.rule import ANY, LoweringContext, LoweringRule, Results


def _fold(ctx: LoweringContext) -> Results:
    """Fold a node whose results are constant, or those of its inputs that are computed from fixed shapes."""
    node = ctx.node
    if subgraphs(node) or not all(isinstance(value.type, ir.TensorType) for value in node.outputs):
        return None
    inputs = {value: ctx.analysis.fixed(value) for value in node.inputs if value is not None}
    arrays = {str(value.name): data for value, data in inputs.items() if data is not None}
    if len(arrays) == len(inputs):
        for tensor in ctx.analysis.at_corners(node.outputs[0]):
            ctx.afford(tensor.size_bytes)
        if results := static_shapes.evaluate(node, arrays, ctx.opsets):
            return [ctx.constant(np.asarray(data), old.dtype) for old, data in zip(node.outputs, results, strict=True)]
    computed = {value: data for value, data in inputs.items() if data is not None and value.const_value is None}
    if not computed or node.domain:
        return None
    return ctx.again([ctx.constant(computed[value]) if value in computed else value for value in node.inputs])


def _drop_unread_outputs(ctx: LoweringContext) -> Results:
    """Remove optional outputs that nothing reads, such as MaxPool's indices or a normalization's mean."""
    node, opset = ctx.node, ctx.opsets.get("", 1)
    # The number of BatchNormalization's outputs must agree with its mode.
    if node.domain or node.op_type == "BatchNormalization" or not onnx.defs.has(node.op_type, opset):
        return None
    formal, count = onnx.defs.get_schema(node.op_type, opset).outputs, len(node.outputs)
    optional = onnx.defs.OpSchema.FormalParameterOption.Optional
    while 1 < count <= len(formal) and formal[count - 1].option == optional and not ctx.is_read(count - 1):
        count -= 1
    if node.op_type == "Attention" and ctx.optional(4):  # a cache that comes in must go out
        count = max(count, 3)
    return ctx.again(node.inputs, count) if count < len(node.outputs) else None


CONSTANTS = LoweringRule("constants", "constants, computed from the fixed shapes", {ANY: _fold})
UNREAD_OUTPUTS = LoweringRule(
    "unread_outputs", "the same node without the outputs that nothing reads", {ANY: _drop_unread_outputs}
)
