"""Replaces a sequence of known length by its separate tensors.

Every node that makes one becomes a SequenceConstruct. Whatever reads that takes its inputs instead, so it falls away.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence

import onnx_ir as ir

from pipeline.graph.edit import DT
from pipeline.graph.lowering.context import DeclinedError, LoweringContext, Results
from pipeline.graph.lowering.rule import LoweringRule, made_by

MOST_ITEMS = 1024


def _items(value: ir.Value) -> list[ir.Value]:
    if (node := made_by(value, "SequenceConstruct", "SequenceEmpty")) is None:
        raise DeclinedError(f"the length of the sequence '{value.name}' is not known when the engine is built")
    return [tensor for tensor in node.inputs if tensor is not None]


def _sequence(site: LoweringContext, tensors: Sequence[ir.Value]) -> ir.Value:
    return site.op.SequenceConstruct(*tensors) if tensors else site.op.SequenceEmpty()


def _position(site: LoweringContext, index: int, length: int) -> int:
    """Return the position that an input gives, counted from the front. Without one, it is the last."""
    position = int(site.fixed(asked).item()) if (asked := site.optional(index)) else -1
    if not -length <= position < length:
        raise DeclinedError(f"it asks for item {position} of a sequence of {length}")
    return position % length


def _split(site: LoweringContext) -> Results:
    x, axis, split_input = site.input(0), site.attribute("axis", 0), site.optional(1)
    split = site.fixed(split_input) if split_input else None
    if split is not None and split.ndim:
        edges = [0, *itertools.accumulate(split.tolist())]
    else:
        size = site.size(x, axis)
        edges = [*range(0, size, 1 if split is None else split.item()), size]
    if len(edges) > MOST_ITEMS + 1:
        raise DeclinedError(f"it makes {len(edges) - 1} tensors, and the limit is {MOST_ITEMS}")
    sizes = [end - start for start, end in itertools.pairwise(edges)]
    tensors = site.write("Split", [x], {"axis": axis, "split": sizes}, len(sizes))
    if split is None and not site.attribute("keepdims", 1):
        tensors = [site.op.Squeeze(tensor, axes=[axis]) for tensor in tensors]
    return _sequence(site, tensors)


def _at(site: LoweringContext) -> Results:
    tensors = _items(site.input(0))
    if site.known.fixed(site.input(1)) is not None:
        return tensors[_position(site, 1, len(tensors))]
    if len({tuple(site.sizes(tensor)) for tensor in tensors}) > 1:
        raise DeclinedError("it picks among tensors of different shapes, at a position that is not constant")
    stacked = site.op.Concat(*(site.op.Unsqueeze(tensor, axes=[0]) for tensor in tensors), axis=0)
    return site.op.Gather(stacked, site.reshape(site.input(1), []))


def _insert(site: LoweringContext) -> Results:
    tensors, position = _items(site.input(0)), site.optional(2)
    tensors.insert(int(site.fixed(position).item()) if position else len(tensors), site.input(1))
    return _sequence(site, tensors)


def _erase(site: LoweringContext) -> Results:
    tensors = _items(site.input(0))
    del tensors[_position(site, 1, len(tensors))]
    return _sequence(site, tensors)


def _concat(site: LoweringContext) -> Results:
    tensors, axis = _items(site.input(0)), site.attribute("axis")
    if site.attribute("new_axis"):
        tensors = [site.op.Unsqueeze(tensor, axes=[axis]) for tensor in tensors]
    return site.op.Concat(*tensors, axis=axis)


def _map(site: LoweringContext) -> Results:
    length = len(_items(site.input(0)))
    inputs = [site.input(index) for index in range(len(site.node.inputs))]
    columns = [[value] * length if isinstance(value.type, ir.TensorType) else _items(value) for value in inputs]
    rows = [site.inline(site.attribute("body"), arguments) for arguments in zip(*columns, strict=True)]
    return [_sequence(site, [row[index] for row in rows]) for index in range(len(site.node.outputs))]


def _identity(site: LoweringContext) -> Results:
    return site.input(0) if made_by(site.input(0), "SequenceConstruct", "SequenceEmpty") else None


def _element(site: LoweringContext) -> Results:
    value = site.input(0)
    if maker := made_by(value, "Optional"):
        return maker.inputs[:1] or None
    return None if isinstance(value.type, ir.OptionalType) else value


def _has_element(site: LoweringContext) -> Results:
    value = site.optional(0)
    if maker := made_by(value, "Optional"):
        return site.constant(any(maker.inputs))
    return None if value and isinstance(value.type, ir.OptionalType) else site.constant(value is not None)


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
        "SequenceLength": lambda site: site.constant(len(_items(site.input(0))), DT.INT64),
        "ConcatFromSequence": _concat,
        "SequenceMap": _map,
        "Identity": _identity,
        "OptionalGetElement": _element,
        "OptionalHasElement": _has_element,
    },
    _claims,
)
