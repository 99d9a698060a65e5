"""Writes the product of a row vector and a matrix as a Mul and a sum."""

from __future__ import annotations

from pipeline.graph.edit import DT
from pipeline.graph.faults.patterns import HAS_SEVERAL_ROWS
from pipeline.graph.lowering.context import LoweringContext, Results
from pipeline.graph.lowering.rule import LoweringRule


def _as_sum(site: LoweringContext) -> Results:
    op, left, right = site.op, site.input(0), site.input(1)
    if site.rank(left) > 1 and site.shape(left)[-2] != 1:  # the pattern has no sizes to tell a matrix from a vector
        with site.marked(HAS_SEVERAL_ROWS, "true"):
            return site.again([left, right])
    column = op.Unsqueeze(left, axes=[-1])
    rows = op.Unsqueeze(right, axes=[-3]) if site.rank(left) > 1 else right
    with site.in_fp32("sums the terms of a product"):
        total = op.ReduceSum(op.Mul(site.cast(column, DT.FLOAT), site.cast(rows, DT.FLOAT)), axes=[-2], keepdims=0)
        return site.cast(total, site.dtype(left))


RULE = LoweringRule("vector_products", "a Mul and a sum, if it multiplies a vector", {"MatMul": _as_sum})
