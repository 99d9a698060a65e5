"""Writes min(max(x, 0), high) as max(min(x, high), 0), which TensorRT does not mistake for a plain Relu."""

from __future__ import annotations

from pipeline.graph.faults.patterns import bounded_relu
from pipeline.graph.lowering.context import LoweringContext, Results
from pipeline.graph.lowering.rule import LoweringRule


def _reorder(site: LoweringContext) -> Results:
    if (parts := bounded_relu(site.node)) is None:
        return None
    source, high = parts
    return site.op.Max(site.op.Min(source, high), 0)


RULE = LoweringRule("upper_bound_first", "a Min and then a Max", {"Clip": _reorder, "Min": _reorder})
