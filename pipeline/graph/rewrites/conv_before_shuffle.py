"""Moves a Conv with few output channels in front of the DepthToSpace that feeds it.

The shuffle then moves a few channels instead of many, and the Conv has enough outputs to fill a tensor core.
The offset form shifts the output grid so that a smaller window covers the kernel (2x2 instead of 3x3 for a 3x3
kernel after a 2x shuffle), and crops the spare border.
"""

from __future__ import annotations

import itertools

import numpy as np
import onnx_ir as ir

from pipeline.graph.analysis.shape_analysis import ShapeAnalysis
from pipeline.graph.edit import Editor, attribute, only_consumer
from pipeline.graph.rewrites.conv import ACTIVATIONS, Conv, add_conv, add_slice, convs

# The moved Conv does more arithmetic, which only a narrow one has time to spare for.
_MOST_CHANNELS = 64


def rewrite(model: ir.Model, analysis: ShapeAnalysis) -> bool:
    """Moves each such Conv, and returns whether there was one."""
    return _move_all(model, offset=False)


def rewrite_offset(model: ir.Model, analysis: ShapeAnalysis) -> bool:
    """Moves each such Conv in the offset form, and returns whether there was one."""
    return _move_all(model, offset=True)


def _move_all(model: ir.Model, *, offset: bool) -> bool:
    editor = Editor(model)
    moved = [_move(editor, conv, offset) for conv in convs(model)]
    return any(moved)


def _move(editor: Editor, conv: Conv, offset: bool) -> bool:
    shuffle, activation = conv.source.producer(), None
    if shuffle and shuffle.op_type in ACTIVATIONS and shuffle.inputs[0] and only_consumer(shuffle.inputs[0]):
        shuffle, activation = shuffle.inputs[0].producer(), shuffle
    if not shuffle or shuffle.op_type != "DepthToSpace" or not only_consumer(conv.source):
        return False
    block, reach = attribute(shuffle, "blocksize"), conv.pads[0]
    same = conv.strides == (1, 1) and conv.pads == (reach,) * 4 and conv.kernel == (2 * reach + 1,) * 2
    shift = -reach % block if offset else 0
    if not same or len(conv.weights) * block**2 > _MOST_CHANNELS or (offset and not shift):
        return False
    weights, before, after = _coarse_weights(conv.weights, block, shift, attribute(shuffle, "mode", "DCR"))
    source = shuffle.inputs[0]
    assert source is not None
    if activation:
        source = editor.repeat(activation, [source], conv.node)
    pads = (before,) * 2 + (after + bool(shift),) * 2
    value = add_conv(editor, conv, source, weights, bias=np.tile(conv.bias, block**2), pads=pads)
    value = editor.add("DepthToSpace", [value], value, blocksize=block, mode="DCR")
    editor.replace(
        conv.result, add_slice(editor, value, value, axes=[2, 3], start=shift, end=shift - block) if shift else value
    )
    return True


def _coarse_weights(weights: np.ndarray, block: int, shift: int, mode: str) -> tuple[np.ndarray, int, int]:
    """Returns weights on the coarse grid, and how many cells their window reaches before and after its own."""
    outputs, inputs, size, _ = weights.shape
    taps = [
        (phase, tap, *divmod(phase - shift + tap - size // 2, block)) for phase in range(block) for tap in range(size)
    ]
    before, after = -min(cell for _, _, cell, _ in taps), max(cell for _, _, cell, _ in taps)
    window = before + after + 1
    spread = np.zeros((block, block, outputs, block, block, inputs, window, window), weights.dtype)
    for (out_y, y, cell_y, in_y), (out_x, x, cell_x, in_x) in itertools.product(taps, taps):
        spread[out_y, out_x, :, in_y, in_x, :, before + cell_y, before + cell_x] = weights[:, :, y, x]
    if mode == "CRD":
        spread = np.moveaxis(spread, 5, 3)
    return spread.reshape(outputs * block**2, inputs * block**2, window, window), before, after
