"""Replaces a deep 1x1 Conv on a small map by one matrix product over the pixels of the whole batch.

As a Conv it may run as a product for each image, whose few rows fill only part of a tile.
"""

from __future__ import annotations

import onnx_ir as ir

from pipeline.graph.analysis.shape_analysis import ShapeAnalysis
from pipeline.graph.edit import Editor
from pipeline.graph.rewrites.conv import activation_of, add_activation, add_named, add_reshape, convs

_MOST_PIXELS = 128  # the rows of a tile
_LEAST_CHANNELS = 1024  # with fewer, the Conv is no slower than the product and its change of layout


def rewrite(model: ir.Model, analysis: ShapeAnalysis) -> bool:
    """Replaces each such Conv, and returns whether there was one."""
    editor, changed = Editor(model), False
    for conv in convs(model):
        outputs, inputs = conv.weights.shape[:2]
        shape = analysis.shape(conv.result) if conv.is_pointwise and inputs >= _LEAST_CHANNELS else None
        if not shape or not (height := shape[2]) or not (width := shape[3]) or not 1 < height * width <= _MOST_PIXELS:
            continue
        name, activation = conv.node.name, activation_of(conv)
        rows = add_reshape(editor, editor.add("Transpose", [conv.source], conv.node, perm=[0, 2, 3, 1]), [-1, inputs])
        weights = editor.constant(conv.weights[:, :, 0, 0].T, f"{name}_weights")
        value = add_named(editor, conv, "Gemm", [rows, weights, editor.constant(conv.bias, f"{name}_bias")])
        value = add_reshape(editor, add_activation(editor, activation, value), [-1, height, width, outputs])
        value = editor.add("Transpose", [value], value, perm=[0, 3, 1, 2])
        editor.replace(activation[-1].outputs[0] if activation else conv.result, value)
        changed = True
    return changed
