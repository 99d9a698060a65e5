"""Replaces operations on bits by division and multiplication in int64."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import DT
from pipeline.graph.lowering.context import DeclinedError, LoweringContext, Results
from pipeline.graph.lowering.rule import LoweringRule
from pipeline.graph.lowering.rules.integers import limits, narrowed, widened, wrapped

_POWERS = (np.uint64(1) << np.arange(64, dtype=np.uint64)).astype(np.int64)  # the last one is the sign's


def _operands(site: LoweringContext) -> tuple[list[ir.Value], ir.DataType]:
    values = [site.input(index) for index in range(len(site.node.inputs))]
    return [widened(site, value, DT.INT64) for value in values], site.dtype(values[0])


def _shifted_right(site: LoweringContext, value: ir.Value, divisor: ir.Value) -> ir.Value:
    """Shift right with a Div. That rounds towards zero and not down, so negative numbers are inverted around it."""
    op = site.op
    negative = op.Less(value, 0)
    quotient = op.Div(op.Where(negative, op.Sub(-1, value), value), divisor)
    return op.Where(negative, op.Sub(-1, quotient), quotient)


def _bits(site: LoweringContext, value: ir.Value, count: int) -> ir.Value:
    """Return the lowest bits as bools, along a new last axis."""
    op = site.op
    column = op.Unsqueeze(value, axes=[-1])
    negative = op.Less(column, 0)
    quotients = op.Div(op.Where(negative, op.Sub(-1, column), column), _POWERS[:count])
    return op.Xor(op.Equal(op.Mod(quotients, 2), 1), negative)


def _combine(site: LoweringContext) -> Results:
    (one, other), dtype = _operands(site)
    op, count = site.op, dtype.bitwidth
    for value, mask in ((one, site.known.fixed(other)), (other, site.known.fixed(one))):
        is_low_bits = mask is not None and ((mask >= 0) & (mask < 1 << 62) & (mask & (mask + 1) == 0)).all()
        if site.node.op_type == "BitwiseAnd" and mask is not None and is_low_bits:
            return narrowed(site, op.Mod(value, mask + 1), dtype)
    bits = getattr(op, site.node.op_type.removeprefix("Bitwise"))(_bits(site, one, count), _bits(site, other, count))
    digits = site.cast(bits, DT.INT64)
    if count < 64:
        return narrowed(site, _number(site, digits, count, is_signed=dtype.is_signed()), dtype)
    # In halves, since onnxruntime sums integers as doubles.
    low = _number(site, site.slice(digits, -1, 0, 32), 32, is_signed=False)
    high = _number(site, site.slice(digits, -1, 32), 32, is_signed=True)
    return narrowed(site, op.Add(op.Mul(high, 1 << 32), low), dtype)


def _number(site: LoweringContext, digits: ir.Value, count: int, *, is_signed: bool) -> ir.Value:
    weights = _POWERS[:count].copy()
    weights[-1] *= -1 if is_signed else 1
    return site.op.ReduceSum(site.op.Mul(digits, weights), axes=[-1], keepdims=0)


def _invert(site: LoweringContext) -> Results:
    (value,), dtype = _operands(site)
    ones = -1 if dtype.is_signed() or dtype == DT.UINT64 else limits(dtype)[1]
    return narrowed(site, site.op.Sub(ones, value), dtype)


def _shift(site: LoweringContext) -> Results:
    (value, places), dtype = _operands(site)
    op, count = site.op, dtype.bitwidth
    # A shift by a negative amount, or by more places than there are, moves every bit out.
    places = op.Where(op.Less(places, 0), count, op.Min(places, count))
    if site.attribute("direction") == "LEFT":
        return wrapped(site, op.Mul(value, op.Gather(np.append(_POWERS[:count], 0), places)), dtype)
    divisors = np.append(_POWERS[:63], [1, 1])
    result = _shifted_right(site, value, op.Gather(divisors, places))
    if count == 64:
        result = op.Where(op.Less(places, 63), result, op.Neg(site.cast(op.Less(value, 0), DT.INT64)))
    if dtype == DT.UINT64:  # zeros come in, not copies of the sign
        refill = op.Gather(np.concatenate([[0], _POWERS[::-1]]), places)
        result = op.Where(op.Less(value, 0), op.Add(result, refill), result)
    return narrowed(site, result, dtype)


def _reinterpret(site: LoweringContext) -> Results:
    source, target = site.dtype(site.input(0)), DT(site.attribute("to"))
    if source.is_floating_point() or target.is_floating_point():
        raise DeclinedError("a float's bits cannot be reached with arithmetic alone")
    return wrapped(site, widened(site, site.input(0), DT.INT64), target)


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
