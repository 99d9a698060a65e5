"""Holds the rewrites that give one form to every layer within fixed limits.

Tuning times forms layer by layer, and needs no limits. These are for choosing by hand, where nothing can be timed.
Stored calibration ranges know their tensors by name, so keep the names of what they write.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from pipeline.graph.analysis.shape_analysis import ShapeAnalysis
from pipeline.graph.edit import Editor
from pipeline.graph.forms import channel_padder
from pipeline.graph.forms.catalog import find_layers
from pipeline.graph.forms.folding import UpsampledConvolution
from pipeline.graph.forms.layers import Convolution, Layer, TransposedConvolution, Window
from pipeline.graph.forms.matches import LayerMatch
from pipeline.graph.forms.merging import ParallelLayers, find_siblings
from pipeline.graph.forms.reader import LayerReader
from pipeline.graph.forms.resizing import find_upsampled
from pipeline.graph.forms.sizes import fixed, product, rounded_up, timed
from pipeline.graph.forms.transformations import TRANSFORMATIONS

Rewrite = Callable[[ir.Model, ShapeAnalysis], bool]
MULTIPLE = 8  # of channels, which fp16 tensor cores load in one piece
_TILE = 64


def aligned(channels: int) -> int:
    """Returns the next multiple of 8, or of 64 (the width of a tile) where padding to that costs little more."""
    if not channels % MULTIPLE:
        return channels
    return rounded_up(channels, _TILE if -channels % _TILE <= channels // 8 else MULTIPLE)


def _rewrite(
    layer_type: type[Layer],
    form_for: Callable[[Any], str | None],
    find: Callable[[LayerReader], Iterable[LayerMatch]] = find_layers,
    *,
    moves_activation: bool = True,
) -> Rewrite:
    """Returns a rewrite that gives each layer of this type the form that `form_for` names, if it names one."""

    def rewrite(model: ir.Model, analysis: ShapeAnalysis) -> bool:
        editor = Editor(model)
        matches = [
            replace(match, moves_activation=moves_activation)
            for match in find(LayerReader(model, analysis))
            if isinstance(match.layer, layer_type)
        ]
        applied = [match.apply(editor, form, TRANSFORMATIONS) for match in matches if (form := form_for(match.layer))]
        return any(applied)

    return rewrite


def _is_plain(conv: Convolution | TransposedConvolution) -> bool:
    return len(conv.windows) == 2 and conv.groups == 1 and all(window.dilation == 1 for window in conv.windows)


def _deconv_as_conv(layer: TransposedConvolution) -> str | None:
    fits = all(window.stride == 1 and max(window.before, window.after) < window.kernel for window in layer.windows)
    return "as_direct" if _is_plain(layer) and fits else None


def _deconv_as_shuffle(layer: TransposedConvolution) -> str | None:
    stride = layer.windows[0].stride
    enlarges = all(1 < stride == w.stride == w.kernel - w.before - w.after for w in layer.windows)
    return "as_direct" if _is_plain(layer) and enlarges else None


def _conv_before_shuffle(layer: UpsampledConvolution) -> str | None:
    conv = layer.convolution
    reach = conv.windows[0].before
    keeps_size = conv.windows == (Window(2 * reach + 1, before=reach, after=reach),) * 2
    # The moved Conv does more arithmetic, which only a narrow one has time to spare for.
    is_narrow = conv.outputs * math.prod(layer.factors) <= 64
    return "before_upsampling" if layer.mode != "nearest" and keeps_size and is_narrow else None


def _space_to_depth(conv: Convolution) -> str | None:
    stride = conv.windows[0].stride
    is_stem = conv.channels < MULTIPLE and all(1 < stride == w.stride <= w.kernel for w in conv.windows)
    if not _is_plain(conv) or not is_stem or not fixed(conv.space):
        return None
    # Where windows overlap, a block is two strides wide, so that the Conv has enough channels and few enough taps.
    phases = 1 if all(window.tiles for window in conv.windows) else 2
    multiple = min(MULTIPLE, 32 // math.gcd(32, (stride * phases) ** 2))
    fold = f"fold_space_{phases}x{phases}"
    return f"pad_inputs_{multiple}+{fold}" if conv.channels % multiple else fold


def _dilated_as_products(conv: Convolution) -> str | None:
    is_wide = len(conv.windows) == 2 and max(window.dilation for window in conv.windows) >= 6
    return "as_shifted_products" if is_wide and conv.taps <= 9 else None


def _merge_siblings(layers: ParallelLayers) -> str | None:
    return "merge" if isinstance(layers.merged, Convolution) and _is_plain(layers.merged) else None


def _conv_by_rows(conv: Convolution) -> str | None:
    is_deep = conv.channels * conv.taps >= 2048 and conv.windows[0].stride < conv.kernel[0]
    is_small = timed(product(conv.result_shape)) <= 1 << 19  # 64 tiles, for a GPU that runs over 100 at once
    return "taps_to_outputs_1" if _is_plain(conv) and is_deep and is_small else None


def _pointwise_as_gemm(conv: Convolution) -> str | None:
    is_small = 1 < math.prod(fixed(conv.space) or ()) <= 128  # the rows of a tile
    return "as_product" if _is_plain(conv) and conv.is_pointwise and conv.channels >= 1024 and is_small else None


def _gates_as_sums(conv: Convolution) -> str | None:
    # TensorRT unrolls a shorter sum into the kernel that applies the gate, and so repeats it for every pixel.
    is_gate = conv.is_pointwise and conv.space == (1, 1) and conv.channels >= MULTIPLE
    return "as_product+as_sums" if _is_plain(conv) and is_gate and timed(conv.multiply_adds) <= 1 << 22 else None


def pool_in_steps(model: ir.Model, analysis: ShapeAnalysis) -> bool:
    """Puts an AveragePool in front of each global average of a large map, and returns whether there was one."""
    reader, editor, changed = LayerReader(model, analysis), Editor(model), False
    for node in list(model.graph):
        layer = reader.reduction(node)
        space = fixed(layer.shape[2:]) if layer and layer.op == "ReduceMean" and layer.axes == (2, 3) else None
        if space and len(space) == 2 and math.prod(space) >= 1024 and (data := node.inputs[0]):
            size = next((size for size in (4, 5, 3, 2) if not any(length % size for length in space)), None)
            if size:
                pooled = editor.add("AveragePool", [data], node, kernel_shape=[size] * 2, strides=[size] * 2)
                node.replace_input_with(0, pooled)
                changed = True
    return changed


def pad_channels(model: ir.Model, analysis: ShapeAnalysis) -> bool:
    """Pads the channels of every Conv to a multiple of 8, and returns whether any changed."""
    return channel_padder.pad_channels(LayerReader(model, analysis), aligned, pad_entries=False)


deconv_as_conv = _rewrite(TransposedConvolution, _deconv_as_conv, moves_activation=False)
deconv_as_shuffle = _rewrite(TransposedConvolution, _deconv_as_shuffle)
conv_before_shuffle = _rewrite(UpsampledConvolution, _conv_before_shuffle, find_upsampled, moves_activation=False)
conv_before_shuffle_offset = _rewrite(
    UpsampledConvolution,
    lambda layer: (form := _conv_before_shuffle(layer)) and f"{form}_shifted",
    find_upsampled,
    moves_activation=False,
)
space_to_depth = _rewrite(Convolution, _space_to_depth)
dilated_as_products = _rewrite(Convolution, _dilated_as_products)
merge_siblings = _rewrite(ParallelLayers, _merge_siblings, lambda reader: find_siblings(reader, only_alike=True))
conv_by_rows = _rewrite(Convolution, _conv_by_rows)
pointwise_as_gemm = _rewrite(Convolution, _pointwise_as_gemm)
gates_as_sums = _rewrite(Convolution, _gates_as_sums, moves_activation=False)
