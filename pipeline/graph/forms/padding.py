"""Pads or splits an axis of one layer. `padded_regions.py` carries padding from layer to layer."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from pipeline.graph.forms.composition import Compute, Numbers, Step
from pipeline.graph.forms.estimates import copy_us
from pipeline.graph.forms.layers import Convolution, Operands, Pool, Product, Reduction, Window
from pipeline.graph.forms.sizes import Shape, fixed, product, rounded_up, timed, with_entry
from pipeline.graph.forms.writer import FormWriter


def with_zeros(array: np.ndarray, axis: int, size: int) -> np.ndarray:
    """Returns the array with zeros added along an axis, up to this size."""
    return np.pad(array, with_entry(((0, 0),) * array.ndim, axis % array.ndim, (0, size - array.shape[axis])))


def _pad_axis(writer: FormWriter, data: ir.Value, rank: int, axis: int, amount: int) -> ir.Value:
    return writer.pad(data, (0,) * rank, with_entry((0,) * rank, axis, amount))


def _by_group(shape: Shape, groups: int) -> Shape:
    return (shape[0], groups, shape[1] // groups, *shape[2:])


def pad_conv_inputs(conv: Convolution, multiple: int) -> Step | None:
    """Pads the input channels of each group with zeros, to a multiple."""
    width = rounded_up(conv.group_inputs, multiple)
    if width == conv.group_inputs:
        return None
    inner, rank = replace(conv, shape=with_entry(conv.shape, 1, width * conv.groups)), len(conv.shape)

    def write(writer: FormWriter, operands: Operands, compute: Compute) -> ir.Value:
        if conv.groups == 1:
            data = _pad_axis(writer, operands.data, rank, 1, width - conv.group_inputs)
        else:
            data = writer.reshape(operands.data, _by_group(conv.shape, conv.groups))
            data = writer.reshape(_pad_axis(writer, data, rank + 1, 2, width - conv.group_inputs), inner.shape)
        return compute(Operands(data, with_zeros(operands.weights, 1, width), operands.bias))

    return Step(inner, write, copy_us(product(inner.shape)) / 4)  # it often fuses with a change of layout


def pad_conv_outputs(conv: Convolution, multiple: int) -> Step | None:
    """Pads the output channels of each group to a multiple, and drops the spare ones."""
    width = rounded_up(conv.group_outputs, multiple)
    if width == conv.group_outputs:
        return None
    inner = replace(conv, outputs=width * conv.groups)

    def widened(array: np.ndarray) -> np.ndarray:
        by_group = array.reshape(conv.groups, conv.group_outputs, *array.shape[1:])
        return with_zeros(by_group, 1, width).reshape(-1, *array.shape[1:])

    def write(writer: FormWriter, operands: Operands, compute: Compute) -> ir.Value:
        result = compute(Operands(operands.data, widened(operands.weights), widened(operands.bias)))
        if conv.groups == 1:
            return writer.slice(result, {1: (0, conv.outputs)})
        result = writer.reshape(result, _by_group(inner.result_shape, conv.groups))
        return writer.reshape(writer.slice(result, {2: (0, conv.group_outputs)}), conv.result_shape)

    return Step(inner, write, copy_us(product(conv.result_shape)) / 4)


def multiples_before_folding(conv: Convolution) -> list[Numbers]:
    """Lists the multiple that makes an image's few channels align once blocks of pixels are folded into them."""
    return [(4,)] if conv.groups == 1 and conv.channels < 4 else []


def multiples_for_inputs(conv: Convolution) -> list[Numbers]:
    """Lists the multiples that tensor cores load in one piece, and that their fastest kernels want."""
    return [] if conv.groups > 1 and conv.group_inputs == 1 else [(8,), (32,), (64,)]


def multiples_for_outputs(conv: Convolution) -> list[Numbers]:
    """Lists the multiple that tensor cores store in one piece."""
    return [] if conv.groups > 1 and conv.group_inputs == 1 else [(8,)]


def pad_product_inputs(layer: Product, multiple: int) -> Step | None:
    """Pads each sum with zeros, to a multiple."""
    width, rank = rounded_up(layer.inputs, multiple), len(layer.shape)
    if width == layer.inputs:
        return None
    inner = replace(layer, shape=(*layer.shape[:-1], width))

    def write(writer: FormWriter, operands: Operands, compute: Compute) -> ir.Value:
        data = _pad_axis(writer, operands.data, rank, rank - 1, width - layer.inputs)
        return compute(Operands(data, with_zeros(operands.weights, -2, width), operands.bias))

    return Step(inner, write, copy_us(product(inner.shape)) / 4)


def pad_product_outputs(layer: Product, multiple: int) -> Step | None:
    """Pads the columns to a multiple, and drops the spare ones."""
    width = rounded_up(layer.outputs, multiple)
    if width == layer.outputs:
        return None

    def write(writer: FormWriter, operands: Operands, compute: Compute) -> ir.Value:
        weights, bias = (with_zeros(array, -1, width) for array in (operands.weights, operands.bias))
        return writer.slice(compute(Operands(operands.data, weights, bias)), {-1: (0, layer.outputs)})

    return Step(replace(layer, outputs=width), write, copy_us(product(layer.result_shape)) / 4)


