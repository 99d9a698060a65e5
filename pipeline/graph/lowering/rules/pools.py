"""Replaces Col2Im, and pools with dilations, any power or indices, by gathers at fixed sizes."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import DT
from pipeline.graph.lowering import sparse_maps
from pipeline.graph.lowering.rule import DeclinedError, LoweringContext, LoweringRule, Results


@dataclass(frozen=True)
class Windows:
    """Holds the windows along one axis: a row for each, and a column for each element of the kernel."""

    positions: np.ndarray
    in_data: np.ndarray
    in_padded: np.ndarray

    @property
    def repeating(self) -> np.ndarray:
        """Return the positions with a window's first real element in place of padding, which changes no maximum."""
        if not self.in_data.any(1).all():
            raise DeclinedError("one of its windows holds nothing but padding")
        return np.where(
            self.in_data, self.positions, np.take_along_axis(self.positions, self.in_data.argmax(1)[:, None], 1)
        )


def _windows(ctx: LoweringContext, sizes: list[int], kernel: list[int]) -> list[Windows]:
    count, auto_pad = len(kernel), ctx.attribute("auto_pad", "NOTSET")
    strides, dilations = ctx.attribute("strides", [1] * count), ctx.attribute("dilations", [1] * count)
    pads, by_axis = ctx.attribute("pads", [0] * 2 * count), []
    for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
        reach, before, after = (kernel[axis] - 1) * dilations[axis] + 1, pads[axis], pads[axis + count]
        if auto_pad.startswith("SAME"):
            total = max((math.ceil(size / stride) - 1) * stride + reach - size, 0)
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            after = total - before
        steps = (size + before + after - reach) / stride
        starts = np.arange((math.ceil if ctx.attribute("ceil_mode") else math.floor)(steps) + 1) * stride - before
        if ctx.attribute("ceil_mode") and starts[-1] >= size:
            starts = starts[:-1]
        positions = starts[:, None] + np.arange(kernel[axis]) * dilations[axis]
        by_axis.append(Windows(positions, (positions >= 0) & (positions < size), positions < size + after))
    return by_axis


def _own_windows(ctx: LoweringContext) -> list[Windows]:
    return _windows(ctx, ctx.sizes(ctx.input(0), 2), ctx.attribute("kernel_shape"))


def _average(ctx: LoweringContext) -> Results:
    value = ctx.input(0)
    for axis, window in enumerate(_own_windows(ctx), 2):
        counted = window.in_padded if ctx.attribute("count_include_pad") else window.in_data
        value = sparse_maps.weighted(
            ctx, value, axis, window.positions, window.in_data / np.maximum(counted.sum(1), 1)[:, None]
        )
    return value


def _norm(ctx: LoweringContext) -> Results:
    op, x, power = ctx.op, ctx.input(0), ctx.attribute("p", 2)
    with ctx.in_fp32("sums powers"):
        value = op.Pow(op.Abs(ctx.cast(x, DT.FLOAT)), float(power))
        if ctx.node.op_type == "GlobalLpPool":
            value = op.ReduceSum(value, axes=list(range(2, ctx.rank(x))))
        else:
            for axis, window in enumerate(_own_windows(ctx), 2):
                value = sparse_maps.weighted(ctx, value, axis, window.positions, window.in_data.astype(float))
        return ctx.cast(op.Pow(value, 1 / power), ctx.dtype(x))


def _maximum(ctx: LoweringContext) -> Results:
    op, x = ctx.op, ctx.input(0)
    if not ctx.dtype(x).is_floating_point():
        return None
    windows, largest = _own_windows(ctx), x
    for axis, window in enumerate(windows, 2):
        largest = op.ReduceMax(op.Gather(largest, window.repeating, axis=axis), axes=[axis + 1], keepdims=0)
    return largest, _positions_of(ctx, largest, windows) if ctx.is_read(1) else None


def _positions_of(ctx: LoweringContext, largest: ir.Value, windows: list[Windows]) -> ir.Value:
    """Find where each window first holds its maximum, counted through the whole input."""
    op, x, count = ctx.op, ctx.input(0), len(windows)
    sizes = ctx.sizes(x, 2)
    ctx.afford(8 * math.prod(window.positions.size for window in windows))
    grids = [
        np.expand_dims(window.repeating, [i for i in range(2 * count) if i % count != axis])
        for axis, window in enumerate(windows)
    ]
    by_row, stored = (
        np.ravel_multi_index(grids, sizes, order=order).reshape(*ctx.sizes(largest, 2), -1).astype(np.int64)
        for order in ("C", "F" if ctx.attribute("storage_order") else "C")
    )
    first = op.ArgMax(op.Gather(ctx.reshape(x, [0, 0, -1]), by_row, axis=2), axis=-1, keepdims=0)
    within = op.Gather(
        stored.ravel(), op.Add(first, np.arange(0, stored.size, stored.shape[-1]).reshape(stored.shape[:-1]))
    )
    planes = op.Add(op.Mul(op.Unsqueeze(ctx.count(x, 0), axes=[1]), ctx.dims(x, 1, 2)), ctx.count(x, 1))
    return op.Add(within, ctx.reshape(op.Mul(planes, math.prod(sizes)), [0, 0] + [1] * count))


def _fold(ctx: LoweringContext) -> Results:
    x, sizes, kernel = ctx.input(0), ctx.fixed(ctx.input(1)).tolist(), ctx.fixed(ctx.input(2)).tolist()
    windows, count = _windows(ctx, sizes, kernel), len(sizes)
    value = ctx.reshape(x, [-1, *kernel, *(len(window.positions) for window in windows)])
    value = ctx.op.Transpose(value, perm=[0, *(i + 1 for axis in range(count) for i in (count + axis, axis))])
    value = ctx.reshape(value, [-1, *(window.positions.size for window in windows)])
    for axis, (window, size) in enumerate(zip(windows, sizes, strict=True), 1):
        sources, weights = np.zeros((size, kernel[axis - 1]), np.int64), np.zeros((size, kernel[axis - 1]))
        rows, columns = np.nonzero(window.in_data)
        sources[window.positions[rows, columns], columns] = rows * kernel[axis - 1] + columns
        weights[window.positions[rows, columns], columns] = 1
        value = sparse_maps.weighted(ctx, value, axis, sources, weights)
    return ctx.reshape(value, ctx.dims(x, 0, 1), [-1, *sizes])


RULE = LoweringRule(
    "pools",
    "gathers of its windows, and a reduction",
    {"AveragePool": _average, "LpPool": _norm, "GlobalLpPool": _norm, "MaxPool": _maximum, "Col2Im": _fold},
)
