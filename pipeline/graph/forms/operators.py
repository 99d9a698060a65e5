"""Computes a layer with another operator: a convolution as a product, a product as a multiplication and a sum."""

from __future__ import annotations

import itertools
import math

import numpy as np
import onnx_ir as ir

from pipeline.graph.forms.composition import Compute, Numbers, Step
from pipeline.graph.forms.estimates import copy_us
from pipeline.graph.forms.layers import (
    Convolution,
    InstanceNormalization,
    Operands,
    Pool,
    Product,
    Reduction,
    SlidingLayer,
    Window,
)
from pipeline.graph.forms.regrouping import tap_range
from pipeline.graph.forms.sizes import Shape, fixed, product, timed
from pipeline.graph.forms.writer import MOST_AXES, FormWriter

_MOST_SLICES = 128  # each is a node, and TensorRT's compile time grows with them


def conv_as_product(conv: Convolution) -> Step | None:
    """Lays each window out as a row, and multiplies the rows with the weights, for all groups in one product."""
    rank, rows = len(conv.windows), product((conv.shape[0], *conv.result_space))
    if 2 + (conv.groups > 1) + rank + sum(size > 1 for size in conv.kernel) > MOST_AXES:
        return None
    length, batched = conv.taps * conv.group_inputs, conv.groups > 1
    inner = Product((conv.groups, rows, length) if batched else (rows, length), conv.group_outputs, conv.groups)
    places, taps = ([f"{letter}{axis}" for axis in range(rank)] for letter in "xk")
    sizes = dict(zip(["n", "g", *places], (conv.shape[0], conv.groups, *conv.result_space), strict=True))
    leading = [*(["g"] if batched else []), f"n {' '.join(places)}"]

    def write(writer: FormWriter, operands: Operands, compute: Compute) -> ir.Value:
        data, layout = _windows(writer, conv, operands.data, places, taps)
        factors = sizes | dict(zip(taps, conv.kernel, strict=True))
        data = writer.rearrange(data, layout, [*leading, f"{' '.join(taps)} c"], **factors, c=conv.group_inputs)
        by_tap = operands.weights.reshape(conv.groups, conv.group_outputs, conv.group_inputs, conv.taps)
        weights, bias = by_tap.transpose(0, 3, 2, 1).reshape(conv.groups, length, -1), operands.bias
        if batched:
            result = compute(Operands(data, weights, bias.reshape(conv.groups, 1, -1)))
        else:
            result = compute(Operands(data, weights[0], bias))
        return writer.rearrange(result, [*leading, "c"], ["n", "g c", *places], **sizes, c=conv.group_outputs)

    is_gathered = any(window.kernel > 1 and not window.tiles for window in conv.windows)
    copies = 0 if conv.is_pointwise and not batched else 2 if is_gathered else 1
    return Step(inner, write, copies * copy_us(product(inner.shape)) + batched * copy_us(product(conv.result_shape)))


def _windows(
    writer: FormWriter, conv: Convolution, data: ir.Value, places: list[str], taps: list[str]
) -> tuple[ir.Value, list[str]]:
    """Returns a tensor that holds every window of the input, and the factors of its axes."""
    data, ranges = writer.pad(data, *conv.padding), dict[int, Shape]()
    for axis, (window, size) in enumerate(zip(conv.windows, conv.space, strict=True), start=2):
        covered = window.count(size) * window.stride
        if window.kernel == 1 and window.stride > 1:
            ranges[axis] = tap_range(window, 0)
        elif window.tiles and covered != size + (window.before + window.after):
            ranges[axis] = (0, covered, 1)
    data, layout = writer.slice(data, ranges), [f"{place} {tap}" for place, tap in zip(places, taps, strict=True)]
    gathered = [axis for axis, window in enumerate(conv.windows) if window.kernel > 1 and not window.tiles]
    if not gathered:
        return data, ["n", "g c", *layout]
    # With the channels last, each Gather copies whole runs of them.
    data = writer.add("Transpose", data, perm=[0, *range(2, len(conv.shape)), 1])
    for axis in reversed(gathered):
        window = conv.windows[axis]
        data = writer.windows(data, 1 + axis, conv.result_space[axis], window.stride, window.offsets)
        layout[axis : axis + 1] = places[axis], taps[axis]
    return data, ["n", *layout, "g c"]


