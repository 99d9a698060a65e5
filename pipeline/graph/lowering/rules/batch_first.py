"""Writes a recurrent layer that has the batch first as one that has time first, between Transposes."""

from __future__ import annotations

from pipeline.graph.lowering.context import LoweringContext, Results
from pipeline.graph.lowering.rule import LoweringRule

_OPERATORS = ("RNN", "GRU", "LSTM")
_SEQUENCE_AND_STATES = (0, 5, 6)


def _time_first(site: LoweringContext) -> Results:
    if site.attribute("layout") != 1:
        return None
    op = site.op
    inputs = [
        op.Transpose(value, perm=[1, 0, 2]) if value and index in _SEQUENCE_AND_STATES else value
        for index, value in enumerate(site.node.inputs)
    ]
    steps, *states = site.again(inputs, layout=None)
    return op.Transpose(steps, perm=[2, 0, 1, 3]), *(op.Transpose(state, perm=[1, 0, 2]) for state in states)


RULE = LoweringRule(
    "batch_first", "the same layer with time first, between Transposes", dict.fromkeys(_OPERATORS, _time_first)
)
