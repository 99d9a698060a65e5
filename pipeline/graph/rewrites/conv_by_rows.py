"""Makes a deep Conv on a small map compute each row of its kernel as separate channels, and add them, shifted.

Late in a network a Conv has too few outputs to occupy the GPU, and each is a long sum. With three rows apart there are
three times as many sums, a third as long.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from pipeline.graph.analysis.shape_analysis import ShapeAnalysis
from pipeline.graph.edit import Editor
from pipeline.graph.rewrites.conv import END, Conv, add_conv, add_window, convs

_MOST_OUTPUTS = 1 << 19  # 64 tiles of 64 by 128, for a GPU that runs over 100 at once
_LEAST_TERMS = 2048  # in a shorter sum the extra kernel costs more than is saved


def rewrite(model: ir.Model, analysis: ShapeAnalysis) -> bool:
    """Splits each such Conv, and returns whether there was one."""
    editor, changed = Editor(model), False
    for conv in convs(model):
        deep = conv.kernel[0] > 1 and conv.weights[0].size >= _LEAST_TERMS and conv.strides[0] < conv.kernel[0]
        if deep and analysis.shape(conv.result) and analysis.typical_size(conv.result) <= _MOST_OUTPUTS:
            _split(editor, conv)
            changed = True
    return changed


def _split(editor: Editor, conv: Conv) -> None:
    name, channels, rows = str(conv.node.name), len(conv.weights), conv.kernel[0]
    weights = np.concatenate(np.split(conv.weights, rows, axis=2))
    bias = np.zeros(len(weights), weights.dtype)
    products = add_conv(editor, conv, conv.source, weights, bias, pads=conv.pads, strides=(1, conv.strides[1]))
    parts = [
        add_window(
            editor,
            products,
            conv.node,
            {1: (row * channels, (row + 1) * channels), 2: (row, row + 1 - rows or END, conv.strides[0])},
        )
        for row in range(rows)
    ]
    total = parts[0]
    for part in (*parts[1:], editor.constant(conv.bias.reshape(-1, 1, 1), f"{name}_bias")):
        total = editor.add("Add", [total, part], conv.node, name=f"{name}/sum")
    editor.replace(conv.result, total)