def as_shifted_products(conv: Convolution) -> Step | None:
    """Computes every tap with one pointwise convolution, and adds the results, each shifted.

    The fast kernels cannot reach as far as a wide dilation, and have no use for very few outputs. The shifts are made
    along the flattened map, with a mask for what wraps round: padding each tap along every axis was measured to cost
    all that the product saves.
    """
    space, rank = fixed(conv.space), len(conv.windows)
    keeps_size = all(window.stride == 1 and window.before + window.after == window.span - 1 for window in conv.windows)
    if not space or not keeps_size or conv.groups > 1 or not 1 < conv.taps <= _MOST_SLICES:
        return None
    reaches = itertools.product(*([offset - window.before for offset in window.offsets] for window in conv.windows))
    # The other taps only ever read padding.
    shifts = {tap: shift for tap, shift in enumerate(reaches) if (np.abs(shift) < space).all()}
    if not shifts:
        return None
    inner, positions = Convolution(conv.shape, (Window(),) * rank, conv.outputs * len(shifts)), math.prod(space)
    distances = [sum(step * math.prod(space[axis + 1 :]) for axis, step in enumerate(s)) for s in shifts.values()]
    margin = max(map(abs, distances))

    def write(writer: FormWriter, operands: Operands, compute: Compute) -> ir.Value:
        by_tap = operands.weights.reshape(conv.outputs, conv.channels, -1)
        weights = np.concatenate([by_tap[:, :, tap] for tap in shifts]).reshape(inner.outputs, -1, *inner.kernel)
        terms = compute(Operands(operands.data, weights, np.zeros(len(weights), weights.dtype)))
        terms = writer.add("Transpose", terms, perm=[0, *range(2, 2 + rank), 1])
        terms = writer.pad(writer.reshape(terms, (conv.shape[0], positions, inner.outputs)), *[(0, margin, 0)] * 2)
        total, coordinates = writer.constant(operands.bias, "bias"), np.indices(space).reshape(rank, -1).T
        for index, (shift, distance) in enumerate(zip(shifts.values(), distances, strict=True)):
            start, first = margin + distance, index * conv.outputs
            part = writer.slice(terms, {1: (start, start + positions), 2: (first, first + conv.outputs)})
            if any(shift[1:]):
                read = (coordinates + shift)[:, 1:]
                inside = ((read >= 0) & (read < space[1:])).all(1, keepdims=True).astype(weights.dtype)
                part = writer.add("Mul", part, writer.constant(inside, "inside"), name=f"{writer.name}/mask")
            total = writer.combine("Add", [part, total])
        total = writer.reshape(total, (conv.shape[0], *space, conv.outputs))
        return writer.add("Transpose", total, perm=[0, rank + 1, *range(1, rank + 1)])

    return Step(inner, write, copy_us(product(inner.result_shape)) + len(shifts) / 2, only_moves=False)


def _slices(writer: FormWriter, layer: SlidingLayer, padded: ir.Value) -> list[ir.Value]:
    """Returns what each tap reads of the padded input."""
    axes = [(axis, window) for axis, window in enumerate(layer.windows, start=2) if window.span * window.stride > 1]
    ranges = ([(axis, tap_range(window, offset)) for offset in window.offsets] for axis, window in axes)
    return [writer.slice(padded, dict(tap)) for tap in itertools.product(*ranges)]


