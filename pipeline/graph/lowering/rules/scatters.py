"""Replaces a scatter that reduces by a comparison of every update with every place, at the cost of all pairs."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import DT, made_by
from pipeline.graph.lowering.rule import DeclinedError, LoweringContext, LoweringRule, Results
from pipeline.graph.lowering.rules.integers import limits

_OPERATORS = {"add": "Sum", "mean": "Sum", "mul": "Prod", "max": "Max", "min": "Min"}


def _from_front(ctx: LoweringContext, indices: ir.Value, sizes: ir.Value) -> ir.Value:
    indices = ctx.cast(indices, DT.INT64)
    return ctx.op.Where(ctx.op.Less(indices, 0), ctx.op.Add(indices, sizes), indices)


def _reduced(ctx: LoweringContext, hits: ir.Value, updates: ir.Value, axis: int) -> ir.Value:
    dtype, name = ctx.dtype(updates), _OPERATORS[ctx.attribute("reduction")]
    low, high = (-math.inf, math.inf) if dtype.is_floating_point() else limits(dtype)
    neutral = {"Sum": 0, "Prod": 1, "Max": low, "Min": high}[name]
    return ctx.write(f"Reduce{name}", [ctx.op.Where(hits, updates, neutral)], {"axes": [axis], "keepdims": 0})[0]


def _merged(ctx: LoweringContext, data: ir.Value, gathered: ir.Value, hits: ir.Value, axis: int) -> ir.Value:
    op, reduction = ctx.op, ctx.attribute("reduction")
    result = {"mul": op.Mul, "max": op.Max, "min": op.Min}.get(reduction, op.Add)(data, gathered)
    if reduction != "mean":
        return result
    counts = op.Add(op.ReduceSum(ctx.cast(hits, ctx.dtype(data)), axes=[axis], keepdims=0), 1)
    # A mean of integers is rounded down.
    return op.Div(result if ctx.dtype(data).is_floating_point() else op.Sub(result, op.Mod(result, counts)), counts)


def _summed_rows(ctx: LoweringContext, hits: ir.Value, updates: ir.Value) -> ir.Value:
    """Add up the updates of each place with a matrix product.

    A product would turn one infinity into a NaN at every place that it misses, as 0 x inf is NaN. So only the finite
    updates are summed, and the others are counted. A NaN counts as both infinities, whose sum it is.
    """
    op, dtype = ctx.op, ctx.dtype(updates)
    is_nan = op.IsNaN(updates)
    is_high, is_low = (op.Or(is_nan, op.Equal(updates, infinity)) for infinity in (math.inf, -math.inf))
    total = op.MatMul(hits, op.Where(op.Or(is_high, is_low), 0, updates))
    for flags, infinity in ((is_high, math.inf), (is_low, -math.inf)):
        total = op.Where(op.Greater(op.MatMul(hits, ctx.cast(flags, dtype)), 0), op.Add(total, infinity), total)
    return total


def _into_rows(ctx: LoweringContext, data: ir.Value, rows: ir.Value, updates: ir.Value) -> ir.Value:
    """Scatter updates of [count, width] into data of [places, width], at rows of [count]."""
    op, dtype = ctx.op, ctx.dtype(data)
    hits = op.Equal(op.Unsqueeze(ctx.count(data, 0), axes=[1]), rows)
    deep = op.Unsqueeze(hits, axes=[2])
    if ctx.attribute("reduction") in ("add", "mean") and dtype.is_floating_point():
        return _merged(ctx, data, _summed_rows(ctx, ctx.cast(hits, dtype), updates), deep, 1)
    return _merged(ctx, data, _reduced(ctx, deep, updates, 1), deep, 1)


def _elements(ctx: LoweringContext) -> Results:
    if ctx.attribute("reduction", "none") not in _OPERATORS:
        return None
    op, (data, indices, updates) = ctx.op, map(ctx.input, range(3))
    rank = ctx.rank(data)
    axis = ctx.attribute("axis", 0) % rank
    length = ctx.dims(data, axis, axis + 1)
    corners = list(zip(ctx.analysis.at_corners(data), ctx.analysis.at_corners(updates), strict=False))
    short = [i for i in range(rank) if i != axis and any(one.shape[i] != other.shape[i] for one, other in corners)]
    expand = made_by(indices, "Expand")
    column = expand.inputs[0] if expand else indices
    if column and (rank, axis, short) == (2, 0, []) and ctx.shape(column)[1:] == (1,):  # whole rows move
        rows = op.Expand(ctx.reshape(column, [-1]), ctx.dims(updates, 0, 1))
        return _into_rows(ctx, data, _from_front(ctx, rows, length), updates)
    indices = _from_front(ctx, indices, length)
    if short:  # the updates cover a corner of the data, so the rest gets an index that no place has
        ends = [ctx.size(data, i) - ctx.size(updates, i) if i in short else 0 for i in range(rank)]
        indices, updates = op.Pad(indices, [0] * rank + ends, -1), op.Pad(updates, [0] * rank + ends)
    places = ctx.reshape(ctx.count(data, axis), [-1] + [1] * (rank - axis))
    hits = op.Equal(places, op.Unsqueeze(indices, axes=[axis]))
    return _merged(ctx, data, _reduced(ctx, hits, op.Unsqueeze(updates, axes=[axis]), axis + 1), hits, axis + 1)


def _slices(ctx: LoweringContext) -> Results:
    if ctx.attribute("reduction", "none") not in _OPERATORS:
        return None
    op, (data, indices, updates) = ctx.op, map(ctx.input, range(3))
    depth = ctx.size(indices, -1)
    places = _from_front(ctx, ctx.reshape(indices, [-1, depth]), ctx.dims(data, 0, depth))
    rows = op.Gather(places, 0, axis=1)
    for axis in range(1, depth):
        rows = op.Add(op.Mul(rows, ctx.dims(data, axis, axis + 1)), op.Gather(places, axis, axis=1))
    flat = op.Flatten(data, axis=depth)
    result = _into_rows(ctx, flat, rows, ctx.reshape(updates, [-1], ctx.dims(flat, 1)))
    return ctx.reshape(result, ctx.dims(data))


def _cache(ctx: LoweringContext) -> Results:
    op, cache, update = ctx.op, ctx.input(0), ctx.input(1)
    rank = ctx.rank(cache)
    axis = ctx.attribute("axis", -2) % rank
    offsets = ctx.reshape(ctx.count(cache, axis), [-1] + [1] * (rank - 1 - axis))
    if starts := ctx.optional(2):
        offsets = op.Sub(offsets, ctx.reshape(starts, [-1] + [1] * (rank - 1)))
    if ctx.attribute("mode") == "circular":
        offsets = op.Mod(offsets, ctx.dims(cache, axis, axis + 1))
    inside = op.Max(op.Min(offsets, op.Sub(ctx.dims(update, axis, axis + 1), 1)), 0)
    placed = op.GatherElements(update, op.Expand(inside, op.Shape(cache)), axis=axis)
    return op.Where(op.Equal(inside, offsets), placed, cache)


def _unpool(ctx: LoweringContext) -> Results:
    op, x, kernel = ctx.op, ctx.input(0), np.array(ctx.attribute("kernel_shape"))
    strides, pads = ctx.attribute("strides", [1] * len(kernel)), ctx.attribute("pads", [0] * 2 * len(kernel))
    sizes = op.Add(op.Mul(op.Sub(ctx.dims(x, 2), 1), strides), kernel - np.reshape(pads, (2, -1)).sum(0))
    shape = op.Concat(ctx.dims(x, 0, 2), sizes, axis=0)
    if output_shape := ctx.optional(2):
        if not ctx.analysis.at_corners(output_shape) or ctx.analysis.at_corners(output_shape)[0].value is None:
            raise DeclinedError("its output_shape is not known when the engine is built")
        shape = output_shape
    zeros = op.Expand(ctx.constant(0, ctx.dtype(x)), op.ReduceProd(shape))
    return ctx.reshape(op.ScatterElements(zeros, ctx.reshape(ctx.input(1), [-1]), ctx.reshape(x, [-1])), shape)


RULE = LoweringRule(
    "scatters",
    "comparisons of indices, and a product or a reduction",
    {"ScatterElements": _elements, "ScatterND": _slices, "TensorScatter": _cache, "MaxUnpool": _unpool},
)
