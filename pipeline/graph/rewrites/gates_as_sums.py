"""Replaces a 1x1 Conv of a single pixel, as in a squeeze-and-excitation gate, by a multiplication and a sum.

A convolution kernel takes longer to start than to do so little, and these two fuse with their neighbours.
"""

from __future__ import annotations

import onnx_ir as ir

from pipeline.graph.analysis.shape_analysis import ShapeAnalysis
from pipeline.graph.edit import Editor
from pipeline.graph.rewrites.conv import MULTIPLE, add_named, add_reshape, convs

_MOST_PRODUCTS = 1 << 22  # beyond this, tensor cores win


def rewrite(model: ir.Model, analysis: ShapeAnalysis) -> bool:
    """Replaces each such Conv, and returns whether there was one."""
    editor, changed = Editor(model), False
    for conv in convs(model):
        outputs, inputs = conv.weights.shape[:2]
        # TensorRT unrolls a shorter sum into the kernel that applies the gate, and so repeats it for every pixel.
        shape = analysis.shape(conv.result) if conv.is_pointwise and inputs >= MULTIPLE else None
        if not shape or shape[2:] != (1, 1) or analysis.typical_size(conv.result) * inputs > _MOST_PRODUCTS:
            continue
        name = conv.node.name
        weights = editor.constant(conv.weights[:, :, 0, 0], f"{name}_weights")
        terms = editor.add("Mul", [add_reshape(editor, conv.source, [0, 1, inputs]), weights], conv.node)
        axes, attributes = editor.axes("ReduceSum", [2], "axes")
        value = add_named(editor, conv, "ReduceSum", [terms, *axes], **attributes, keepdims=0)
        value = editor.add("Add", [value, editor.constant(conv.bias, f"{name}_bias")], value)
        editor.replace(conv.result, add_reshape(editor, value, [0, outputs, 1, 1]))
        changed = True
    return changed
