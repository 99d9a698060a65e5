"""Replaces operations on bits by division and multiplication in int64."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import DT
from pipeline.graph.lowering.rule import DeclinedError, LoweringContext, LoweringRule, Results
from pipeline.graph.lowering.rules.integers import limits, narrowed, widened, wrapped

_POWERS = (np.uint64(1) << np.arange(64, dtype=np.uint64)).astype(np.int64)  # the last one is the sign's


def _operands(ctx: LoweringContext) -> tuple[list[ir.Value], ir.DataType]:
    values = [ctx.input(index) for index in range(len(ctx.node.inputs))]
    return [widened(ctx, value, DT.INT64) for value in values], ctx.dtype(values[0])


def _shifted_right(ctx: LoweringContext, value: ir.Value, divisor: ir.Value) -> ir.Value:
    """Shift right with a Div. That rounds towards zero and not down, so negative numbers are inverted around it."""
    op = ctx.op
    negative = op.Less(value, 0)
    quotient = op.Div(op.Where(negative, op.Sub(-1, value), value), divisor)
    return op.Where(negative, op.Sub(-1, quotient), quotient)


def _bits(ctx: LoweringContext, value: ir.Value, count: int) -> ir.Value:
    """Return the lowest bits as bools, along a new last axis."""
    op = ctx.op
    column = op.Unsqueeze(value, axes=[-1])
    negative = op.Less(column, 0)
    quotients = op.Div(op.Where(negative, op.Sub(-1, column), column), _POWERS[:count])
    return op.Xor(op.Equal(op.Mod(quotients, 2), 1), negative)


def _combine(ctx: LoweringContext) -> Results:
    (one, other), dtype = _operands(ctx)
    op, count = ctx.op, dtype.bitwidth
    for value, mask in ((one, ctx.analysis.fixed(other)), (other, ctx.analysis.fixed(one))):
        is_low_bits = mask is not None and ((mask >= 0) & (mask < 1 << 62) & (mask & (mask + 1) == 0)).all()
        if ctx.node.op_type == "BitwiseAnd" and mask is not None and is_low_bits:
            return narrowed(ctx, op.Mod(value, mask + 1), dtype)
    bits = getattr(op, ctx.node.op_type.removeprefix("Bitwise"))(_bits(ctx, one, count), _bits(ctx, other, count))
    digits = ctx.cast(bits, DT.INT64)
    if count < 64:
        return narrowed(ctx, _number(ctx, digits, count, is_signed=dtype.is_signed()), dtype)
    # In halves, since onnxruntime sums integers as doubles.
    low = _number(ctx, ctx.slice(digits, -1, 0, 32), 32, is_signed=False)
    high = _number(ctx, ctx.slice(digits, -1, 32), 32, is_signed=True)
    return narrowed(ctx, op.Add(op.Mul(high, 1 << 32), low), dtype)


def _number(ctx: LoweringContext, digits: ir.Value, count: int, *, is_signed: bool) -> ir.Value:
    weights = _POWERS[:count].copy()
    weights[-1] *= -1 if is_signed else 1
    return ctx.op.ReduceSum(ctx.op.Mul(digits, weights), axes=[-1], keepdims=0)


def _invert(ctx: LoweringContext) -> Results:
    (value,), dtype = _operands(ctx)
    ones = -1 if dtype.is_signed() or dtype == DT.UINT64 else limits(dtype)[1]
    return narrowed(ctx, ctx.op.Sub(ones, value), dtype)


def _shift(ctx: LoweringContext) -> Results:
    (value, places), dtype = _operands(ctx)
    op, count = ctx.op, dtype.bitwidth
    # A shift by a negative amount, or by more places than there are, moves every bit out.
    places = op.Where(op.Less(places, 0), count, op.Min(places, count))
    if ctx.attribute("direction") == "LEFT":
        return wrapped(ctx, op.Mul(value, op.Gather(np.append(_POWERS[:count], 0), places)), dtype)
    divisors = np.append(_POWERS[:63], [1, 1])
    result = _shifted_right(ctx, value, op.Gather(divisors, places))
    if count == 64:
        result = op.Where(op.Less(places, 63), result, op.Neg(ctx.cast(op.Less(value, 0), DT.INT64)))
    if dtype == DT.UINT64:  # zeros come in, not copies of the sign
        refill = op.Gather(np.concatenate([[0], _POWERS[::-1]]), places)
        result = op.Where(op.Less(value, 0), op.Add(result, refill), result)
    return narrowed(ctx, result, dtype)


def _reinterpret(ctx: LoweringContext) -> Results:
    source, target = ctx.dtype(ctx.input(0)), DT(ctx.attribute("to"))
    if source.is_floating_point() or target.is_floating_point():
        raise DeclinedError("a float's bits cannot be reached with arithmetic alone")
    return wrapped(ctx, widened(ctx, ctx.input(0), DT.INT64), target)


RULE = LoweringRule(
    "bits",
    "integer division and multiplication",
    {
        **dict.fromkeys(("BitwiseAnd", "BitwiseOr", "BitwiseXor"), _combine),
        "BitwiseNot": _invert,
        "BitShift": _shift,
        "BitCast": _reinterpret,
    },
)
