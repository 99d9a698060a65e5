"""Puts an activation that changes no value before a convolution, so that TensorRT cannot merge it with the last."""

from __future__ import annotations

from pipeline.graph.lowering.context import LoweringContext, Results
from pipeline.graph.lowering.rule import LoweringRule


def _behind_activation(site: LoweringContext) -> Results:
    return site.again([site.op.LeakyRelu(site.input(0), alpha=1.0), *site.node.inputs[1:]])


RULE = LoweringRule("kept_apart", "the same convolution behind a LeakyRelu of slope 1", {"Conv": _behind_activation})
