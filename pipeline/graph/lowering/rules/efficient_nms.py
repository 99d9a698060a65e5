"""Replaces the EfficientNMS_TRT plugin, which TensorRT-RTX lacks, by a loop that picks one detection a turn."""

from __future__ import annotations

import math

import numpy as np
import onnx.parser
import onnx_ir as ir

from pipeline.graph.edit import DT
from pipeline.graph.lowering.rule import DeclinedError, LoweringContext, LoweringRule, Results
from pipeline.graph.lowering.rules.no_replacement import LARGEST_K

# Candidates come best first, so the first that is alive is kept, and it ends those that it overlaps.
# The body does not read `going`: TensorRT-RTX 1.4 cannot, in a loop that was given no condition.
_PICK = """
pick (int64 turns, float[b, k] weights, float[b, k, 2] low, float[b, k, 2] high, float[b, k] area, int64[b, k] group,
      float threshold) => (int64[t, b, 1] picks, float[t, b, 1] found) {
    left, picks, found = Loop(turns, "", weights) <body = turn (int64 i, bool going, float[b, k] alive)
        => (bool goes_on, float[b, k] still, int64[b, 1] best, float[b, 1] weight) {
        zero = Constant<value_float = 0.0>()
        first = Constant<value_int = 0>()
        second = Constant<value_int = 1>()
        goes_on = Less(first, second)
        best = ArgMax<axis = 1>(alive)
        weight = GatherElements<axis = 1>(alive, best)
        own_group = GatherElements<axis = 1>(group, best)
        own_area = GatherElements<axis = 1>(area, best)
        last = Constant<value_ints = [2]>()
        column = Unsqueeze(best, last)
        pair = Concat<axis = 2>(column, column)
        own_low = GatherElements<axis = 1>(low, pair)
        own_high = GatherElements<axis = 1>(high, pair)
        start = Max(low, own_low)
        end = Min(high, own_high)
        span = Sub(end, start)
        sides = Relu(span)
        width = Gather<axis = 2>(sides, first)
        height = Gather<axis = 2>(sides, second)
        shared = Mul(width, height)
        both = Add(area, own_area)
        union = Sub(both, shared)
        ratio = Div(shared, union)
        touches = Greater(shared, zero)
        overlap = Where(touches, ratio, zero)
        close = GreaterOrEqual(overlap, threshold)
        alike = Equal(group, own_group)
        beaten = And(close, alike)
        itself = Equal(alive, weight)
        ended = Or(beaten, itself)
        still = Where(ended, zero, alive)
    }>
}"""


def _corners(ctx: LoweringContext, boxes: ir.Value, anchors: ir.Value | None) -> ir.Value:
    op = ctx.op

    def halves(value: ir.Value) -> tuple[ir.Value, ir.Value]:
        return ctx.slice(value, 2, 0, 2), ctx.slice(value, 2, 2, 4)

    def ordered(value: ir.Value) -> ir.Value:
        return op.Concat(op.Min(*halves(value)), op.Max(*halves(value)), axis=2)

    if not ctx.attribute("box_coding"):
        return op.Add(ordered(boxes), ordered(anchors)) if anchors else boxes
    centre, size = halves(boxes)
    if anchors:
        anchor_centre, anchor_size = halves(anchors)
        centre, size = op.Add(op.Mul(centre, anchor_size), anchor_centre), op.Mul(op.Exp(size), anchor_size)
    half = op.Mul(size, 0.5)
    return op.Concat(op.Sub(centre, half), op.Add(centre, half), axis=2)


def _rows(ctx: LoweringContext, boxes: ir.Value, indices: ir.Value) -> ir.Value:
    return ctx.op.GatherElements(boxes, ctx.op.Tile(ctx.op.Unsqueeze(indices, axes=[2]), [1, 1, 4]), axis=1)


