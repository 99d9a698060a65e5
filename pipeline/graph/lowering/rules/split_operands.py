"""Gets fp32's accuracy from products that round their operands to TF32, which has 11 significant bits.

Each operand is the sum of a high part, which TF32 holds exactly, and a low part that is 2,000 times smaller. Of the
four products of the parts, three matter, and rounding a low part costs about what fp32's own rounding does.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import PRODUCT_OPS
from pipeline.graph.faults.patterns import EXACT_IN_TF32
from pipeline.graph.lowering.rule import ANY, DeclinedError, LoweringContext, LoweringRule, Results
from pipeline.graph.lowering.rules import function_body, recurrent

# Adding this multiple of a number to it, and taking that away again, rounds off the 13 bits that TF32 lacks. The
# multiple is exact, so a fused multiply-add gives the same.
_SHIFT = np.float32(2**13)
_LARGEST = np.float32(1e34)  # beyond it the multiple overflows, so such a number is not split


@dataclass(frozen=True)
class _Parts:
    high: ir.Value
    low: ir.Value
    finite_high: ir.Value  # for the products with a low part, whose zeros would turn an infinity into a NaN


def _split(ctx: LoweringContext, value: ir.Value) -> _Parts:
    op = ctx.op
    if value.const_value is not None and (np.abs(data := ctx.fixed(value)) < _LARGEST).all():
        rounded = data * _SHIFT + data - data * _SHIFT
        high = ctx.constant(rounded)
        return _Parts(high, ctx.constant(data - rounded), high)
    magnitude = op.Abs(value)
    ordinary = op.Where(op.Less(magnitude, _LARGEST), value, 0)
    shifted = op.Mul(ordinary, _SHIFT)
    low = op.Sub(ordinary, op.Sub(op.Add(shifted, ordinary), shifted))
    high = op.Sub(value, low)
    return _Parts(high, low, op.Where(op.Less(magnitude, np.inf), high, 0))


def _pairs(ctx: LoweringContext) -> tuple[list[ir.Value], list[ir.Value]]:
    """List the left and the right factors of the three products."""
    left, right = _split(ctx, ctx.input(0)), _split(ctx, ctx.input(1))
    return [left.low, left.finite_high, left.high], [right.finite_high, right.low, right.high]


def _joined_by_group(ctx: LoweringContext, parts: Sequence[ir.Value], axis: int, groups: int) -> ir.Value:
    """Join tensors along an axis of channels so that each group keeps its own channels together."""
    if groups == 1:
        return ctx.op.Concat(*parts, axis=axis)
    rest = ctx.dims(parts[0], axis + 1)
    grouped = [ctx.reshape(part, [0] * axis + [groups, -1], rest) for part in parts]
    return ctx.reshape(ctx.op.Concat(*grouped, axis=axis + 1), [0] * axis + [-1], rest)


def _longer_product(ctx: LoweringContext) -> Results:
    """Sum the three products in one node, by joining their factors along the axis that is summed over."""
    op, (lefts, rights), groups = ctx.op, _pairs(ctx), ctx.attribute("group", 1)
    if ctx.node.op_type == "MatMul":
        left, right = op.Concat(*lefts, axis=-1), op.Concat(*rights, axis=-min(2, ctx.rank(ctx.input(1))))
    elif ctx.node.op_type == "Gemm":
        left = op.Concat(*lefts, axis=1 - ctx.attribute("transA", 0))
        right = op.Concat(*rights, axis=ctx.attribute("transB", 0))
    else:
        left = _joined_by_group(ctx, lefts, 1, groups)
        right = op.Concat(*rights, axis=1) if ctx.node.op_type == "Conv" else _joined_by_group(ctx, rights, 0, groups)
    with ctx.marked(EXACT_IN_TF32, "true"):
        return ctx.again([left, right, ctx.optional(2)])


def _three_products(ctx: LoweringContext) -> Results:
    if len(ctx.node.inputs) > 2:
        raise DeclinedError("it multiplies more than two tensors")
    lefts, rights = _pairs(ctx)
    with ctx.marked(EXACT_IN_TF32, "true"):
        products = [ctx.again(pair)[0] for pair in zip(lefts, rights, strict=True)]
    return functools.reduce(ctx.op.Add, products)


def _product(ctx: LoweringContext) -> Results:
    is_rank_unknown = ctx.node.op_type == "MatMul" and ctx.analysis.shape(ctx.input(1)) is None
    return _three_products(ctx) if is_rank_unknown or ctx.node.op_type == "Einsum" else _longer_product(ctx)


def _no_access(ctx: LoweringContext) -> Results:
    raise DeclinedError("its products are inside TensorRT's own layer")


RULE = LoweringRule(
    "split_operands",
    "a product of high and low parts",
    {
        **dict.fromkeys((*PRODUCT_OPS, "Einsum"), _product),
        # These two are written out first, and their products are split in the next pass.
        "Attention": function_body.RULE.replacements[ANY],
        "GRU": recurrent.GRU.replacements["GRU"],
        **dict.fromkeys(("LSTM", "RNN"), _no_access),
    },
)