def conv_as_slices(conv: Convolution) -> Step | None:
    """Computes a depthwise convolution as a weighted sum of shifted slices, which fuses with its neighbours."""
    if not conv.groups == conv.channels == conv.outputs or conv.taps > _MOST_SLICES:
        return None

    def write(writer: FormWriter, operands: Operands, compute: Compute) -> ir.Value:
        by_channel = (-1, *[1] * len(conv.windows))
        slices = _slices(writer, conv, writer.pad(operands.data, *conv.padding))
        terms = [
            writer.add_main("Mul", part, writer.constant(weights.reshape(by_channel), "weights"))
            for part, weights in zip(slices, operands.weights.reshape(conv.outputs, -1).T, strict=True)
        ]
        return writer.combine("Add", [*terms, writer.constant(operands.bias.reshape(by_channel), "bias")])

    return Step(None, write, conv.estimate_us() * max(0.9, conv.taps / 32) ** 2, only_moves=False)


def product_as_sums(layer: Product) -> Step | None:
    """Computes a product as a multiplication and a sum. For few rows these start sooner, and fuse with neighbours."""
    if len(layer.shape) >= MOST_AXES:
        return None

    def write(writer: FormWriter, operands: Operands, compute: Compute) -> ir.Value:
        columns = operands.weights.swapaxes(-1, -2)
        weights = writer.constant(columns[:, None] if layer.groups > 1 else columns, "weights")
        terms = writer.add("Mul", writer.reshape(operands.data, (*layer.shape[:-1], 1, layer.inputs)), weights)
        total = writer.reduce("ReduceSum", terms, [len(layer.shape)], keep=False)
        return writer.add("Add", total, writer.constant(operands.bias, "bias"))

    return Step(None, write, copy_us(layer.multiply_adds) / 3, only_moves=False, elements=layer.multiply_adds)


