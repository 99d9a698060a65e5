"""Removes optional outputs that nothing reads, such as MaxPool's indices or a normalization's mean."""

from __future__ import annotations

import onnx

from pipeline.graph.lowering.context import LoweringContext, Results
from pipeline.graph.lowering.rule import ANY, LoweringRule


def _drop(site: LoweringContext) -> Results:
    node, opset = site.node, site.opsets.get("", 1)
    # The number of BatchNormalization's outputs must agree with its mode.
    if node.domain or node.op_type == "BatchNormalization" or not onnx.defs.has(node.op_type, opset):
        return None
    formal, count = onnx.defs.get_schema(node.op_type, opset).outputs, len(node.outputs)
    optional = onnx.defs.OpSchema.FormalParameterOption.Optional
    while 1 < count <= len(formal) and formal[count - 1].option == optional and not site.is_read(count - 1):
        count -= 1
    if node.op_type == "Attention" and site.optional(4):  # a cache that comes in must go out
        count = max(count, 3)
    return site.again(node.inputs, count) if count < len(node.outputs) else None


RULE = LoweringRule("unread_outputs", "the same node without the outputs that nothing reads", {ANY: _drop})
