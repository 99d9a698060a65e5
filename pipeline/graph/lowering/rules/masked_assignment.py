"""Replaces `x[mask] = ...` by a Where. Exporters write it with NonZero although its result has a fixed size."""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir

from pipeline.graph.edit import DT, attribute, made_by, operand
from pipeline.graph.lowering.rule import DeclinedError, LoweringContext, LoweringRule, Results

_ELEMENTWISE = """Abs Add Cast Ceil Clip Cos Div Erf Exp Floor Identity LeakyRelu Log Max Min Mod Mul Neg Pow
    Reciprocal Relu Round Sigmoid Sign Sin Softplus Sqrt Sub Tanh Where Equal Less LessOrEqual Greater GreaterOrEqual
    Not And Or Xor""".split()  # noqa: SIM905


def _non_zero(indices: ir.Value | None) -> ir.Node | None:
    turn = made_by(indices, "Transpose")
    return made_by(turn.inputs[0], "NonZero") if turn and attribute(turn, "perm", [1, 0]) == [1, 0] else None


def _mask_of(ctx: LoweringContext, indices: ir.Value | None) -> ir.Value | None:
    """Find the mask behind these indices, from before the steps that exporters add without changing it."""
    mask = node.inputs[0] if (node := _non_zero(indices)) else None
    while mask and (step := made_by(mask, "Expand", "Cast", "Identity")) and (inner := step.inputs[0]):
        shapes = [[tensor.shape for tensor in ctx.analysis.at_corners(value)] for value in (inner, mask)]
        if shapes[0] != shapes[1] or not shapes[0] or (step.op_type == "Cast" and inner.dtype != DT.BOOL):
            break
        mask = inner
    return mask


def _is_count(ctx: LoweringContext, value: ir.Value | None, mask: ir.Value) -> bool:
    """Tell whether a value is the number of elements that the mask picks."""
    while step := made_by(value, "Unsqueeze", "Reshape", "Cast"):
        value = step.inputs[0]
    pick = made_by(value, "Gather")
    shape = made_by(pick.inputs[0], "Shape") if pick else None
    if pick is None or shape is None or shape.attributes or pick.inputs[1] is None:
        return False
    index = ctx.analysis.fixed(pick.inputs[1])
    return index is not None and not index.any() and _mask_of(ctx, shape.inputs[0]) is mask


def _first_ones(ctx: LoweringContext, value: ir.Value, mask: ir.Value) -> ir.Value | None:
    """Find what `value` is cut from, where it is as many leading elements as the mask picks."""
    cut = made_by(value, "Slice")
    if cut is None or operand(cut, 4) or not _is_count(ctx, cut.inputs[2], mask):
        return None
    bounds = [ctx.analysis.fixed(bound) for bound in (cut.inputs[1], operand(cut, 3)) if bound is not None]
    return cut.inputs[0] if all(bound is not None and not bound.any() for bound in bounds) else None


def _chosen(ctx: LoweringContext, mask: ir.Value) -> ir.Value:
    """Shape the mask, as bools, to meet the tensor that is assigned to."""
    chosen, extra = ctx.cast(mask, DT.BOOL), list(range(ctx.rank(mask), ctx.rank(ctx.input(0))))
    return ctx.op.Unsqueeze(chosen, axes=extra) if extra else chosen


def _everywhere(ctx: LoweringContext, value: ir.Value, mask: ir.Value, done: dict[ir.Value, ir.Value]) -> ir.Value:
    """Compute the updates at every position, and not only at the picked ones."""
    if value in done:
        return done[value]
    extra = ctx.rank(ctx.input(0)) - ctx.rank(mask)
    node, shape = value.producer(), ctx.analysis.shape(value)
    if shape is not None and (len(shape) <= extra or (len(shape) == extra + 1 and shape[0] == 1)):
        return value  # the same for every picked element
    if node is not None and (first := node.inputs[0]) is not None:
        if node.op_type == "GatherND" and not attribute(node, "batch_dims") and _mask_of(ctx, node.inputs[1]) is mask:
            if ctx.rank(first) == ctx.rank(ctx.input(0)):
                return first
        elif node.op_type == "Expand" and ctx.analysis.shape(first) is not None:
            return _everywhere(ctx, first, mask, done)
        elif not extra and node.op_type == "Reshape" and node.inputs[1] and ctx.fixed(node.inputs[1]).tolist() == [-1]:
            if shape is None:
                return _everywhere(ctx, first, mask, done)
        elif source := _first_ones(ctx, value, mask):
            return _in_turn(ctx, source, mask) if ctx.analysis.shape(source) else _everywhere(ctx, source, mask, done)
        elif shape is None and node.op_type in _ELEMENTWISE and not node.domain:
            inputs = [each and _everywhere(ctx, each, mask, done) for each in node.inputs]
            if node.op_type in ("Div", "Mod") and (divisor := inputs[1]) and ctx.dtype(divisor).is_integer():
                # The mask may be there to keep zeros out, and integer division by zero stops a program.
                inputs[1] = ctx.op.Where(_chosen(ctx, mask), divisor, 1)
            done[value] = ctx.write(node.op_type, inputs, node.attributes)[0]
            return done[value]
    if shape is not None:
        return _in_turn(ctx, value, mask)
    raise DeclinedError(f"'{value.name}' is not computed element by element from what the mask picks")


def _in_turn(ctx: LoweringContext, rows: ir.Value, mask: ir.Value) -> ir.Value:
    """Give each picked position the next row."""
    op = ctx.op
    before = op.CumSum(ctx.cast(ctx.reshape(ctx.cast(mask, DT.BOOL), [-1]), DT.INT32), 0, exclusive=1)
    last = ctx.cast(op.Sub(ctx.dims(rows, 0, 1), 1), DT.INT32)
    return op.Gather(rows, ctx.reshape(op.Min(before, last), ctx.dims(mask)))


def _assign(ctx: LoweringContext) -> Results:
    data, mask = ctx.input(0), _mask_of(ctx, ctx.input(1))
    if mask is None or ctx.attribute("reduction", "none") not in ("none", "add"):
        return None
    updates = _everywhere(ctx, ctx.input(2), mask, {})
    updates = ctx.op.Add(data, updates) if ctx.attribute("reduction") == "add" else updates
    return ctx.op.Where(_chosen(ctx, mask), updates, data)


def _claims(node: ir.Node, refused: Collection[str]) -> bool:
    """Claim a ScatterND if any NonZero is refused, as that may be the one that only reads with the mask."""
    if node.op_type != "ScatterND" or _non_zero(node.inputs[1]) is None or node.graph is None:
        return False
    return any(other.op_type == "NonZero" and other.name in refused for other in node.graph)


RULE = LoweringRule("masked_assignment", "a Where over the whole tensor", {"ScatterND": _assign}, _claims)
