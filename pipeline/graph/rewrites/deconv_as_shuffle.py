"""Replaces a ConvTranspose that enlarges s times by a Conv to s*s as many channels, and a DepthToSpace."""

from __future__ import annotations

import itertools

import numpy as np
import onnx_ir as ir

from pipeline.graph.analysis.shape_analysis import ShapeAnalysis
from pipeline.graph.edit import Editor, attribute, only_consumer
from pipeline.graph.rewrites.conv import ACTIVATIONS, add_conv, convs


def _taps(kernel: int, pad: int, stride: int) -> list[tuple[int, int, int]]:
    """Returns each kernel tap with the output phase that it feeds, and its input's distance from that cell."""
    return [(tap, (tap - pad) % stride, -((tap - pad) // stride)) for tap in range(kernel)]


def rewrite(model: ir.Model, analysis: ShapeAnalysis) -> bool:
    """Replaces each such node, and returns whether there was one."""
    editor, changed = Editor(model), False
    for conv in convs(model, "ConvTranspose"):
        stride, extra = conv.strides[0], attribute(conv.node, "output_padding", [0, 0])
        exact = all(conv.kernel[i] - conv.pads[i] - conv.pads[i + 2] + extra[i] == stride for i in (0, 1))
        if stride < 2 or conv.strides[1] != stride or not exact:
            continue
        rows, columns = (_taps(conv.kernel[i], conv.pads[i], stride) for i in (0, 1))
        top, left = (max(0, *(-shift for _, _, shift in taps)) for taps in (rows, columns))
        bottom, right = (max(0, *(shift for _, _, shift in taps)) for taps in (rows, columns))
        inputs, outputs = conv.weights.shape[:2]
        weights = np.zeros((stride, stride, outputs, inputs, top + bottom + 1, left + right + 1), conv.weights.dtype)
        for (y, phase_y, shift_y), (x, phase_x, shift_x) in itertools.product(rows, columns):
            weights[phase_y, phase_x, :, :, top + shift_y, left + shift_x] = conv.weights[:, :, y, x].T
        weights, bias = weights.reshape(-1, *weights.shape[3:]), np.tile(conv.bias, stride**2)
        value, old = add_conv(editor, conv, conv.source, weights, bias, pads=(top, left, bottom, right)), conv.result
        if (user := only_consumer(old)) and user.op_type in ACTIVATIONS:  # before the shuffle, it fuses with the Conv
            value, old = editor.repeat(user, [value], value), user.outputs[0]
        editor.replace(old, editor.add("DepthToSpace", [value], value, blocksize=stride, mode="DCR"))
        changed = True
    return changed
