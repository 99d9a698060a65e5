"""Puts an AveragePool in front of each global average of a large map.

TensorRT reads a global average channel by channel, so it changes the layout of the whole map, and back again for the
gate that follows. A pool reads the map as the convolutions leave it.
"""

from __future__ import annotations

import onnx_ir as ir

from pipeline.graph.analysis.shape_analysis import ShapeAnalysis
from pipeline.graph.edit import Editor

_LEAST_PIXELS = 1024
_WINDOWS = (4, 5, 3, 2)  # a larger one makes the pool itself slow


def rewrite(model: ir.Model, analysis: ShapeAnalysis) -> bool:
    """Adds the pools, and returns whether there was a place for one."""
    editor, changed = Editor(model), False
    for node in list(model.graph):
        averages = node.op_type == "GlobalAveragePool" or (
            node.op_type == "ReduceMean" and analysis.reduced_axes(node, 4) == {2, 3}
        )
        shape = analysis.shape(node.inputs[0]) if averages else None
        if not shape or len(shape) != 4 or not (height := shape[2]) or not (width := shape[3]):
            continue
        window = next((size for size in _WINDOWS if not height % size and not width % size), None)
        if window and height * width >= _LEAST_PIXELS:
            sizes = [window, window]
            node.replace_input_with(
                0, editor.add("AveragePool", node.inputs[:1], node, kernel_shape=sizes, strides=sizes)
            )
            changed = True
    return changed
