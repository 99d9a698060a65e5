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
from pipeline.graph.lowering.context import DeclinedError, LoweringContext, Results
from pipeline.graph.lowering.rule import ANY, LoweringRule
from pipeline.graph.lowering.rules import function_body, gru

# Adding this multiple of a number to it, and taking that away again, rounds off the 13 bits that TF32 lacks. The
# multiple is exact, so a fused multiply-add gives the same.
_SHIFT = np.float32(2**13)
_LARGEST = np.float32(1e34)  # beyond it the multiple overflows, so such a number is not split


@dataclass(frozen=True)
class _Parts:
    high: ir.Value
    low: ir.Value
    finite_high: ir.Value  # for the products with a low part, whose zeros would turn an infinity into a NaN


def _split(site: LoweringContext, value: ir.Value) -> _Parts:
    op = site.op
    if value.const_value is not None and (np.abs(data := site.fixed(value)) < _LARGEST).all():
        rounded = data * _SHIFT + data - data * _SHIFT
        high = site.constant(rounded)
        return _Parts(high, site.constant(data - rounded), high)
    magnitude = op.Abs(value)
    ordinary = op.Where(op.Less(magnitude, _LARGEST), value, 0)
    shifted = op.Mul(ordinary, _SHIFT)
    low = op.Sub(ordinary, op.Sub(op.Add(shifted, ordinary), shifted))
    high = op.Sub(value, low)
    return _Parts(high, low, op.Where(op.Less(magnitude, np.inf), high, 0))


def _pairs(site: LoweringContext) -> tuple[list[ir.Value], list[ir.Value]]:
    """List the left and the right factors of the three products."""
    left, right = _split(site, site.input(0)), _split(site, site.input(1))
    return [left.low, left.finite_high, left.high], [right.finite_high, right.low, right.high]


def _joined_by_group(site: LoweringContext, parts: Sequence[ir.Value], axis: int, groups: int) -> ir.Value:
    """Join tensors along an axis of channels so that each group keeps its own channels together."""
    if groups == 1:
        return site.op.Concat(*parts, axis=axis)
    rest = site.dims(parts[0], axis + 1)
    grouped = [site.reshape(part, [0] * axis + [groups, -1], rest) for part in parts]
    return site.reshape(site.op.Concat(*grouped, axis=axis + 1), [0] * axis + [-1], rest)


def _longer_product(site: LoweringContext) -> Results:
    """Sum the three products in one node, by joining their factors along the axis that is summed over."""
    op, (lefts, rights), groups = site.op, _pairs(site), site.attribute("group", 1)
    if site.node.op_type == "MatMul":
        left, right = op.Concat(*lefts, axis=-1), op.Concat(*rights, axis=-min(2, site.rank(site.input(1))))
    elif site.node.op_type == "Gemm":
        left = op.Concat(*lefts, axis=1 - site.attribute("transA", 0))
        right = op.Concat(*rights, axis=site.attribute("transB", 0))
    else:
        left = _joined_by_group(site, lefts, 1, groups)
        right = op.Concat(*rights, axis=1) if site.node.op_type == "Conv" else _joined_by_group(site, rights, 0, groups)
    with site.marked(EXACT_IN_TF32, "true"):
        return site.again([left, right, site.optional(2)])


def _three_products(site: LoweringContext) -> Results:
    if len(site.node.inputs) > 2:
        raise DeclinedError("it multiplies more than two tensors")
    lefts, rights = _pairs(site)
    with site.marked(EXACT_IN_TF32, "true"):
        products = [site.again(pair)[0] for pair in zip(lefts, rights, strict=True)]
    return functools.reduce(site.op.Add, products)


def _product(site: LoweringContext) -> Results:
    is_rank_unknown = site.node.op_type == "MatMul" and site.known.shape(site.input(1)) is None
    return _three_products(site) if is_rank_unknown or site.node.op_type == "Einsum" else _longer_product(site)


def _no_access(site: LoweringContext) -> Results:
    raise DeclinedError("its products are inside TensorRT's own layer")


RULE = LoweringRule(
    "split_operands",
    "a product of high and low parts",
    {
        **dict.fromkeys((*PRODUCT_OPS, "Einsum"), _product),
        # These two are written out first, and their products are split in the next pass.
        "Attention": function_body.RULE.rules[ANY],
        "GRU": gru.RULE.rules["GRU"],
        **dict.fromkeys(("LSTM", "RNN"), _no_access),
    },
)
