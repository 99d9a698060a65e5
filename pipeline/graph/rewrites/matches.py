"""Finds which rewrites match a model, and which of its nodes each would change."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from pipeline.core.signature.shapes import Point
from pipeline.graph import rewrites
from pipeline.graph.analysis import static_shapes
from pipeline.graph.edit import SHAPE_OPS, subgraphs

_DESCRIBED = (ir.AttributeType.INT, ir.AttributeType.INTS, ir.AttributeType.STRING)


@dataclass(frozen=True)
class RewriteMatch:
    """Holds which rewrites matched, and what they change."""

    matched: tuple[str, ...]
    nodes: frozenset[str]  # those that it changes and that touch data, by name
    pattern: tuple[str, ...]  # the same without their names and weights, which is all that their speed rests on
    constants: frozenset[str]  # the nodes that it removes and that only compute constants or shapes


def find_matches(
    model: ir.Model, groups: Iterable[Sequence[str]], points: Sequence[Point], shape_tensors: frozenset[str]
) -> Iterator[RewriteMatch]:
    """Yields what each group of rewrites would change.

    The model stays as it is.
    """
    model = rewrites.upgraded(model)
    corners = [static_shapes.propagate(model, point, shape_tensors) for point in points]
    by_name = [{value.name: fact for value, fact in facts.items()} for facts in corners]
    before = _forms(model, corners[0])
    constants = frozenset(str(node.name) for node in model.graph).difference(before)
    for names in groups:
        copy = model.clone()  # following shapes takes far longer than copying what was found
        values = [
            *copy.graph.inputs,
            *copy.graph.initializers.values(),
            *(value for node in copy.graph for value in node.outputs),
        ]
        known = [{value: facts[value.name] for value in values if value.name in facts} for facts in by_name]
        copy, matched = rewrites.apply(copy, names, points, shape_tensors, known)
        after = _forms(copy, static_shapes.propagate(copy, points[0], shape_tensors)) if matched else before
        changed = {name: form for name, form in before.items() if after.get(name) != form}
        removed = constants.difference(node.name for node in copy.graph)
        yield RewriteMatch(tuple(matched), frozenset(changed), tuple(sorted(changed.values())), removed)


def _forms(model: ir.Model, facts: static_shapes.StaticTensors) -> dict[str, str]:
    """Returns what each node that touches data does, by its name."""
    data, forms = set(model.graph.inputs), {}
    for node in model.graph:
        if subgraphs(node) or (node.op_type not in SHAPE_OPS and data.intersection(node.inputs)):
            data.update(node.outputs)
            shapes = [facts[value].shape if value in facts else None for value in (*node.inputs, *node.outputs)]
            attributes = sorted((name, attr.value) for name, attr in node.attributes.items() if attr.type in _DESCRIBED)
            forms[str(node.name)] = f"{node.op_type} {attributes} {shapes}"
    return forms
