"""Gives a Trilu the attribute that it leaves to ONNX's default, which TensorRT's parser takes the other way round."""

from __future__ import annotations

from pipeline.graph.lowering.context import LoweringContext, Results
from pipeline.graph.lowering.rule import LoweringRule


def _spell_out(site: LoweringContext) -> Results:
    return site.again(site.node.inputs, upper=1)


RULE = LoweringRule("explicit_upper", "the same node with upper=1 written out", {"Trilu": _spell_out})
