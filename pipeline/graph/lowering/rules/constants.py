"""Folds nodes whose results are constant, and inputs that the graph computes from fixed shapes."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from pipeline.graph.analysis import static_shapes
from pipeline.graph.edit import subgraphs
from pipeline.graph.lowering.context import LoweringContext, Results
from pipeline.graph.lowering.rule import ANY, LoweringRule


def _fold(site: LoweringContext) -> Results:
    node = site.node
    if subgraphs(node) or not all(isinstance(value.type, ir.TensorType) for value in node.outputs):
        return None
    inputs = {value: site.known.fixed(value) for value in node.inputs if value is not None}
    arrays = {str(value.name): data for value, data in inputs.items() if data is not None}
    if len(arrays) == len(inputs):
        for fact in site.known.at_corners(node.outputs[0]):
            site.afford(fact.size_bytes)
        if results := static_shapes.evaluate(node, arrays, site.opsets):
            return [site.constant(np.asarray(data), old.dtype) for old, data in zip(node.outputs, results, strict=True)]
    computed = {value: data for value, data in inputs.items() if data is not None and value.const_value is None}
    if not computed or node.domain:
        return None
    return site.again([site.constant(computed[value]) if value in computed else value for value in node.inputs])


RULE = LoweringRule("constants", "constants, computed from the fixed shapes", {ANY: _fold})
