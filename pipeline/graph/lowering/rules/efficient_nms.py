"""Replaces the EfficientNMS_TRT plugin, which TensorRT-RTX lacks, by a loop that picks one detection a turn."""

from __future__ import annotations

import math

import numpy as np
import onnx.parser
import onnx_ir as ir

from pipeline.graph.edit import DT
from pipeline.graph.lowering.context import DeclinedError, LoweringContext, Results
from pipeline.graph.lowering.rule import LoweringRule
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


def _corners(site: LoweringContext, boxes: ir.Value, anchors: ir.Value | None) -> ir.Value:
    op = site.op

    def halves(value: ir.Value) -> tuple[ir.Value, ir.Value]:
        return site.slice(value, 2, 0, 2), site.slice(value, 2, 2, 4)

    def ordered(value: ir.Value) -> ir.Value:
        return op.Concat(op.Min(*halves(value)), op.Max(*halves(value)), axis=2)

    if not site.attribute("box_coding"):
        return op.Add(ordered(boxes), ordered(anchors)) if anchors else boxes
    centre, size = halves(boxes)
    if anchors:
        anchor_centre, anchor_size = halves(anchors)
        centre, size = op.Add(op.Mul(centre, anchor_size), anchor_centre), op.Mul(op.Exp(size), anchor_size)
    half = op.Mul(size, 0.5)
    return op.Concat(op.Sub(centre, half), op.Add(centre, half), axis=2)


def _rows(site: LoweringContext, boxes: ir.Value, indices: ir.Value) -> ir.Value:
    return site.op.GatherElements(boxes, site.op.Tile(site.op.Unsqueeze(indices, axes=[2]), [1, 1, 4]), axis=1)


def _candidates(site: LoweringContext) -> tuple[ir.Value, ir.Value, ir.Value]:
    """Find the best pairs of a box and a class, in order: their scores, classes and corners."""
    op, boxes, scores = site.op, site.cast(site.input(0), DT.FLOAT), site.cast(site.input(1), DT.FLOAT)
    classes, counts = site.size(scores, 2), [fact.shape[1] for fact in site.known.at_corners(scores)]
    if min(counts) != max(counts) and min(counts) * classes < LARGEST_K:
        raise DeclinedError(f"its number of boxes goes from {min(counts)} to {max(counts)} in the profiles")
    scores = site.reshape(op.Where(op.IsNaN(scores), -math.inf, scores), [0, -1, classes])  # TopK cannot order a NaN
    if 0 <= (background := site.attribute("background_class", -1)) < classes:
        scores = op.Where(np.arange(classes) == background, -math.inf, scores)
    best, at = site.write("TopK", [site.reshape(scores, [0, -1]), [min(counts[0] * classes, LARGEST_K)]], {}, 2)
    box = op.Div(at, classes)
    by_class = site.rank(boxes) == 4 and site.size(boxes, 2) > 1
    if anchors := site.optional(2):
        each = op.Concat(site.dims(scores, 0, 2), [4], axis=0)
        anchors = _rows(site, op.Expand(site.cast(anchors, DT.FLOAT), each), box)
    chosen = _rows(site, site.reshape(boxes, [0, -1, 4]), at if by_class else box)
    return best, op.Sub(at, op.Mul(box, classes)), _corners(site, chosen, anchors)


def _suppress(site: LoweringContext) -> Results:
    op, dtype, most = site.op, site.dtype(site.input(0)), site.attribute("max_output_boxes")
    with site.in_fp32("compares the scores and overlaps of boxes"):
        scores, labels, corners = _candidates(site)
        passes = op.Greater(scores, -math.inf)
        scores = op.Sigmoid(scores) if site.attribute("score_activation") else scores
        passes = op.And(passes, op.GreaterOrEqual(scores, site.attribute("score_threshold")))
        weights = op.Where(passes, np.arange(site.size(scores, 1), 0, -1, dtype=np.float32), np.float32(0))
        one, other = site.slice(corners, 2, 0, 2), site.slice(corners, 2, 2, 4)
        low, high = op.Min(one, other), op.Max(one, other)
        area = op.ReduceProd(op.Sub(high, low), axes=[2], keepdims=0)
        group = op.Mul(labels, 0) if site.attribute("class_agnostic") else labels
        arguments = [
            site.constant(most),
            weights,
            low,
            high,
            area,
            group,
            site.constant(site.attribute("iou_threshold")),
        ]
        by_turn = site.inline(ir.serde.deserialize_graph(onnx.parser.parse_graph(_PICK)), arguments)
        picks, picked_weights = (op.Transpose(site.reshape(stacked, [most, -1]), perm=[1, 0]) for stacked in by_turn)
        is_real = op.Greater(picked_weights, 0)
        return (
            op.ReduceSum(site.cast(is_real, DT.INT32), axes=[1]),
            site.cast(op.Where(op.Unsqueeze(is_real, axes=[2]), _rows(site, corners, picks), 0), dtype),
            site.cast(op.Where(is_real, op.GatherElements(scores, picks, axis=1), 0), dtype),
            site.cast(op.Where(is_real, op.GatherElements(labels, picks, axis=1), 0), DT.INT32),
        )


RULE = LoweringRule(
    "efficient_nms",
    "a sort and a loop, with outputs of fixed size",
    dict.fromkeys(("EfficientNMS_TRT", "TRT.EfficientNMS_TRT", "trt.plugins.EfficientNMS_TRT"), _suppress),
)
