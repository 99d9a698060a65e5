"""Replaces the random operators that TensorRT lacks by a uniform draw, which it has."""

from __future__ import annotations

from pipeline.graph import noise
from pipeline.graph.edit import NOISE_NAME, is_random
from pipeline.graph.lowering.rule import LoweringContext, LoweringRule, Results


def _from_uniform_draw(ctx: LoweringContext) -> Results:
    if not is_random(ctx.node):
        return None
    with ctx.marked(NOISE_NAME, noise.noise_name(ctx.node)), ctx.in_fp32("a narrower draw would distort small chances"):
        return noise.FROM_UNIFORM_DRAW[ctx.node.op_type](
            ctx.node, lambda op, *inputs, **attributes: ctx.write(op, inputs, attributes)[0]
        )


RULE = LoweringRule(
    "draws", "a uniform draw and comparisons", dict.fromkeys(noise.FROM_UNIFORM_DRAW, _from_uniform_draw)
)
