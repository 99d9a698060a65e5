"""Replaces a sequence of known length by its separate tensors.

Every node that makes one becomes a SequenceConstruct. Whatever reads that takes its inputs instead, so it falls away.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence

import onnx_ir as ir

from pipeline.graph.edit import DT, made_by
from pipeline.graph.lowering.rule import DeclinedError, LoweringContext, LoweringRule, Results

MOST_ITEMS = 1024


def _items(value: ir.Value) -> list[ir.Value]:
    if (node := made_by(value, "SequenceConstruct", "SequenceEmpty")) is None:
        raise DeclinedError(f"the length of the sequence '{value.name}' is not known when the engine is built")
    return [tensor for tensor in node.inputs if tensor is not None]


def _sequence(ctx: LoweringContext, tensors: Sequence[ir.Value]) -> ir.Value:
    return ctx.op.SequenceConstruct(*tensors) if tensors else ctx.op.SequenceEmpty()


def _position(ctx: LoweringContext, index: int, length: int) -> int:
    """Return the position that an input gives, counted from the front. Without one, it is the last."""
    position = int(ctx.fixed(asked).item()) if (asked := ctx.optional(index)) else -1
    if not -length <= position < length:
        raise DeclinedError(f"it asks for item {position} of a sequence of {length}")
    return position % length


def _split(ctx: LoweringContext) -> Results:
    x, axis, split_input = ctx.input(0), ctx.attribute("axis", 0), ctx.optional(1)
    split = ctx.fixed(split_input) if split_input else None
    if split is not None and split.ndim:
        edges = [0, *itertools.accumulate(split.tolist())]
    else:
        size = ctx.size(x, axis)
        edges = [*range(0, size, 1 if split is None else split.item()), size]
    if len(edges) > MOST_ITEMS + 1:
        raise DeclinedError(f"it makes {len(edges) - 1} tensors, and the limit is {MOST_ITEMS}")
    sizes = [end - start for start, end in itertools.pairwise(edges)]
    tensors = ctx.write("Split", [x], {"axis": axis, "split": sizes}, len(sizes))
    if split is None and not ctx.attribute("keepdims", 1):
        tensors = [ctx.op.Squeeze(tensor, axes=[axis]) for tensor in tensors]
    return _sequence(ctx, tensors)


def _at(ctx: LoweringContext) -> Results:
    tensors = _items(ctx.input(0))
    if ctx.analysis.fixed(ctx.input(1)) is not None:
        return tensors[_position(ctx, 1, len(tensors))]
    if len({tuple(ctx.sizes(tensor)) for tensor in tensors}) > 1:
        raise DeclinedError("it picks among tensors of different shapes, at a position that is not constant")
    stacked = ctx.op.Concat(*(ctx.op.Unsqueeze(tensor, axes=[0]) for tensor in tensors), axis=0)
    return ctx.op.Gather(stacked, ctx.reshape(ctx.input(1), []))


def _insert(ctx: LoweringContext) -> Results:
    tensors, position = _items(ctx.input(0)), ctx.optional(2)
    tensors.insert(int(ctx.fixed(position).item()) if position else len(tensors), ctx.input(1))
    return _sequence(ctx, tensors)


def _erase(ctx: LoweringContext) -> Results:
    tensors = _items(ctx.input(0))
    del tensors[_position(ctx, 1, len(tensors))]
    return _sequence(ctx, tensors)


def _concat(ctx: LoweringContext) -> Results:
    tensors, axis = _items(ctx.input(0)), ctx.attribute("axis")
    if ctx.attribute("new_axis"):
        tensors = [ctx.op.Unsqueeze(tensor, axes=[axis]) for tensor in tensors]
    return ctx.op.Concat(*tensors, axis=axis)


def _map(ctx: LoweringContext) -> Results:
    length = len(_items(ctx.input(0)))
    inputs = [ctx.input(index) for index in range(len(ctx.node.inputs))]
    columns = [[value] * length if isinstance(value.type, ir.TensorType) else _items(value) for value in inputs]
    rows = [ctx.inline(ctx.attribute("body"), arguments) for arguments in zip(*columns, strict=True)]
    return [_sequence(ctx, [row[index] for row in rows]) for index in range(len(ctx.node.outputs))]


def _identity(ctx: LoweringContext) -> Results:
    return ctx.input(0) if made_by(ctx.input(0), "SequenceConstruct", "SequenceEmpty") else None


def _element(ctx: LoweringContext) -> Results:
    value = ctx.input(0)
    if maker := made_by(value, "Optional"):
        return maker.inputs[:1] or None
    return None if isinstance(value.type, ir.OptionalType) else value


def _has_element(ctx: LoweringContext) -> Results:
    value = ctx.optional(0)
    if maker := made_by(value, "Optional"):
        return ctx.constant(any(maker.inputs))
    return None if value and isinstance(value.type, ir.OptionalType) else ctx.constant(value is not None)


def _claims(node: ir.Node, refused: Collection[str]) -> bool:
    return node.op_type == "SplitToSequence" or any(
        made_by(value, "SequenceConstruct", "SequenceEmpty", "Optional") for value in node.inputs
    )


RULE = LoweringRule(
    "sequences",
    "the separate tensors",
    {
        "SplitToSequence": _split,
        "SequenceAt": _at,
        "SequenceInsert": _insert,
        "SequenceErase": _erase,
        "SequenceLength": lambda ctx: ctx.constant(len(_items(ctx.input(0))), DT.INT64),
        "ConcatFromSequence": _concat,
        "SequenceMap": _map,
        "Identity": _identity,
        "OptionalGetElement": _element,
        "OptionalHasElement": _has_element,
    },
    _claims,
)