def split_groups(conv: Convolution) -> Step | None:
    """Computes each group as a convolution of its own."""
    if conv.groups == 1:
        return None
    width = conv.group_inputs
    inner = replace(conv, shape=with_entry(conv.shape, 1, width), outputs=conv.group_outputs, groups=1)

    def write(writer: FormWriter, operands: Operands, compute: Compute) -> ir.Value:
        weights, biases = (np.split(array, conv.groups) for array in (operands.weights, operands.bias))
        parts = [writer.slice(operands.data, {1: (start, start + width)}) for start in range(0, conv.channels, width)]
        return writer.add("Concat", *map(compute, map(Operands, parts, weights, biases)), axis=1)

    return Step(inner, write, calls=conv.groups)


def split_sum(layer: Product, parts: int) -> Step | None:
    """Cuts each sum into parts that one batched product computes, and adds them. Few rows then occupy more of a GPU."""
    if parts == 1 or layer.groups > 1 or layer.inputs % parts:
        return None
    inner = Product((parts, layer.rows, layer.inputs // parts), layer.outputs, parts)

    def write(writer: FormWriter, operands: Operands, compute: Compute) -> ir.Value:
        data = writer.rearrange(
            writer.reshape(operands.data, (layer.rows, layer.inputs)),
            ["r", "p k"],
            ["p", "r", "k"],
            r=layer.rows,
            p=parts,
            k=inner.inputs,
        )
        weights = operands.weights.reshape(parts, -1, layer.outputs)
        terms = compute(Operands(data, weights, np.zeros((parts, 1, layer.outputs), weights.dtype)))
        total = writer.reshape(writer.reduce("ReduceSum", terms, [0], keep=False), layer.result_shape)
        return writer.add("Add", total, writer.constant(operands.bias, "bias"))

    return Step(inner, write, copy_us(product(inner.result_shape)), only_moves=False)


def parts_of_long_sums(layer: Product) -> list[Numbers]:
    """Lists numbers of parts whose results are together no larger than the operands."""
    return [(parts,) for parts in (4, 16) if parts * timed(product(layer.result_shape)) <= timed(layer.elements)]


def split_axes(pool: Pool) -> Step | None:
    """Pools along the first axis that has several taps, and then along the others."""
    axes = [axis for axis, window in enumerate(pool.windows) if window.kernel > 1]
    if len(axes) < 2:
        return None
    first = replace(pool, windows=with_entry((Window(),) * len(pool.windows), axes[0], pool.windows[axes[0]]))
    inner = replace(pool, shape=first.result_shape, windows=with_entry(pool.windows, axes[0], Window()))

    def write(writer: FormWriter, operands: Operands, compute: Compute) -> ir.Value:
        return compute(Operands(first.write(writer, operands)))

    return Step(inner, write, first.estimate_us())


def pool_first(layer: Reduction, size: int) -> Step | None:
    """Starts a mean or a maximum of whole maps with a pool of this size.

    TensorRT reads a global average channel by channel, so it changes the layout of the whole map. A pool reads the map
    as the convolutions leave it.
    """
    space = fixed(layer.shape[2:])
    if layer.op == "ReduceSum" or layer.axes != tuple(range(2, len(layer.shape))) or not space or len(space) > 3:
        return None
    if size == 1 or any(length % size for length in space) or not isinstance(layer.shape[1], int):
        return None
    op = "AveragePool" if layer.op == "ReduceMean" else "MaxPool"
    pool = Pool(layer.shape, (Window(size, size),) * len(space), op)

    def write(writer: FormWriter, operands: Operands, compute: Compute) -> ir.Value:
        sizes = [size] * len(space)
        return compute(Operands(writer.add(op, operands.data, kernel_shape=sizes, strides=sizes)))

    return Step(replace(layer, shape=pool.result_shape), write, pool.estimate_us())


def reduce_in_parts(layer: Reduction, parts: int) -> Step | None:
    """Reduces this many parts of neighbouring axes apart, and then their results, so that few outputs occupy a GPU."""
    first, last = layer.axes[0], layer.axes[-1]
    reduced = fixed(layer.shape[first : last + 1])
    if parts == 1 or not reduced or len(reduced) != len(layer.axes) or math.prod(reduced) % parts:
        return None
    shape = (*layer.shape[:first], parts, math.prod(reduced) // parts, *layer.shape[last + 1 :])
    inner = Reduction(shape, layer.op, (first + 1,), keeps_axes=False)

    def write(writer: FormWriter, operands: Operands, compute: Compute) -> ir.Value:
        partial = compute(Operands(writer.reshape(operands.data, inner.shape)))
        return writer.reshape(writer.reduce(layer.op, partial, [first], keep=False), layer.result_shape)

    return Step(inner, write, copy_us(product(inner.result_shape)), only_moves=False)


def pools_worth_timing(layer: Reduction) -> list[Numbers]:
    """Lists the sizes of pool to start with. A larger one would itself be slow."""
    return [(size,) for size in (2, 3, 4, 5, 7)]


def parts_of_long_reductions(layer: Reduction) -> list[Numbers]:
    """Lists numbers of parts that leave each part longer than their number."""
    length = timed(product(layer.shape[axis] for axis in layer.axes))
    return [(parts,) for parts in (16, 64) if parts**2 <= length]
