"""Replaces small operators, or forms of them, by a line of other arithmetic."""

from __future__ import annotations

import math

import numpy as np

from pipeline.graph.edit import DT
from pipeline.graph.lowering.rule import LoweringContext, LoweringRule, Results

_NEAR_ZERO = "keeps the digits of numbers near zero"
_SERIES_LIMIT, _SERIES_TERMS = 0.25, 12  # the first term left out is below fp32's precision


def _reduce_bools(ctx: LoweringContext) -> Results:
    if ctx.input(0).dtype != DT.BOOL:
        return None
    # A count, since the maximum of no numbers is not 0.
    op, is_any = ctx.op, ctx.node.op_type == "ReduceMax"
    flags = ctx.cast(ctx.input(0) if is_any else op.Not(ctx.input(0)), DT.INT32)
    (count,) = ctx.write("ReduceSum", [flags, ctx.optional(1)], ctx.node.attributes)
    return op.Greater(count, 0) if is_any else op.Equal(count, 0)


def _floored_remainder(ctx: LoweringContext) -> Results:
    op, divisor = ctx.op, ctx.input(1)
    if ctx.attribute("fmod") or not ctx.dtype(divisor).is_floating_point():
        return None
    rest = op.Mod(ctx.input(0), divisor, fmod=1)
    return op.Where(op.Less(op.Mul(op.Sign(rest), op.Sign(divisor)), 0), op.Add(rest, divisor), rest)


def _near_zero(ctx: LoweringContext) -> Results:
    """Compute exp(x) - 1 and log(1 + x), by their series where the plain form would cancel."""
    op, is_exp = ctx.op, ctx.node.op_type == "Expm1"
    terms = [1 / math.factorial(n) if is_exp else (-1) ** (n + 1) / n for n in range(1, _SERIES_TERMS + 1)]
    with ctx.in_fp32(_NEAR_ZERO):
        x = ctx.cast(ctx.input(0), DT.FLOAT)
        small = op.Clip(x, -_SERIES_LIMIT, _SERIES_LIMIT)
        series = op.Mul(small, terms[-1])
        for term in reversed(terms[:-1]):
            series = op.Mul(small, op.Add(series, term))
        plain = op.Sub(op.Exp(x), 1) if is_exp else op.Log(op.Add(x, 1))
        return ctx.cast(op.Where(op.Less(op.Abs(x), _SERIES_LIMIT), series, plain), ctx.dtype(ctx.input(0)))


def _running_product(ctx: LoweringContext) -> Results:
    """Compute CumProd in steps, each of which doubles the number of factors that an element holds."""
    op, value = ctx.op, ctx.input(0)
    axis = int(ctx.fixed(ctx.input(1)).item()) % ctx.rank(value)
    size, direction = ctx.size(value, axis), 1 if ctx.attribute("reverse") else -1
    for index, distance in enumerate([1, *(1 << step for step in range((size - 1).bit_length()))]):
        if index or ctx.attribute("exclusive"):
            sources = np.arange(size) + direction * distance
            inside = ((sources >= 0) & (sources < size)).reshape([-1] + [1] * (ctx.rank(value) - 1 - axis))
            moved = op.Where(inside, op.Gather(value, sources.clip(0, size - 1), axis=axis), 1)
            value = op.Mul(value, moved) if index else moved
    return value


def _product(ctx: LoweringContext) -> Results:
    """Write a product with a vector as one of matrices, and a product of integers as a Mul and a sum."""
    op, left, right = ctx.op, ctx.input(0), ctx.input(1)
    if ctx.rank(left) == 1 and ctx.rank(right) > 1:
        return op.Squeeze(op.MatMul(op.Unsqueeze(left, axes=[0]), right), axes=[-2])
    if ctx.rank(right) == 1 and ctx.rank(left) > 1:
        return op.Squeeze(op.MatMul(left, op.Unsqueeze(right, axes=[1])), axes=[-1])
    if not ctx.dtype(left).is_integer():
        return None
    if ctx.rank(left) == 1:
        return op.ReduceSum(op.Mul(left, right), keepdims=0)
    return op.ReduceSum(op.Mul(op.Unsqueeze(left, axes=[-1]), op.Unsqueeze(right, axes=[-3])), axes=[-2], keepdims=0)


RULE = LoweringRule(
    "arithmetic",
    "the same arithmetic in other operators",
    {
        "ReduceMax": _reduce_bools,
        "ReduceMin": _reduce_bools,
        "Mod": _floored_remainder,
        "Expm1": _near_zero,
        "Log1p": _near_zero,
        "CumProd": _running_product,
        "MatMul": _product,
    },
)
