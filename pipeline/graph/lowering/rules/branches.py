"""Removes control flow that the shapes decide: an If that always goes one way, or a Loop of a fixed length."""

from __future__ import annotations

import onnx_ir as ir

from pipeline.graph import noise
from pipeline.graph.edit import DT, NOISE_NAME, SHAPE_OPS, all_nodes, is_random, subgraphs
from pipeline.graph.lowering.rule import DeclinedError, LoweringContext, LoweringRule, Results

MOST_TURNS = 256


def deciding_inputs(model: ir.Model, node: ir.Node) -> tuple[str, ...]:
    """List the single-number inputs that decide the Ifs around a node, or the node itself."""
    owners = [
        other
        for other in all_nodes(model.graph)
        if other.op_type == "If" and (other is node or any(node in all_nodes(graph) for graph in subgraphs(other)))
    ]
    pending, seen = [owner.inputs[0] for owner in owners], set()
    while pending:
        if (value := pending.pop()) is not None and value not in seen:
            seen.add(value)
            if (producer := value.producer()) and producer.op_type not in SHAPE_OPS:
                pending.extend(producer.inputs)
    sources = [value for value in model.graph.inputs if value in seen]
    return tuple(str(value.name) for value in sources if all(size == 1 for size in value.shape or ()))


def _taken_branch(ctx: LoweringContext) -> Results:
    condition = ctx.analysis.fixed(ctx.input(0))
    if condition is None:
        raise DeclinedError("which branch runs is not known when the engine is built")
    return ctx.adopt(ctx.attribute("then_branch" if condition.item() else "else_branch"))


def _unroll(ctx: LoweringContext) -> Results:
    if not any(map(is_random, all_nodes(ctx.attribute("body")))):
        return _each_turn(ctx)
    with ctx.marked(NOISE_NAME, noise.noise_name(ctx.node)):
        return _each_turn(ctx)


def _each_turn(ctx: LoweringContext) -> Results:
    body, limit, condition = ctx.attribute("body"), ctx.optional(0), ctx.optional(1)
    carried = [ctx.input(index) for index in range(2, len(ctx.node.inputs))]
    turns = None if limit is None else ctx.fixed(limit).item()
    too_long = DeclinedError(f"it runs more than {MOST_TURNS} times, which is too often to write out")
    going = condition or ctx.constant(True)
    scanned: list[list[ir.Value]] = []
    while (turns is None or len(scanned) < turns) and (condition is None or ctx.fixed(going).item()):
        if len(scanned) == MOST_TURNS:
            raise too_long
        going, *results = ctx.inline(body, [ctx.constant(len(scanned), DT.INT64), going, *carried])
        carried, rest = results[: len(carried)], results[len(carried) :]
        scanned.append([ctx.op.Unsqueeze(value, axes=[0]) for value in rest])
    return [*carried, *(ctx.op.Concat(*column, axis=0) for column in zip(*scanned, strict=True))]


RULE = LoweringRule("branches", "the nodes that run at these shapes", {"If": _taken_branch, "Loop": _unroll})
