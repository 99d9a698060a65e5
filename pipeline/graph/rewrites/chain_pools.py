"""Makes max pools of one tensor with growing windows, as in spatial pyramid pooling, reuse each other's results.

A 9x9 maximum is the 5x5 maximum of 5x5 maxima, which reads a third as much.
"""

from __future__ import annotations

import itertools
from collections import defaultdict

import onnx_ir as ir

from pipeline.graph.analysis.shape_analysis import ShapeAnalysis
from pipeline.graph.edit import attribute, set_attribute


def _reach(node: ir.Node) -> int:
    """Returns how far a square, same-padded pool of stride 1 looks to each side; 0 for any other node."""
    if node.op_type != "MaxPool" or len(node.outputs) > 1:
        return 0
    reach = attribute(node, "kernel_shape")[0] // 2
    plain = all(attribute(node, name, [1, 1]) == [1, 1] for name in ("strides", "dilations"))
    same = attribute(node, "kernel_shape") == [2 * reach + 1] * 2 and attribute(node, "pads") == [reach] * 4
    return reach if plain and same else 0


def rewrite(model: ir.Model, analysis: ShapeAnalysis) -> bool:
    """Feeds each such pool from the next smaller one, and returns whether there was one."""
    groups: dict[object, dict[int, ir.Node]] = defaultdict(dict)
    for node in model.graph:
        if reach := _reach(node):
            groups[node.inputs[0]][reach] = node
    for pools in groups.values():
        for inner, outer in itertools.pairwise(sorted(pools)):
            pools[outer].replace_input_with(0, pools[inner].outputs[0])
            set_attribute(pools[outer], "kernel_shape", [2 * (outer - inner) + 1] * 2)
            set_attribute(pools[outer], "pads", [outer - inner] * 4)
    model.graph.sort()
    return any(len(pools) > 1 for pools in groups.values())
