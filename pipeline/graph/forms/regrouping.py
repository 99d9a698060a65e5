"""Moves a factor between a layer's batch, channels, groups and space, and the taps of its kernel."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from pipeline.graph.forms.composition import Compute, Numbers, Step
from pipeline.graph.forms.estimates import copy_us
from pipeline.graph.forms.layers import Convolution, Operands, Pool, Reduction, Window
from pipeline.graph.forms.sizes import Size, blocks, product, timed, with_entry
from pipeline.graph.forms.writer import END, FormWriter


def batch_to_channels(layer: Convolution | Pool, factor: int) -> Step | None:
    """Treats this many samples as one with more channels. A convolution gets as many times the groups."""
    batch = layer.shape[0]
    if factor == 1:
        return None
    # A batch that varies may still be a multiple, as where it counts the pixels of an image.
    count = blocks(batch, factor)
    inner = replace(layer, shape=(count, layer.channels * factor, *layer.space))
    if isinstance(inner, Convolution):
        inner = replace(inner, outputs=inner.outputs * factor, groups=inner.groups * factor)

    def write(writer: FormWriter, operands: Operands, compute: Compute) -> ir.Value:
        zeros = (0,) * len(layer.shape)
        data = writer.reshape(writer.pad(operands.data, zeros, (count * factor - batch, *zeros[1:])), inner.shape)
        weights, bias = (np.concatenate([array] * factor) for array in (operands.weights, operands.bias))
        result = writer.reshape(compute(Operands(data, weights, bias)), (count * factor, *layer.result_shape[1:]))
        return result if count * factor == batch else writer.slice(result, {0: (0, batch)})

    return Step(inner, write, copy_us(product(layer.shape)) / 2)


def batch_factors_worth_timing(layer: Convolution | Pool) -> Iterator[Numbers]:
    """Yields the factors that bring few channels to a multiple of 8 or 32, where most of the data is in the batch."""
    factors = {multiple // math.gcd(layer.channels, multiple) for multiple in (8, 32)}
    if layer.channels < 32 <= timed(layer.shape[0]):
        yield from ((factor,) for factor in sorted(factors) if timed(layer.shape[0]) % factor == 0)


def merge_groups(conv: Convolution, factor: int) -> Step | None:
    """Joins this many groups into one, whose weights are zero between channels of different groups."""
    if factor == 1 or conv.groups % factor:
        return None
    inner = replace(conv, groups=conv.groups // factor)

    def write(writer: FormWriter, operands: Operands, compute: Compute) -> ir.Value:
        old = operands.weights.reshape(inner.groups, factor, conv.group_outputs, -1)
        weights = np.zeros((*old.shape[:3], factor, old.shape[3]), old.dtype)
        for member in range(factor):
            weights[:, member, :, member] = old[:, member]
        return compute(replace(operands, weights=weights.reshape(conv.outputs, -1, *conv.kernel)))

    return Step(inner, write)


def group_factors_worth_timing(conv: Convolution) -> Iterator[Numbers]:
    """Yields the factors that give a group a multiple of 16, 32 or 64 channels, and the one that leaves one group."""
    factors = {multiple // math.gcd(conv.group_inputs, multiple) for multiple in (16, 32, 64)}
    return ((factor,) for factor in sorted({*factors, conv.groups}))


def dilation_to_batch(conv: Convolution) -> Step | None:
    """Makes a sample of each set of positions that a dilated kernel reads together, so that no dilation is left."""
    steps = [window.dilation for window in conv.windows]
    if max(steps) == 1 or any(window.stride > 1 for window in conv.windows if window.dilation > 1):
        return None
    fronts = [window.before % window.dilation for window in conv.windows]
    cells = [blocks(size + front, step) for size, front, step in zip(conv.space, fronts, steps, strict=True)]
    windows = tuple(
        replace(w, dilation=1, before=w.before // w.dilation, after=math.ceil(w.after / w.dilation))
        for w in conv.windows
    )
    inner = replace(conv, shape=(conv.shape[0] * math.prod(steps), conv.channels, *cells), windows=windows)
    cell_names, phase_names = ([f"{letter}{axis}" for axis in range(len(steps))] for letter in "xp")
    in_space = ["n", "c", *(f"{cell} {phase}" for cell, phase in zip(cell_names, phase_names, strict=True))]
    in_batch = [f"n {' '.join(phase_names)}", "c", *cell_names]

    def sizes_for(shape: tuple[Size, ...]) -> dict[str, Size]:
        return dict(zip(["n", "c", *cell_names, *phase_names], (conv.shape[0], *shape[1:], *steps), strict=True))

    def write(writer: FormWriter, operands: Operands, compute: Compute) -> ir.Value:
        backs = [n * step - size - front for n, step, size, front in zip(cells, steps, conv.space, fronts, strict=True)]
        data = writer.pad(operands.data, [0, 0, *fronts], [0, 0, *backs])
        result = compute(operands.on(writer.rearrange(data, in_space, in_batch, **sizes_for(inner.shape))))
        result = writer.rearrange(result, in_batch, in_space, **sizes_for(inner.result_shape))
        lengths = enumerate(zip(conv.result_space, inner.result_space, steps, strict=True), start=2)
        return writer.slice(result, {axis: (0, wanted) for axis, (wanted, n, step) in lengths if n * step != wanted})

    return Step(inner, write, copy_us(product(inner.shape)) + copy_us(product(inner.result_shape)))


def axis_to_batch(layer: Convolution | Pool, axis: int) -> Step | None:
    """Moves a spatial axis, counted from 1, along which nothing is mixed into the batch. A 3-D layer becomes 2-D."""
    index, rank = axis - 1, len(layer.windows)
    if rank == 1 or index >= rank or layer.windows[index] != Window():
        return None
    names = [f"x{other}" for other in range(rank)]
    moved, rest = names[index], [other for other in range(rank) if other != index]
    shape = (layer.shape[0] * layer.space[index], layer.channels, *(layer.space[other] for other in rest))
    inner = replace(layer, shape=shape, windows=tuple(layer.windows[other] for other in rest))
    in_space, in_batch = ["n", "c", *names], [f"n {moved}", "c", *(names[other] for other in rest)]

    def write(writer: FormWriter, operands: Operands, compute: Compute) -> ir.Value:
        data = writer.rearrange(operands.data, in_space, in_batch, **dict(zip(in_space, layer.shape, strict=True)))
        weights = operands.weights.squeeze(2 + index) if operands.weights.size else operands.weights
        result = compute(Operands(data, weights, operands.bias))
        return writer.rearrange(result, in_batch, in_space, **dict(zip(in_space, layer.result_shape, strict=True)))

    return Step(inner, write, copy_us(product(layer.shape)) / 2)


def channels_last(layer: Reduction) -> Step | None:
    """Reduces whole maps with their channels last, which is how convolutions leave them."""
    rank = len(layer.shape)
    if rank < 3 or layer.axes != tuple(range(2, rank)):
        return None
    shape = (layer.shape[0], *layer.shape[2:], layer.shape[1])
    inner = replace(layer, shape=shape, axes=tuple(range(1, rank - 1)), keeps_axes=False)

    def write(writer: FormWriter, operands: Operands, compute: Compute) -> ir.Value:
        result = compute(Operands(writer.add("Transpose", operands.data, perm=[0, *range(2, rank), 1])))
        return writer.reshape(result, layer.result_shape)

    return Step(inner, write)


def axes_of_volumes(layer: Convolution | Pool) -> list[Numbers]:
    """Lists each axis of a layer with three or more."""
    return [(axis + 1,) for axis in range(len(layer.windows))] if len(layer.windows) > 2 else []


def taps_to_inputs(conv: Convolution, axis: int) -> Step | None:
    """Stacks what the taps along a spatial axis, counted from 1, read as input channels."""
    index = axis - 1
    if index >= len(conv.windows) or (window := conv.windows[index]) == Window():
        return None
    count = conv.result_space[index]
    shape = (conv.shape[0], conv.channels * window.kernel, *with_entry(conv.space, index, count))
    inner = replace(conv, shape=shape, windows=with_entry(conv.windows, index, Window()))

    def write(writer: FormWriter, operands: Operands, compute: Compute) -> ir.Value:
        zeros, names = (0,) * len(shape), [f"x{other}" for other in range(len(conv.windows))]
        ends = (with_entry(zeros, 2 + index, amount) for amount in (window.before, window.after))
        data = writer.pad(operands.data, *ends)
        if conv.groups == 1:
            parts = [writer.slice(data, {2 + index: tap_range(window, offset)}) for offset in window.offsets]
            data = writer.add("Concat", *parts, axis=1) if len(parts) > 1 else parts[0]
        else:
            data = writer.rearrange(
                writer.windows(data, 2 + index, count, window.stride, window.offsets),
                ["n", "g c", *names[:axis], "k", *names[axis:]],
                ["n", "g k c", *names],
                **dict(zip(["n", *names], (shape[0], *shape[2:]), strict=True)),
                g=conv.groups,
                c=conv.group_inputs,
                k=window.kernel,
            )
        weights = np.moveaxis(operands.weights, 2 + index, 1).reshape(conv.outputs, -1, *inner.kernel)
        return compute(Operands(data, weights, operands.bias))

    return Step(inner, write, copy_us(product(shape)))


def axes_of_narrow_inputs(conv: Convolution) -> list[Numbers]:
    """Lists the first and the last axis where channels are few, and the first of a volume."""
    rank = len(conv.windows)
    axes = {1, rank} if conv.group_inputs < 32 and conv.groups == 1 else {1} if rank > 2 else set()
    return [(axis,) for axis in sorted(axes) if conv.kernel[axis - 1] <= 16]


def taps_to_outputs(conv: Convolution, axis: int) -> Step | None:
    """Computes each tap along a spatial axis, counted from 1, as output channels, and adds those, shifted.

    There are then more sums, each shorter, which occupies a GPU where a layer has few outputs.
    """
    index = axis - 1
    if conv.groups > 1 or index >= len(conv.windows) or (window := conv.windows[index]).kernel == 1:
        return None
    windows = with_entry(conv.windows, index, Window(before=window.before, after=window.after))
    inner = replace(conv, windows=windows, outputs=conv.outputs * window.kernel)

    def write(writer: FormWriter, operands: Operands, compute: Compute) -> ir.Value:
        weights = np.concatenate(np.split(operands.weights, window.kernel, axis=2 + index))
        terms = compute(Operands(operands.data, weights, np.zeros(len(weights), weights.dtype)))
        parts = [
            writer.slice(terms, {1: (tap * conv.outputs, (tap + 1) * conv.outputs), 2 + index: tap_range(window, at)})
            for tap, at in enumerate(window.offsets)
        ]
        bias = writer.constant(operands.bias.reshape(-1, *[1] * len(conv.windows)), "bias")
        return writer.combine("Add", [*parts, bias])

    return Step(inner, write, copy_us(product(inner.result_shape)), only_moves=False)


def first_axis_of_few_taps(conv: Convolution) -> list[Numbers]:
    """Lists the first axis that has several taps, unless its windows do not overlap or its slices would be many."""
    axes = (axis for axis, window in enumerate(conv.windows, start=1) if window.stride < window.kernel <= 16)
    return [(axis,) for axis in itertools.islice(axes, 1)]


def tap_range(window: Window, offset: int) -> tuple[int, int, int]:
    """Returns the start, end and step of what the tap at this offset reads of a padded axis."""
    return offset, offset + 1 - window.span or END, window.stride
