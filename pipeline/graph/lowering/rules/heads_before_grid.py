"""Moves an attention's heads behind its tokens before the tokens are laid out as a grid, and not after."""

from __future__ import annotations

from pipeline.graph.lowering.context import LoweringContext, Results
from pipeline.graph.lowering.rule import LoweringRule, made_by


def _reorder(site: LoweringContext) -> Results:
    op, grid = site.op, site.input(0)  # [batch, heads, rows, columns, width]
    reshape = made_by(grid, "Reshape")
    if reshape is None or (attended := reshape.inputs[0]) is None:
        return None
    tokens = site.reshape(attended, site.dims(grid, 0, 2), [-1], site.dims(grid, 4))
    return site.reshape(op.Transpose(tokens, perm=[0, 2, 1, 3]), op.Gather(op.Shape(grid), site.attribute("perm")))


RULE = LoweringRule("heads_before_grid", "a Transpose of the tokens before they form a grid", {"Transpose": _reorder})
