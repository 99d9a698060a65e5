"""Replaces a widely dilated Conv by a 1x1 Conv that computes every tap, and a sum of those results, each shifted.

The arithmetic is the same, but the fast kernels cannot reach that far, and a 1x1 Conv is a plain matrix product. The
shifts are made along the flattened image, with a mask for what wraps round: padding each tap in two directions was
measured to cost all that the product saves.
"""

from __future__ import annotations

import itertools
import math

import numpy as np
import onnx_ir as ir

from pipeline.graph.analysis.shape_analysis import ShapeAnalysis
from pipeline.graph.edit import Editor
from pipeline.graph.rewrites.conv import Conv, add_conv, add_pad, add_reshape, add_window, any_conv

_LEAST_DILATION = 6  # at 4 the Conv was measured faster as it is
_MOST_TAPS = 9  # each is written to memory and read again


def rewrite(model: ir.Model, analysis: ShapeAnalysis) -> bool:
    """Replaces each such Conv, and returns whether there was one."""
    editor, changed = Editor(model), False
    for node in list(model.graph):
        shape = analysis.shape(conv.result) if (conv := any_conv(node)) and _is_wide(conv) else None
        if conv and shape and (height := shape[2]) and (width := shape[3]):
            changed |= _split(editor, conv, height, width)
    return changed


def _is_wide(conv: Conv) -> bool:
    reach = tuple((size - 1) * step for size, step in zip(conv.kernel, conv.dilations, strict=True))
    keeps_size = conv.strides == (1, 1) and (conv.pads[0] + conv.pads[2], conv.pads[1] + conv.pads[3]) == reach
    few_taps = 1 < math.prod(conv.kernel) <= _MOST_TAPS
    return conv.groups == 1 and keeps_size and few_taps and max(conv.dilations) >= _LEAST_DILATION


def _split(editor: Editor, conv: Conv, height: int, width: int) -> bool:
    shifts = {
        (y, x): (y * conv.dilations[0] - conv.pads[0], x * conv.dilations[1] - conv.pads[1])
        for y, x in itertools.product(*map(range, conv.kernel))
    }
    # The other taps only ever read padding.
    shifts = {tap: (down, right) for tap, (down, right) in shifts.items() if abs(down) < height and abs(right) < width}
    if not shifts:
        return False
    name, channels, pixels = str(conv.node.name), len(conv.weights), height * width
    margin = max(abs(down * width + right) for down, right in shifts.values())
    weights = np.concatenate([conv.weights[:, :, y, x] for y, x in shifts])[:, :, None, None]
    products = add_conv(editor, conv, conv.source, weights, np.zeros(len(weights), weights.dtype), pads=(0,) * 4)
    products = add_reshape(editor, editor.add("Transpose", [products], products, perm=[0, 2, 3, 1]), [0, pixels, -1])
    products = add_pad(editor, products, [0, margin, 0], [0, margin, 0])
    total, columns = editor.constant(conv.bias, f"{name}_bias"), np.arange(pixels)[:, None] % width
    for index, (down, right) in enumerate(shifts.values()):
        start = margin + down * width + right
        ranges = {1: (start, start + pixels), 2: (index * channels, (index + 1) * channels)}
        part = add_window(editor, products, conv.node, ranges)
        if right:
            inside = ((columns + right >= 0) & (columns + right < width)).astype(weights.dtype)
            part = editor.add("Mul", [part, editor.constant(inside, f"{name}_inside")], conv.node, name=f"{name}/mask")
        total = editor.add("Add", [part, total], conv.node, name=f"{name}/sum")
    total = add_reshape(editor, total, [0, height, width, channels])
    editor.replace(conv.result, editor.add("Transpose", [total], total, perm=[0, 3, 1, 2]))
    return True
