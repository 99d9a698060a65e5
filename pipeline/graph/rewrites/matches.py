"""Finds which rewrites match a model, and which of its nodes each would change."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from pipeline.core.signature.shapes import Point
from pipeline.graph import rewrites
from pipeline.graph.analysis import static_shapes
from pipeline.graph.analysis.shape_analysis import ShapeAnalysis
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
    analysis = ShapeAnalysis.of_main_graph(model, points, shape_tensors)
    before = _forms(model, analysis.corners[0])
    constants = frozenset(str(node.name) for node in model.graph).difference(before)
    for names in groups:
        copy = model.clone()
        copy, matched = rewrites.apply(copy, names, points, shape_tensors, analysis.for_clone(copy))
        after = _forms(copy, static_shapes.propagate(copy, points[0], shape_tensors)) if matched else before
        changed = {name: form for name, form in before.items() if after.get(name) != form}
        removed = constants.difference(node.name for node in copy.graph)
        yield RewriteMatch(tuple(matched), frozenset(changed), tuple(sorted(changed.values())), removed)


def _forms(model: ir.Model, tensors: static_shapes.StaticTensors) -> dict[str, str]:
    """Returns what each node that touches data does, by its name."""
    data, forms = set(model.graph.inputs), {}
    for node in model.graph:
        if subgraphs(node) or (node.op_type not in SHAPE_OPS and data.intersection(node.inputs)):
            data.update(node.outputs)
            shapes = [tensors[value].shape if value in tensors else None for value in (*node.inputs, *node.outputs)]
            attributes = sorted((name, attr.value) for name, attr in node.attributes.items() if attr.type in _DESCRIBED)
            forms[str(node.name)] = f"{node.op_type} {attributes} {shapes}"
    return forms
