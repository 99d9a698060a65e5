"""Replaces a scatter that reduces by a comparison of every update with every place, at the cost of all pairs."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import DT
from pipeline.graph.lowering.context import DeclinedError, LoweringContext, Results
from pipeline.graph.lowering.rule import LoweringRule, made_by
from pipeline.graph.lowering.rules.integers import limits

_OPERATORS = {"add": "Sum", "mean": "Sum", "mul": "Prod", "max": "Max", "min": "Min"}


def _from_front(site: LoweringContext, indices: ir.Value, sizes: ir.Value) -> ir.Value:
    indices = site.cast(indices, DT.INT64)
    return site.op.Where(site.op.Less(indices, 0), site.op.Add(indices, sizes), indices)


def _reduced(site: LoweringContext, hits: ir.Value, updates: ir.Value, axis: int) -> ir.Value:
    dtype, name = site.dtype(updates), _OPERATORS[site.attribute("reduction")]
    low, high = (-math.inf, math.inf) if dtype.is_floating_point() else limits(dtype)
    neutral = {"Sum": 0, "Prod": 1, "Max": low, "Min": high}[name]
    return site.write(f"Reduce{name}", [site.op.Where(hits, updates, neutral)], {"axes": [axis], "keepdims": 0})[0]


def _merged(site: LoweringContext, data: ir.Value, gathered: ir.Value, hits: ir.Value, axis: int) -> ir.Value:
    op, reduction = site.op, site.attribute("reduction")
    result = {"mul": op.Mul, "max": op.Max, "min": op.Min}.get(reduction, op.Add)(data, gathered)
    if reduction != "mean":
        return result
    counts = op.Add(op.ReduceSum(site.cast(hits, site.dtype(data)), axes=[axis], keepdims=0), 1)
    # A mean of integers is rounded down.
    return op.Div(result if site.dtype(data).is_floating_point() else op.Sub(result, op.Mod(result, counts)), counts)


def _summed_rows(site: LoweringContext, hits: ir.Value, updates: ir.Value) -> ir.Value:
    """Add up the updates of each place with a matrix product.

    A product would turn one infinity into a NaN at every place that it misses, as 0 x inf is NaN. So only the finite
    updates are summed, and the others are counted. A NaN counts as both infinities, whose sum it is.
    """
    op, dtype = site.op, site.dtype(updates)
    is_nan = op.IsNaN(updates)
    is_high, is_low = (op.Or(is_nan, op.Equal(updates, infinity)) for infinity in (math.inf, -math.inf))
    total = op.MatMul(hits, op.Where(op.Or(is_high, is_low), 0, updates))
    for flags, infinity in ((is_high, math.inf), (is_low, -math.inf)):
        total = op.Where(op.Greater(op.MatMul(hits, site.cast(flags, dtype)), 0), op.Add(total, infinity), total)
    return total


def _into_rows(site: LoweringContext, data: ir.Value, rows: ir.Value, updates: ir.Value) -> ir.Value:
    """Scatter updates of [count, width] into data of [places, width], at rows of [count]."""
    op, dtype = site.op, site.dtype(data)
    hits = op.Equal(op.Unsqueeze(site.count(data, 0), axes=[1]), rows)
    deep = op.Unsqueeze(hits, axes=[2])
    if site.attribute("reduction") in ("add", "mean") and dtype.is_floating_point():
        return _merged(site, data, _summed_rows(site, site.cast(hits, dtype), updates), deep, 1)
    return _merged(site, data, _reduced(site, deep, updates, 1), deep, 1)


def _elements(site: LoweringContext) -> Results:
    if site.attribute("reduction", "none") not in _OPERATORS:
        return None
    op, (data, indices, updates) = site.op, map(site.input, range(3))
    rank = site.rank(data)
    axis = site.attribute("axis", 0) % rank
    length = site.dims(data, axis, axis + 1)
    corners = list(zip(site.known.at_corners(data), site.known.at_corners(updates), strict=False))
    short = [i for i in range(rank) if i != axis and any(one.shape[i] != other.shape[i] for one, other in corners)]
    spread = made_by(indices, "Expand")
    column = spread.inputs[0] if spread else indices
    if column and (rank, axis, short) == (2, 0, []) and site.shape(column)[1:] == (1,):  # whole rows move
        rows = op.Expand(site.reshape(column, [-1]), site.dims(updates, 0, 1))
        return _into_rows(site, data, _from_front(site, rows, length), updates)
    indices = _from_front(site, indices, length)
    if short:  # the updates cover a corner of the data, so the rest gets an index that no place has
        ends = [site.size(data, i) - site.size(updates, i) if i in short else 0 for i in range(rank)]
        indices, updates = op.Pad(indices, [0] * rank + ends, -1), op.Pad(updates, [0] * rank + ends)
    places = site.reshape(site.count(data, axis), [-1] + [1] * (rank - axis))
    hits = op.Equal(places, op.Unsqueeze(indices, axes=[axis]))
    return _merged(site, data, _reduced(site, hits, op.Unsqueeze(updates, axes=[axis]), axis + 1), hits, axis + 1)


def _slices(site: LoweringContext) -> Results:
    if site.attribute("reduction", "none") not in _OPERATORS:
        return None
    op, (data, indices, updates) = site.op, map(site.input, range(3))
    depth = site.size(indices, -1)
    places = _from_front(site, site.reshape(indices, [-1, depth]), site.dims(data, 0, depth))
    rows = op.Gather(places, 0, axis=1)
    for axis in range(1, depth):
        rows = op.Add(op.Mul(rows, site.dims(data, axis, axis + 1)), op.Gather(places, axis, axis=1))
    flat = op.Flatten(data, axis=depth)
    result = _into_rows(site, flat, rows, site.reshape(updates, [-1], site.dims(flat, 1)))
    return site.reshape(result, site.dims(data))


def _cache(site: LoweringContext) -> Results:
    op, cache, update = site.op, site.input(0), site.input(1)
    rank = site.rank(cache)
    axis = site.attribute("axis", -2) % rank
    offsets = site.reshape(site.count(cache, axis), [-1] + [1] * (rank - 1 - axis))
    if starts := site.optional(2):
        offsets = op.Sub(offsets, site.reshape(starts, [-1] + [1] * (rank - 1)))
    if site.attribute("mode") == "circular":
        offsets = op.Mod(offsets, site.dims(cache, axis, axis + 1))
    inside = op.Max(op.Min(offsets, op.Sub(site.dims(update, axis, axis + 1), 1)), 0)
    placed = op.GatherElements(update, op.Expand(inside, op.Shape(cache)), axis=axis)
    return op.Where(op.Equal(inside, offsets), placed, cache)


def _unpool(site: LoweringContext) -> Results:
    op, x, kernel = site.op, site.input(0), np.array(site.attribute("kernel_shape"))
    strides, pads = site.attribute("strides", [1] * len(kernel)), site.attribute("pads", [0] * 2 * len(kernel))
    sizes = op.Add(op.Mul(op.Sub(site.dims(x, 2), 1), strides), kernel - np.reshape(pads, (2, -1)).sum(0))
    shape = op.Concat(site.dims(x, 0, 2), sizes, axis=0)
    if wanted := site.optional(2):
        if not site.known.at_corners(wanted) or site.known.at_corners(wanted)[0].value is None:
            raise DeclinedError("its output_shape is not known when the engine is built")
        shape = wanted
    zeros = op.Expand(site.constant(0, site.dtype(x)), op.ReduceProd(shape))
    return site.reshape(op.ScatterElements(zeros, site.reshape(site.input(1), [-1]), site.reshape(x, [-1])), shape)


RULE = LoweringRule(
    "scatters",
    "comparisons of indices, and a product or a reduction",
    {"ScatterElements": _elements, "ScatterND": _slices, "TensorScatter": _cache, "MaxUnpool": _unpool},
)
