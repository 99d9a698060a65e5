"""Replaces Col2Im, and pools with dilations, any power or indices, by gathers at fixed sizes."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import DT
from pipeline.graph.lowering import sparse_maps
from pipeline.graph.lowering.context import DeclinedError, LoweringContext, Results
from pipeline.graph.lowering.rule import LoweringRule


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


def _windows(site: LoweringContext, sizes: list[int], kernel: list[int]) -> list[Windows]:
    count, auto_pad = len(kernel), site.attribute("auto_pad", "NOTSET")
    strides, dilations = site.attribute("strides", [1] * count), site.attribute("dilations", [1] * count)
    pads, by_axis = site.attribute("pads", [0] * 2 * count), []
    for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
        reach, before, after = (kernel[axis] - 1) * dilations[axis] + 1, pads[axis], pads[axis + count]
        if auto_pad.startswith("SAME"):
            total = max((math.ceil(size / stride) - 1) * stride + reach - size, 0)
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            after = total - before
        steps = (size + before + after - reach) / stride
        starts = np.arange((math.ceil if site.attribute("ceil_mode") else math.floor)(steps) + 1) * stride - before
        if site.attribute("ceil_mode") and starts[-1] >= size:
            starts = starts[:-1]
        positions = starts[:, None] + np.arange(kernel[axis]) * dilations[axis]
        by_axis.append(Windows(positions, (positions >= 0) & (positions < size), positions < size + after))
    return by_axis


def _own_windows(site: LoweringContext) -> list[Windows]:
    return _windows(site, site.sizes(site.input(0), 2), site.attribute("kernel_shape"))


def _average(site: LoweringContext) -> Results:
    value = site.input(0)
    for axis, window in enumerate(_own_windows(site), 2):
        counted = window.in_padded if site.attribute("count_include_pad") else window.in_data
        value = sparse_maps.weighted(
            site, value, axis, window.positions, window.in_data / np.maximum(counted.sum(1), 1)[:, None]
        )
    return value


def _norm(site: LoweringContext) -> Results:
    op, x, power = site.op, site.input(0), site.attribute("p", 2)
    with site.in_fp32("sums powers"):
        value = op.Pow(op.Abs(site.cast(x, DT.FLOAT)), float(power))
        if site.node.op_type == "GlobalLpPool":
            value = op.ReduceSum(value, axes=list(range(2, site.rank(x))))
        else:
            for axis, window in enumerate(_own_windows(site), 2):
                value = sparse_maps.weighted(site, value, axis, window.positions, window.in_data.astype(float))
        return site.cast(op.Pow(value, 1 / power), site.dtype(x))


def _maximum(site: LoweringContext) -> Results:
    op, x = site.op, site.input(0)
    if not site.dtype(x).is_floating_point():
        return None
    windows, largest = _own_windows(site), x
    for axis, window in enumerate(windows, 2):
        largest = op.ReduceMax(op.Gather(largest, window.repeating, axis=axis), axes=[axis + 1], keepdims=0)
    return largest, _positions_of(site, largest, windows) if site.is_read(1) else None


def _positions_of(site: LoweringContext, largest: ir.Value, windows: list[Windows]) -> ir.Value:
    """Find where each window first holds its maximum, counted through the whole input."""
    op, x, count = site.op, site.input(0), len(windows)
    sizes = site.sizes(x, 2)
    site.afford(8 * math.prod(window.positions.size for window in windows))
    grids = [
        np.expand_dims(window.repeating, [i for i in range(2 * count) if i % count != axis])
        for axis, window in enumerate(windows)
    ]
    by_row, stored = (
        np.ravel_multi_index(grids, sizes, order=order).reshape(*site.sizes(largest, 2), -1).astype(np.int64)
        for order in ("C", "F" if site.attribute("storage_order") else "C")
    )
    first = op.ArgMax(op.Gather(site.reshape(x, [0, 0, -1]), by_row, axis=2), axis=-1, keepdims=0)
    within = op.Gather(
        stored.ravel(), op.Add(first, np.arange(0, stored.size, stored.shape[-1]).reshape(stored.shape[:-1]))
    )
    planes = op.Add(op.Mul(op.Unsqueeze(site.count(x, 0), axes=[1]), site.dims(x, 1, 2)), site.count(x, 1))
    return op.Add(within, site.reshape(op.Mul(planes, math.prod(sizes)), [0, 0] + [1] * count))


def _fold(site: LoweringContext) -> Results:
    x, sizes, kernel = site.input(0), site.fixed(site.input(1)).tolist(), site.fixed(site.input(2)).tolist()
    windows, count = _windows(site, sizes, kernel), len(sizes)
    value = site.reshape(x, [-1, *kernel, *(len(window.positions) for window in windows)])
    value = site.op.Transpose(value, perm=[0, *(i + 1 for axis in range(count) for i in (count + axis, axis))])
    value = site.reshape(value, [-1, *(window.positions.size for window in windows)])
    for axis, (window, size) in enumerate(zip(windows, sizes, strict=True), 1):
        sources, weights = np.zeros((size, kernel[axis - 1]), np.int64), np.zeros((size, kernel[axis - 1]))
        rows, columns = np.nonzero(window.in_data)
        sources[window.positions[rows, columns], columns] = rows * kernel[axis - 1] + columns
        weights[window.positions[rows, columns], columns] = 1
        value = sparse_maps.weighted(site, value, axis, sources, weights)
    return site.reshape(value, site.dims(x, 0, 1), [-1, *sizes])


RULE = LoweringRule(
    "pools",
    "gathers of its windows, and a reduction",
    {"AveragePool": _average, "LpPool": _norm, "GlobalLpPool": _norm, "MaxPool": _maximum, "Col2Im": _fold},
)
