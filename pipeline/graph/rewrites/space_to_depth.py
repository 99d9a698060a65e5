"""Makes a strided Conv of few channels, such as a network's stem or patch embedding, read folded pixels instead.

On an image's three channels a fallback kernel runs, and the fast ones want 32. Folding each block of pixels into
channels leaves a Conv of stride 1 with a small window. Where windows overlap, a block is two strides wide, so that the
Conv has enough channels and few enough taps: it makes 2x2 outputs at once, which a DepthToSpace lays out.
"""

from __future__ import annotations

import itertools
import math

import numpy as np
import onnx_ir as ir

from pipeline.graph.analysis.shape_analysis import ShapeAnalysis
from pipeline.graph.edit import Editor
from pipeline.graph.rewrites.conv import (
    MULTIPLE,
    Conv,
    activation_of,
    add_activation,
    add_conv,
    add_pad,
    add_window,
    convs,
)

_FAST_CHANNELS = 32


def rewrite(model: ir.Model, analysis: ShapeAnalysis) -> bool:
    """Folds the input of each such Conv, and returns whether there was one."""
    editor, changed = Editor(model), False
    sizes = {conv.node: analysis.shape(conv.source) for conv in convs(model) if _is_stem(conv)}
    for conv in convs(model):
        # A size that varies need not divide into blocks.
        if (shape := sizes.get(conv.node)) and None not in shape[2:]:
            changed |= _fold(editor, conv, np.array(shape[2:]))
    return changed


def _is_stem(conv: Conv) -> bool:
    stride = conv.strides[0]
    return conv.weights.shape[1] < MULTIPLE and conv.strides == (stride, stride) and 1 < stride <= min(conv.kernel)


def _fold(editor: Editor, conv: Conv, size: np.ndarray) -> bool:
    stride, first, last = conv.strides[0], np.array(conv.pads[:2]), np.array(conv.pads[2:])
    phases = 1 if conv.kernel == conv.strides else 2
    block, outputs = stride * phases, (size + first + last - conv.kernel) // stride + 1
    spare_channels = -conv.weights.shape[1] % min(MULTIPLE, _FAST_CHANNELS // math.gcd(_FAST_CHANNELS, block**2))
    lead = -first % block  # zero taps in front of the kernel, so that it starts where a block does
    weights = _folded(np.pad(conv.weights, [(0, 0), (0, spare_channels), (lead[0], 0), (lead[1], 0)]), stride, phases)
    before, cells = (first + lead) // block, -(-size // block)
    after = -(-outputs // phases) + weights.shape[2:] - 1 - before - cells
    if after.min() < 0:  # the Conv ignores the last pixels
        return False
    activation = activation_of(conv)
    value = add_pad(editor, conv.source, [0] * 4, [0, spare_channels, *(cells * block - size)])
    value = editor.add("SpaceToDepth", [value], conv.node, blocksize=block)
    value = add_conv(
        editor, conv, value, weights, np.tile(conv.bias, phases**2), pads=(*before.tolist(), *after.tolist())
    )
    value = add_activation(editor, activation, value)  # before the shuffle, it fuses with the Conv
    if phases > 1:
        value = editor.add("DepthToSpace", [value], value, blocksize=phases, mode="DCR")
    if (outputs % phases).any():
        value = add_window(editor, value, value, {2: (0, outputs[0]), 3: (0, outputs[1])})
    editor.replace(activation[-1].outputs[0] if activation else conv.result, value)
    return True


def _folded(weights: np.ndarray, stride: int, phases: int) -> np.ndarray:
    """Returns the weights for inputs as SpaceToDepth orders them, and outputs as DepthToSpace takes them."""
    outputs, inputs, height, width = weights.shape
    block = stride * phases
    rows, columns = (-(-(size + block - stride) // block) for size in (height, width))
    wide = np.zeros((phases, phases, outputs, inputs, rows * block, columns * block), weights.dtype)
    for y, x in itertools.product(range(phases), repeat=2):
        wide[y, x, :, :, y * stride : y * stride + height, x * stride : x * stride + width] = weights
    wide = wide.reshape(-1, inputs, rows, block, columns, block).transpose(0, 3, 5, 1, 2, 4)
    return wide.reshape(len(wide), -1, rows, columns)
