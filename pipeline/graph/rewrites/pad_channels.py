"""Pads a Conv's output channels with zeros to a multiple of 8, which fp16 tensor cores load in one piece.

The padding flows through activations into the next Conv, whose weights ignore it; anything else gets a slice.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from pipeline.graph.edit import Editor
from pipeline.graph.rewrites.conv import ACTIVATIONS, MULTIPLE, add_conv, add_slice, padded, view
from pipeline.graph.static import Facts


def rewrite(model: ir.Model, corners: Sequence[Facts]) -> bool:
    editor, changed = Editor(model), False
    wide: dict[ir.Value | None, tuple[ir.Value, int]] = {}  # a tensor's padded twin, and its true channel count
    for node in list(model.graph):
        twins = [wide[value] for value in node.inputs if value in wide]
        if (conv := view(node)) and (twins or len(conv.weights) % MULTIPLE):
            source, weights = (twins[0][0], padded(conv.weights, 1)) if twins else (conv.source, conv.weights)
            value = add_conv(editor, conv, source, padded(weights, 0), padded(conv.bias, 0), conv.pads, conv.strides)
            channels, changed = len(conv.weights), True
        elif (
            node.op_type in ACTIVATIONS | {"Mul", "Add"}
            and len(twins) == len(node.inputs)
            and twins[0][1] == twins[-1][1]
        ):
            value, channels = editor.repeat(node, [twin for twin, _ in twins], node), twins[0][1]
        else:
            continue
        narrow = add_slice(editor, value, value, [1], 0, channels) if channels % MULTIPLE else value
        editor.replace(node.outputs[0], narrow)
        if narrow is not value:
            wide[narrow] = value, channels
    return changed