def _candidates(ctx: LoweringContext) -> tuple[ir.Value, ir.Value, ir.Value]:
    """Find the best pairs of a box and a class, in order: their scores, classes and corners."""
    op, boxes, scores = ctx.op, ctx.cast(ctx.input(0), DT.FLOAT), ctx.cast(ctx.input(1), DT.FLOAT)
    classes, counts = ctx.size(scores, 2), [tensor.shape[1] for tensor in ctx.analysis.at_corners(scores)]
    if min(counts) != max(counts) and min(counts) * classes < LARGEST_K:
        raise DeclinedError(f"its number of boxes goes from {min(counts)} to {max(counts)} in the profiles")
    scores = ctx.reshape(op.Where(op.IsNaN(scores), -math.inf, scores), [0, -1, classes])  # TopK cannot order a NaN
    if 0 <= (background := ctx.attribute("background_class", -1)) < classes:
        scores = op.Where(np.arange(classes) == background, -math.inf, scores)
    best, at = ctx.write("TopK", [ctx.reshape(scores, [0, -1]), [min(counts[0] * classes, LARGEST_K)]], {}, 2)
    box = op.Div(at, classes)
    by_class = ctx.rank(boxes) == 4 and ctx.size(boxes, 2) > 1
    if anchors := ctx.optional(2):
        each = op.Concat(ctx.dims(scores, 0, 2), [4], axis=0)
        anchors = _rows(ctx, op.Expand(ctx.cast(anchors, DT.FLOAT), each), box)
    chosen = _rows(ctx, ctx.reshape(boxes, [0, -1, 4]), at if by_class else box)
    return best, op.Sub(at, op.Mul(box, classes)), _corners(ctx, chosen, anchors)


def _suppress(ctx: LoweringContext) -> Results:
    op, dtype, most = ctx.op, ctx.dtype(ctx.input(0)), ctx.attribute("max_output_boxes")
    with ctx.in_fp32("compares the scores and overlaps of boxes"):
        scores, labels, corners = _candidates(ctx)
        passes = op.Greater(scores, -math.inf)
        scores = op.Sigmoid(scores) if ctx.attribute("score_activation") else scores
        passes = op.And(passes, op.GreaterOrEqual(scores, ctx.attribute("score_threshold")))
        weights = op.Where(passes, np.arange(ctx.size(scores, 1), 0, -1, dtype=np.float32), np.float32(0))
        one, other = ctx.slice(corners, 2, 0, 2), ctx.slice(corners, 2, 2, 4)
        low, high = op.Min(one, other), op.Max(one, other)
        area = op.ReduceProd(op.Sub(high, low), axes=[2], keepdims=0)
        group = op.Mul(labels, 0) if ctx.attribute("class_agnostic") else labels
        arguments = [
            ctx.constant(most),
            weights,
            low,
            high,
            area,
            group,
            ctx.constant(ctx.attribute("iou_threshold")),
        ]
        by_turn = ctx.inline(ir.serde.deserialize_graph(onnx.parser.parse_graph(_PICK)), arguments)
        picks, picked_weights = (op.Transpose(ctx.reshape(stacked, [most, -1]), perm=[1, 0]) for stacked in by_turn)
        is_real = op.Greater(picked_weights, 0)
        return (
            op.ReduceSum(ctx.cast(is_real, DT.INT32), axes=[1]),
            ctx.cast(op.Where(op.Unsqueeze(is_real, axes=[2]), _rows(ctx, corners, picks), 0), dtype),
            ctx.cast(op.Where(is_real, op.GatherElements(scores, picks, axis=1), 0), dtype),
            ctx.cast(op.Where(is_real, op.GatherElements(labels, picks, axis=1), 0), DT.INT32),
        )


RULE = LoweringRule(
    "efficient_nms",
    "a sort and a loop, with outputs of fixed size",
    dict.fromkeys(("EfficientNMS_TRT", "TRT.EfficientNMS_TRT", "trt.plugins.EfficientNMS_TRT"), _suppress),
)
