"""Writes out normalizations: those that onnxruntime fused, and those over an instance, a group or the batch."""

from __future__ import annotations

import onnx_ir as ir

from pipeline.graph.edit import DT
from pipeline.graph.lowering.rule import LoweringContext, LoweringRule, Results

_SQUARES = "sums the squares of a normalization"


def _by_squares(ctx: LoweringContext, x: ir.Value, axes: list[int], epsilon: float) -> ir.Value:
    op = ctx.op
    with ctx.in_fp32(_SQUARES):
        wide = ctx.cast(x, DT.FLOAT)
        root = op.Sqrt(op.Add(op.ReduceMean(op.Mul(wide, wide), axes=axes), epsilon))
        return ctx.cast(op.Div(wide, root), ctx.dtype(x))


def _layer_norm(ctx: LoweringContext, x: ir.Value, gain: ir.Value, shift: ir.Value | None) -> ir.Value:
    op, epsilon = ctx.op, ctx.attribute("epsilon", 1e-12)
    if ctx.opsets.get("", 0) >= 17:
        return op.LayerNormalization(x, gain, shift, epsilon=epsilon)
    result = op.Mul(_by_squares(ctx, op.Sub(x, op.ReduceMean(x, axes=[-1])), [-1], epsilon), gain)
    return op.Add(result, shift) if shift else result


def _simplified(ctx: LoweringContext) -> Results:
    x, axis = ctx.input(0), ctx.attribute("axis", -1)
    axes = list(range(axis if axis < 0 else axis - ctx.rank(x), 0))
    return ctx.op.Mul(_by_squares(ctx, x, axes, ctx.attribute("epsilon", 1e-5)), ctx.input(1))


def _with_skip(ctx: LoweringContext) -> Results:
    is_simplified = "Simplified" in ctx.node.op_type
    total = ctx.op.Add(ctx.input(0), ctx.input(1))
    total = ctx.op.Add(total, bias) if (bias := ctx.optional(3 if is_simplified else 4)) else total
    if is_simplified:
        result = ctx.op.Mul(_by_squares(ctx, total, [-1], ctx.attribute("epsilon", 1e-12)), ctx.input(2))
    else:
        result = _layer_norm(ctx, total, ctx.input(2), ctx.optional(3))
    return result, None, None, total


def _with_embedding(ctx: LoweringContext) -> Results:
    op, tokens = ctx.op, ctx.input(0)
    positions = ctx.optional(8) or ctx.count(tokens, 1)
    total = op.Add(op.Gather(ctx.input(2), tokens), op.Gather(ctx.input(3), positions))
    if segments := ctx.optional(1):
        total = op.Add(total, op.Gather(ctx.input(4), segments))
    mask = ctx.optional(7)
    counted = ctx.cast(op.Equal(mask, 1), DT.INT32) if mask else op.Mul(tokens, 0)
    lengths = op.ReduceSum(counted, axes=[1], keepdims=0)
    return _layer_norm(ctx, total, ctx.input(5), ctx.optional(6)), lengths, total


def _standardized(ctx: LoweringContext, x: ir.Value, axes: list[int]) -> ir.Value:
    op = ctx.op
    with ctx.in_fp32(_SQUARES):
        wide = ctx.cast(x, DT.FLOAT)
        unit = _by_squares(ctx, op.Sub(wide, op.ReduceMean(wide, axes=axes)), axes, ctx.attribute("epsilon", 1e-5))
        return ctx.cast(unit, ctx.dtype(x))


def _scaled_and_shifted(ctx: LoweringContext, unit: ir.Value, rank: int) -> ir.Value:
    gain, shift = (ctx.reshape(ctx.input(index), [-1] + [1] * (rank - 2)) for index in (1, 2))
    return ctx.op.Add(ctx.op.Mul(unit, gain), shift)


def _by_instance(ctx: LoweringContext) -> Results:
    x = ctx.input(0)
    unit = _standardized(ctx, ctx.reshape(x, [0, 0, -1]), [2])
    return ctx.reshape(_scaled_and_shifted(ctx, unit, 3), ctx.dims(x))


def _by_group(ctx: LoweringContext) -> Results:
    x = ctx.input(0)
    unit = _standardized(ctx, ctx.reshape(x, [0, ctx.attribute("num_groups"), -1]), [2])
    # The gains are one for each group before opset 21, and one for each channel from then on.
    rows = ctx.reshape(unit, [0], ctx.dims(ctx.input(1)), [-1])
    return ctx.reshape(_scaled_and_shifted(ctx, rows, 3), ctx.dims(x))


def _by_batch(ctx: LoweringContext) -> Results:
    if not ctx.attribute("training_mode"):
        return None
    op, x, momentum = ctx.op, ctx.input(0), ctx.attribute("momentum", 0.9)
    axes, column = [0, *range(2, ctx.rank(x))], [-1] + [1] * (ctx.rank(x) - 2)
    centred = op.Sub(x, mean := op.ReduceMean(x, axes=axes))
    variance = op.ReduceMean(op.Mul(centred, centred), axes=axes)
    unit = op.Div(centred, op.Sqrt(op.Add(variance, ctx.attribute("epsilon", 1e-5))))
    running = [
        op.Add(op.Mul(ctx.input(index), momentum), op.Mul(ctx.reshape(now, [-1]), 1 - momentum))
        for index, now in ((3, mean), (4, variance))
    ]
    return op.Add(op.Mul(unit, ctx.reshape(ctx.input(1), column)), ctx.reshape(ctx.input(2), column)), *running


RULE = LoweringRule(
    "normalizations",
    "its sums and its normalization as separate operators",
    {
        "SimplifiedLayerNormalization": _simplified,
        "com.microsoft.SkipLayerNormalization": _with_skip,
        "com.microsoft.SkipSimplifiedLayerNormalization": _with_skip,
        "com.microsoft.EmbedLayerNormalization": _with_embedding,
        "GroupNormalization": _by_group,
        "InstanceNormalization": _by_instance,
        "BatchNormalization": _by_batch,
    },
)
