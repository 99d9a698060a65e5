"""Replaces a ConvTranspose of stride 1 by a Conv with flipped weights, which has more tactics to choose from."""

from __future__ import annotations

import onnx_ir as ir

from pipeline.graph.analysis.shape_analysis import ShapeAnalysis
from pipeline.graph.edit import Editor, attribute
from pipeline.graph.rewrites.conv import add_conv, convs


def rewrite(model: ir.Model, analysis: ShapeAnalysis) -> bool:
    """Replaces each such node, and returns whether there was one."""
    editor, changed = Editor(model), False
    for conv in convs(model, "ConvTranspose"):
        pads = tuple(size - 1 - pad for size, pad in zip(conv.kernel * 2, conv.pads, strict=True))
        if conv.strides == (1, 1) and min(pads) >= 0 and not any(attribute(conv.node, "output_padding", [])):
            weights = conv.weights.transpose(1, 0, 2, 3)[:, :, ::-1, ::-1]
            editor.replace(conv.result, add_conv(editor, conv, conv.source, weights, bias=conv.bias, pads=pads))
            changed = True
    return changed
