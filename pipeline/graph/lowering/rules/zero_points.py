"""Replaces Q/DQ with a zero point, or in a type that TensorRT lacks, by the same rounding in floats."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import DT, constant, operand
from pipeline.graph.lowering.rule import DeclinedError, LoweringContext, LoweringRule, Results
from pipeline.graph.lowering.rules.integers import limits, narrowed, reads_carried, widened

ROUNDS = "rounds as the model's own quantization does"
_PLAIN_TYPES = (DT.UINT4, DT.UINT8, DT.INT16, DT.UINT16, DT.INT32)


def _claims(node: ir.Node, refused: Collection[str]) -> bool:
    """Claim such Q/DQ nodes, as the parser lets some through and the build then fails without naming them."""
    if node.op_type not in ("QuantizeLinear", "DequantizeLinear"):
        return False
    packed = node.outputs[0] if node.op_type == "QuantizeLinear" else node.inputs[0]
    zero = constant(operand(node, 2))
    has_offset = zero is not None and bool(zero.astype(np.float32).any())
    return has_offset or (packed is not None and packed.dtype in _PLAIN_TYPES) or reads_carried(node)


def _broadcast(ctx: LoweringContext, parameter: ir.Value) -> ir.Value:
    """Shape a scale or a zero point to meet the data."""
    value, shape = widened(ctx, parameter, DT.FLOAT), ctx.shape(parameter)
    if all(size == 1 for size in shape) and not ctx.attribute("block_size"):
        return ctx.reshape(value, [])
    data, axis = ctx.input(0), ctx.attribute("axis", 1)
    if block := ctx.attribute("block_size"):
        return ctx.op.Gather(value, ctx.op.Div(ctx.count(data, axis), block), axis=axis)
    return ctx.reshape(value, [-1] + [1] * (ctx.rank(data) - 1 - axis % ctx.rank(data)))


def _quantize(ctx: LoweringContext) -> Results:
    zero = ctx.optional(2)
    dtype = ctx.dtype(zero) if zero else DT(ctx.attribute("output_dtype") or DT.UINT8)
    if not dtype.is_integer():
        raise DeclinedError(f"rounding to {dtype.name.lower()} has no replacement")
    with ctx.in_fp32(ROUNDS):
        steps = ctx.op.Round(ctx.op.Div(ctx.cast(ctx.input(0), DT.FLOAT), _broadcast(ctx, ctx.input(1))))
        steps = ctx.op.Add(steps, _broadcast(ctx, zero)) if zero else steps
        return narrowed(ctx, ctx.op.Clip(steps, *limits(dtype)), dtype)


def _dequantize(ctx: LoweringContext) -> Results:
    zero, scale = ctx.optional(2), ctx.input(1)
    with ctx.in_fp32(ROUNDS):
        steps = widened(ctx, ctx.input(0), DT.FLOAT)
        steps = ctx.op.Sub(steps, _broadcast(ctx, zero)) if zero else steps
        return ctx.cast(
            ctx.op.Mul(steps, _broadcast(ctx, scale)), DT(ctx.attribute("output_dtype") or ctx.dtype(scale))
        )


def _quantize_by_range(ctx: LoweringContext) -> Results:
    op, data = ctx.op, ctx.input(0)
    with ctx.in_fp32(ROUNDS):
        low, high = op.Min(op.ReduceMin(data, keepdims=0), 0), op.Max(op.ReduceMax(data, keepdims=0), 0)
        scale = op.Where(op.Equal(high, low), np.float32(1), op.Div(op.Sub(high, low), 255))
        zero = op.Round(op.Clip(op.Div(op.Neg(low), scale), 0, 255))
        steps = op.Clip(op.Add(op.Round(op.Div(data, scale)), zero), 0, 255)
        return narrowed(ctx, steps, DT.UINT8), scale, narrowed(ctx, zero, DT.UINT8)


RULE = LoweringRule(
    "zero_points",
    "the same rounding and scaling in floats",
    {
        **dict.fromkeys(("QuantizeLinear", "com.microsoft.QuantizeLinear"), _quantize),
        **dict.fromkeys(("DequantizeLinear", "com.microsoft.DequantizeLinear"), _dequantize),
        "DynamicQuantizeLinear": _quantize_by_range,
    },
    _claims,
)
