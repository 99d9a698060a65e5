"""Merges convolutions of one tensor with the same geometry into one wider Conv, whose result is sliced.

Those that feed a network output are left alone: copying their slices out costs more than merging saves.
"""

from __future__ import annotations

from collections import defaultdict

import numpy as np
import onnx_ir as ir

from pipeline.graph.analysis.shape_analysis import ShapeAnalysis
from pipeline.graph.edit import Editor
from pipeline.graph.rewrites.conv import Conv, activation_of, add_activation, add_conv, add_slice, convs


def rewrite(model: ir.Model, analysis: ShapeAnalysis) -> bool:
    """Merges each such group, and returns whether there was one."""
    groups: dict[object, list[tuple[Conv, list[ir.Node]]]] = defaultdict(list)
    for conv in convs(model):
        nodes = activation_of(conv)
        if not any(node.outputs[0].is_graph_output() for node in (conv.node, *nodes)):
            kind = str(
                [(node.op_type, [(name, attr.value) for name, attr in node.attributes.items()]) for node in nodes]
            )
            groups[conv.source, conv.kernel, conv.strides, conv.pads, kind].append((conv, nodes))
    siblings = [group for group in groups.values() if len(group) > 1]
    editor = Editor(model)
    for group in siblings:
        first, activation = group[0]
        weights, bias = (
            np.concatenate([sibling.weights for sibling, _ in group]),
            np.concatenate([sibling.bias for sibling, _ in group]),
        )
        source = first.node.inputs[0]  # not first.source, which an earlier merge may have replaced
        assert source is not None
        value = add_conv(editor, first, source, weights, bias, pads=first.pads, strides=first.strides)
        value = add_activation(editor, activation, value)
        start = 0
        for conv, nodes in group:
            part = add_slice(editor, value, value, axes=[1], start=start, end=start + len(conv.weights))
            editor.replace(nodes[-1].outputs[0] if nodes else conv.result, part)
            start += len(conv.weights)
    return bool(siblings)