def if_few_rows_or_columns(layer: Product) -> list[Numbers]:
    """Offers a transformation for a product that is smaller than a tensor core's tile in some direction."""
    return [()] if min(timed(layer.rows) // layer.groups, layer.inputs, layer.outputs) <= 16 else []


def _pads_uniformly(pool: Pool) -> bool:
    """Tells whether every window's result follows from the input padded with one value."""
    return pool.op == "MaxPool" or pool.counts_padding or not any(itertools.chain(*pool.padding))


def pool_as_reduction(pool: Pool) -> Step | None:
    """Computes a pool whose windows do not overlap as a Reshape and a reduction."""
    if not all(window.tiles for window in pool.windows) or any(itertools.chain(*pool.padding)):
        return None
    factors = tuple(itertools.chain(*zip(pool.result_space, pool.kernel, strict=True)))
    op = "ReduceMax" if pool.op == "MaxPool" else "ReduceMean"
    inner = Reduction((*pool.shape[:2], *factors), op, tuple(range(3, 2 + len(factors), 2)), keeps_axes=False)

    def write(writer: FormWriter, operands: Operands, compute: Compute) -> ir.Value:
        lengths = enumerate(zip(pool.space, pool.result_space, pool.kernel, strict=True), start=2)
        crops = {axis: (0, count * kernel) for axis, (size, count, kernel) in lengths if count * kernel != size}
        return compute(Operands(writer.reshape(writer.slice(operands.data, crops), inner.shape)))

    return Step(inner, write, copy_us(product(pool.shape)))


def pool_as_slices(pool: Pool) -> Step | None:
    """Computes a pool as the maximum or the mean of shifted slices, which fuses with its neighbours."""
    if not _pads_uniformly(pool) or not 1 < pool.taps <= _MOST_SLICES:
        return None

    def write(writer: FormWriter, operands: Operands, compute: Compute) -> ir.Value:
        if pool.op == "MaxPool":
            return writer.combine("Max", _slices(writer, pool, writer.pad(operands.data, *pool.padding, fill=-np.inf)))
        # Scaling first keeps the sum in the range of its terms.
        share = writer.constant(np.array(1 / pool.taps, operands.number_type), "share")
        scaled = writer.add_main("Mul", operands.data, share)
        return writer.combine("Add", _slices(writer, pool, writer.pad(scaled, *pool.padding)))

    return Step(None, write, copy_us(pool.multiply_adds // 2), only_moves=False)


def pool_as_convolution(pool: Pool) -> Step | None:
    """Computes an average pool as a depthwise convolution."""
    if pool.op != "AveragePool" or not _pads_uniformly(pool):
        return None

    def write(writer: FormWriter, operands: Operands, compute: Compute) -> ir.Value:
        weights = np.full((pool.channels, 1, *pool.kernel), 1 / pool.taps, operands.number_type)
        return compute(Operands(operands.data, weights, np.zeros(pool.channels, weights.dtype)))

    return Step(
        Convolution(pool.shape, pool.windows, pool.channels, groups=pool.channels), write, copy_us(product(pool.shape))
    )


def reduction_as_product(layer: Reduction) -> Step | None:
    """Computes a sum or a mean over neighbouring axes as a product with a row of equal weights.

    The axes that are kept go last, which is where a convolution leaves its channels.
    """
    reduced = fixed([layer.shape[axis] for axis in layer.axes])
    first, last = layer.axes[0], layer.axes[-1]
    if layer.op == "ReduceMax" or not reduced or last - first + 1 != len(layer.axes) or first == 0:
        return None
    length = math.prod(reduced)
    kept = product((*layer.shape[1:first], *layer.shape[last + 1 :]))

    def write(writer: FormWriter, operands: Operands, compute: Compute) -> ir.Value:
        order = [0, *layer.axes, *range(1, first), *range(last + 1, len(layer.shape))]
        data = writer.add("Transpose", operands.data, perm=order) if first > 1 else operands.data
        data = writer.reshape(data, (layer.shape[0], length, kept))
        # A mean's weight would be too small for fp16 on a large map, so half of the scaling is done afterwards.
        weight = length**-0.5 if layer.op == "ReduceMean" else 1
        total = writer.add_main(
            "MatMul", writer.constant(np.full((1, length), weight, operands.number_type), "ones"), data
        )
        if weight != 1:
            total = writer.add("Mul", total, writer.constant(np.array(weight, operands.number_type), "share"))
        return writer.reshape(total, layer.result_shape)

    return Step(None, write, 2 * layer.estimate_us(), only_moves=False)


def normalization_as_reductions(layer: InstanceNormalization, *, channels_last: bool = False) -> Step | None:
    """Computes a normalization from a mean and a variance, so that the rest of it can fuse with its neighbours."""
    rank = len(layer.shape)
    order = [0, *range(2, rank), 1] if channels_last else list(range(rank))
    axes = tuple(axis for axis in range(1, rank) if order[axis] != 1)
    inner = Reduction(tuple(layer.shape[axis] for axis in order), "ReduceMean", axes, keeps_axes=True)

    def write(writer: FormWriter, operands: Operands, compute: Compute) -> ir.Value:
        data = writer.add("Transpose", operands.data, perm=order) if channels_last else operands.data
        centred = writer.add("Sub", data, compute(Operands(data)))
        variance = compute(Operands(writer.add("Mul", centred, centred)))
        epsilon = writer.constant(np.array(layer.epsilon, operands.number_type), "epsilon")
        by_channel = [-1 if axis == 1 else 1 for axis in order]
        scale, shift = (writer.constant(a.reshape(by_channel), "affine") for a in (operands.weights, operands.bias))
        factor = writer.add("Div", scale, writer.add("Sqrt", writer.add("Add", variance, epsilon)))
        result = writer.add("Add", writer.add("Mul", centred, factor), shift)
        return writer.add("Transpose", result, perm=np.argsort(order).tolist()) if channels_last else result

    return Step(inner, write, copy_us(product(layer.shape)), only_moves=False, calls=2)
