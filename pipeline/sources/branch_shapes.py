"""Finds an If that computed data decides, and whose branches give different shapes. Importing this loads onnx."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import onnx_ir as ir

from pipeline.core.signature.info import Shape
from pipeline.core.signature.shapes import Point
from pipeline.graph.analysis import control_flow, static_shapes
from pipeline.graph.edit import SHAPE_OPS, all_nodes, attribute, subgraphs


def first_unequal(
    model: ir.Model, points: Sequence[Point], shape_tensors: frozenset[str], switches: Collection[str]
) -> tuple[str, str, Shape, Shape] | None:
    """Returns the names of such an If and of its output, with that output's shape in the then and in the else branch.

    An If that only shapes and the inputs in `switches` decide is left out. Shapes are worked out and not observed,
    since no sample may reach the second branch.
    """
    not_data = {value for value in model.graph.inputs if value.name in shape_tensors or value.name in switches}
    ifs = [node for node in all_nodes(model.graph) if node.op_type == "If" and _reads_data(node.inputs[0], not_data)]
    for point in points if ifs else ():
        facts = static_shapes.propagate(model, point, shape_tensors)
        # This adds the shapes inside the branches that may run at this point.
        reached = {node for node, _ in control_flow.node_run_counts(model.graph, facts, model.opset_imports)}
        for node in filter(reached.__contains__, ifs):
            branches = (attribute(node, name).outputs for name in ("then_branch", "else_branch"))
            for output, *results in zip(node.outputs, *branches, strict=True):
                then_shape, else_shape = (_shape(result, facts) for result in results)
                if then_shape is not None and else_shape is not None and then_shape != else_shape:
                    return str(node.name), str(output.name), then_shape, else_shape
    return None


def _shape(value: ir.Value, facts: static_shapes.StaticTensors) -> Shape | None:
    if value in facts:
        return facts[value].shape
    return tuple(value.const_value.shape.numpy()) if value.const_value is not None else None


def _reads_data(condition: ir.Value | None, not_data: Collection[ir.Value]) -> bool:
    """Tells whether a value depends on the contents of an input, or on what a loop carries."""
    pending, seen = [condition], set(not_data)
    while pending:
        if (value := pending.pop()) is None or value in seen or value.const_value is not None:
            continue
        seen.add(value)
        if (producer := value.producer()) is None or producer.op_type.startswith(("Random", "Bernoulli")):
            return True
        if producer.op_type not in SHAPE_OPS:
            pending.extend(producer.inputs)
            pending.extend(output for body in subgraphs(producer) for output in body.outputs)
    return False
