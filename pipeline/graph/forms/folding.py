"""Moves a factor between a convolution's space and its channels.

A block of positions becomes channels, and the convolution makes several neighbouring outputs at once. That turns a
stride into channels, gives a narrow layer enough channels for tensor cores, and turns a transposed convolution, or one
that follows an upsampling, into an ordinary one on the small map.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from pipeline.graph.forms.composition import Compute, Numbers, Step
from pipeline.graph.forms.estimates import copy_us
from pipeline.graph.forms.layers import Convolution, Layer, Operands, TransposedConvolution, Window
from pipeline.graph.forms.sizes import Shape, Size, blocks, product, timed
from pipeline.graph.forms.writer import MOST_AXES, FormWriter


@dataclass(frozen=True)
class AxisFold:
    """Describes one axis of a convolution that reads cells of `block` positions, and writes cells of `phases`."""

    window: Window  # over cells
    block: int
    phases: int
    taps: tuple[tuple[int, int, int], ...]  # an old tap, the phase that it feeds, and the position that it reads
    front: int = 0  # zeros put before the input, to start a cell where a window starts
    shift: int = 0  # spare outputs in front of the result


@dataclass(frozen=True)
class UpsampledConvolution(Layer):
    """Describes a convolution of what a DepthToSpace, or a Resize to the nearest pixel, makes of this shape."""

    convolution: Convolution
    factors: tuple[int, ...]
    mode: str  # "nearest", or the DepthToSpace's

    @property
    def result_shape(self) -> Shape:
        return self.convolution.result_shape

    @property
    def weight_count(self) -> int:
        return self.convolution.weight_count

    @property
    def multiply_adds(self) -> Size:
        return self.convolution.multiply_adds


def fold_space(conv: Convolution, *phases: int) -> Step | None:
    """Makes this many outputs along each axis at once, from blocks of as many strides."""
    sizes = zip(conv.windows, conv.space, phases, strict=True)
    folds = [_fold_axis(window, size, count, may_pad=True) for window, size, count in sizes]
    if all(fold.block == 1 for fold in folds) or not _has_room(conv.groups, folds):
        return None
    cells = tuple(blocks(size + fold.front, fold.block) for size, fold in zip(conv.space, folds, strict=True))
    inner = _inner_layer((*conv.shape[:2], *cells), conv.outputs, conv.groups, folds)

    def write(writer: FormWriter, operands: Operands, compute: Compute) -> ir.Value:
        back = [n * fold.block - size - fold.front for n, fold, size in zip(cells, folds, conv.space, strict=True)]
        data = writer.pad(operands.data, [0, 0, *(fold.front for fold in folds)], [0, 0, *back])
        data = _move_blocks(writer, data, inner.shape, conv.groups, [fold.block for fold in folds], to_space=False)
        result = compute(_folded_operands(operands.on(data), conv.groups, folds))
        return _unfold(writer, result, inner, folds, conv.result_shape)

    return Step(inner, write, copy_us(product(inner.shape)) + _unfolding_us(inner, folds))


def phases_worth_timing(conv: Convolution) -> Iterator[Numbers]:
    """Yields the numbers of outputs to make at once: along the last axis, the last two, or all."""
    rank = len(conv.windows)
    is_narrow = conv.group_inputs < 64 or conv.group_outputs < 32
    counts = (1, 2, 4, 8, 16) if is_narrow and not conv.is_pointwise else (1, 2, 4) if is_narrow else (1,)
    for count, axes in itertools.product(counts, range(1, rank + 1)):
        fits = count == 1 or count**axes * conv.group_inputs <= 256
        if fits and count**axes <= 64 and all(count <= timed(size) for size in conv.result_space[-axes:]):
            yield (1,) * (rank - axes) + (count,) * axes


def as_direct(layer: TransposedConvolution, *, shifted: bool = False) -> Step | None:
    """Computes each phase of a transposed convolution's stride as channels of an ordinary convolution.

    Shifting the grid of outputs can make the window smaller, at the price of a border to crop.
    """
    folds = [_fold_transposed_axis(window, window.before % window.stride if shifted else 0) for window in layer.windows]
    if (shifted and not any(fold.shift for fold in folds)) or not _has_room(layer.groups, folds):
        return None
    inner = _inner_layer(layer.shape, layer.outputs, layer.groups, folds)

    def write(writer: FormWriter, operands: Operands, compute: Compute) -> ir.Value:
        result = compute(_folded_operands(operands, layer.groups, folds))
        crops = {}
        for axis, (fold, window) in enumerate(zip(folds, layer.windows, strict=True), start=2):
            made = fold.window.count(0) * window.stride
            wanted = window.span - window.stride - window.before - window.after
            if made != wanted:
                crops[axis] = (fold.shift, fold.shift + layer.result_shape[axis])
        phases = [fold.phases for fold in folds]
        return writer.slice(_move_blocks(writer, result, inner.result_shape, layer.groups, phases), crops)

    return Step(inner, write, _unfolding_us(inner, folds))


def before_upsampling(layer: UpsampledConvolution, *, shifted: bool = False) -> Step | None:
    """Convolves the small map, and upsamples the result. Shifting the grid makes a 3x3 kernel's window 2x2."""
    conv = layer.convolution
    if conv.groups > 1 and layer.mode != "nearest":
        return None
    folds = []
    for window, size, factor in zip(conv.windows, conv.space, layer.factors, strict=True):
        if factor % window.stride:
            return None
        shift = -window.before % factor if shifted and window.stride == 1 else 0
        moved = replace(window, before=window.before + shift)
        folds.append(replace(_fold_axis(moved, size, factor // window.stride, may_pad=False), shift=shift))
    if (shifted and not any(fold.shift for fold in folds)) or not _has_room(conv.groups, folds):
        return None
    inner = replace(_inner_layer(layer.shape, conv.outputs, conv.groups, folds), shape=layer.shape)

    def write(writer: FormWriter, operands: Operands, compute: Compute) -> ir.Value:
        folded = _folded_operands(operands, conv.groups, folds)
        weights = folded.weights.reshape(inner.outputs, -1, conv.group_inputs, *inner.kernel)
        if layer.mode == "nearest":
            weights = weights.sum(1, np.float64).astype(weights.dtype)
        elif layer.mode == "CRD":
            weights = weights.swapaxes(1, 2)
        result = compute(replace(folded, weights=weights.reshape(inner.outputs, -1, *inner.kernel)))
        return _unfold(writer, result, inner, folds, conv.result_shape)

    return Step(inner, write, _unfolding_us(inner, folds))


def _fold_axis(window: Window, size: Size, phases: int, *, may_pad: bool) -> AxisFold:
    block = window.stride * phases
    if block == 1:
        return AxisFold(window, 1, 1, tuple((tap, 0, tap) for tap in range(window.kernel)))
    span, lead, front = window.span + (phases - 1) * window.stride, -window.before % block, 0
    if may_pad and math.ceil(span / block) < math.ceil((span + lead) / block):
        lead, front = 0, window.before % block
    kernel, before = math.ceil((span + lead) / block), (window.before + lead) // block
    # The padding that is needed behind repeats with each block, so a size that varies needs the most of one period.
    sizes = [size] if isinstance(size, int) else range(window.span, window.span + block)
    missing = (timed(blocks(window.count(n), phases) + kernel - 1 - before - blocks(n + front, block)) for n in sizes)
    taps = tuple(
        (tap, phase, lead + phase * window.stride + offset)
        for phase in range(phases)
        for tap, offset in enumerate(window.offsets)
    )
    return AxisFold(Window(kernel, before=before, after=max(0, *missing)), block, phases, taps, front)


def _fold_transposed_axis(window: Window, shift: int) -> AxisFold:
    stride = window.stride
    places = [divmod(offset - window.before + shift, stride) for offset in window.offsets]
    cells = [cell for cell, _ in places]
    before, ahead = max(0, *cells), -min(cells)
    further_cells = math.ceil((window.span - stride - window.before - window.after + shift) / stride)
    inner = Window(before + ahead + 1, before=before, after=max(0, ahead + further_cells))
    taps = tuple((tap, phase, before - cell) for tap, (cell, phase) in enumerate(places))
    return AxisFold(inner, 1, stride, taps, shift=shift)


def _has_room(groups: int, folds: Sequence[AxisFold]) -> bool:
    return 2 + (groups > 1) + sum(2 if max(fold.block, fold.phases) > 1 else 1 for fold in folds) <= MOST_AXES


def _inner_layer(cells: Shape, outputs: int, groups: int, folds: Sequence[AxisFold]) -> Convolution:
    shape = (cells[0], cells[1] * math.prod(fold.block for fold in folds), *cells[2:])
    windows = tuple(fold.window for fold in folds)
    return Convolution(shape, windows, outputs * math.prod(fold.phases for fold in folds), groups)


def _folded_operands(operands: Operands, groups: int, folds: Sequence[AxisFold]) -> Operands:
    """Returns the weights for channels that are ordered by group, then place in the block, then old channel."""
    weights, rank = operands.weights, len(folds)
    weights = weights.reshape(groups, -1, *weights.shape[1:])
    for fold in folds:  # each turn replaces the first old kernel axis by a phase, a cell and a place, at the end
        moved = np.moveaxis(weights, 3, -1)
        weights = np.zeros((*moved.shape[:-1], fold.phases, fold.window.kernel * fold.block), moved.dtype)
        taps, phases, positions = map(list, zip(*fold.taps, strict=True))
        weights[..., phases, positions] = moved[..., taps]
        weights = weights.reshape(*weights.shape[:-1], fold.window.kernel, fold.block)
    phase_axes, cell_axes, place_axes = (range(first, 3 + 3 * rank, 3) for first in (3, 4, 5))
    weights = weights.transpose(0, *phase_axes, 1, *place_axes, 2, *cell_axes)
    bias = np.tile(operands.bias.reshape(groups, 1, -1), (1, math.prod(fold.phases for fold in folds), 1)).ravel()
    return Operands(operands.data, weights.reshape(len(bias), -1, *weights.shape[-rank:]), bias)


def _move_blocks(
    writer: FormWriter, data: ir.Value, folded: Shape, groups: int, block: Sequence[int], *, to_space: bool = True
) -> ir.Value:
    """Moves blocks from the channels into space, or back. `folded` is the shape with the blocks in the channels."""
    if max(block) == 1:
        return data
    if groups == 1 and len(block) == 2 and block[0] == block[1]:
        if to_space:
            return writer.add("DepthToSpace", data, blocksize=block[0], mode="DCR")
        return writer.add("SpaceToDepth", data, blocksize=block[0])
    cells, places = ([f"{letter}{axis}" for axis in range(len(block))] for letter in "xb")
    in_channels = ["n", f"g {' '.join(places)} c", *cells]
    in_space = ["n", "g c", *(f"{cell} {place}" for cell, place in zip(cells, places, strict=True))]
    sizes = dict(zip(cells + places, (*folded[2:], *block), strict=True))
    layouts = (in_channels, in_space) if to_space else (in_space, in_channels)
    return writer.rearrange(data, *layouts, n=folded[0], g=groups, c=folded[1] // (groups * math.prod(block)), **sizes)


def _unfold(
    writer: FormWriter, result: ir.Value, inner: Convolution, folds: Sequence[AxisFold], wanted: Shape
) -> ir.Value:
    result = _move_blocks(writer, result, inner.result_shape, inner.groups, [fold.phases for fold in folds])
    crops = {
        axis: (fold.shift, fold.shift + wanted[axis])
        for axis, fold in enumerate(folds, start=2)
        if inner.result_shape[axis] * fold.phases != wanted[axis]
    }
    return writer.slice(result, crops)


def _unfolding_us(inner: Convolution, folds: Sequence[AxisFold]) -> float:
    return 0.6 * copy_us(product(inner.result_shape)) if any(fold.phases > 1 for fold in folds) else 0.0
