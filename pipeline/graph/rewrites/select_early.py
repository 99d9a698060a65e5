"""Computes only the rows of a result that are used, as where a classifier uses one token.

The selection moves up through the products, normalizations and elementwise nodes that treat each row alone, which in a
transformer is all that follows the last attention.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from pipeline.graph.analysis.static_shapes import StaticTensors
from pipeline.graph.edit import Editor, attribute
from pipeline.graph.rewrites import fixed_shapes
from pipeline.graph.rewrites.conv import ACTIVATIONS, END, add_window

_ELEMENTWISE = ACTIVATIONS | {"Add", "Sub", "Mul", "Div", "Pow", "Erf", "Sqrt", "Reciprocal", "Neg", "Cast", "Identity"}
# For each input that has the rows, by its index: the axis that they lie on, counted from the end.
Axes = dict[int, int]


def rewrite(model: ir.Model, corners: Sequence[StaticTensors]) -> bool:
    """Moves each such selection up, and returns whether there was one."""
    editor, changed = Editor(model), False
    for node in list(model.graph):
        if not (selection := _selection(node, corners)):
            continue
        axis, rows = selection
        region = _region(node, axis, corners)
        if any(member.op_type == "MatMul" for member in region):
            _move(editor, node, region, rows, corners[0])
            # The facts about what was narrowed no longer hold.
            narrowed = {member.outputs[0] for member in region}
            corners = [{value: fact for value, fact in facts.items() if value not in narrowed} for facts in corners]
            changed = True
    return changed


def _selection(node: ir.Node, corners: Sequence[StaticTensors]) -> tuple[int, slice] | None:
    selection = fixed_shapes.one_axis_slice(node, corners)
    index = fixed_shapes.data(node.inputs[1], corners) if node.op_type == "Gather" else None
    if index is not None and index.size == 1:
        selection = attribute(node, "axis", 0), slice(index.item(), index.item() + 1 or END, 1)
    shape = fixed_shapes.shape(node.inputs[0], corners) if selection else None
    return (selection[0] % len(shape) - len(shape), selection[1]) if selection and shape else None


def _region(selector: ir.Node, axis: int, corners: Sequence[StaticTensors]) -> dict[ir.Node, Axes]:
    """Returns the nodes of whose results nothing but the selected rows is used."""
    region: dict[ir.Node, Axes] = {}
    asked: dict[ir.Value, list[int]] = defaultdict(list)
    pending = [(selector.inputs[0], axis)]
    while pending:
        value, axis = pending.pop()
        assert value is not None
        asked[value].append(axis)
        node = value.producer()
        if node is None or value.is_graph_output() or asked[value] != [axis] * len(value.uses()):
            continue
        if len(node.outputs) == 1 and not node.domain and (axes := _input_axes(node, axis, corners)):
            region[node] = axes
            pending += [(node.inputs[index], inner) for index, inner in axes.items()]
    return region


def _input_axes(node: ir.Node, axis: int, corners: Sequence[StaticTensors]) -> Axes | None:
    """Returns the axis of the rows in each input that has them, or None if the node mixes rows."""
    result, shapes = node.outputs[0], [fixed_shapes.shape(value, corners) for value in node.inputs]
    if None in shapes or not (shape := fixed_shapes.shape(result, corners)):
        return None
    if node.op_type == "Transpose" and (order := attribute(node, "perm")):
        return {0: order[axis] - len(shape)}
    if node.op_type == "MatMul":
        return {0: axis} if axis < -1 and len(shapes[1] or ()) == 2 else None
    if node.op_type == "LayerNormalization":
        if attribute(node, "axis", -1) % len(shape) - len(shape) <= axis:
            return None
    elif node.op_type == "ReduceMean":
        others = axis % len(shape) not in fixed_shapes.reduced_axes(node, len(shape), corners)
        return {0: axis} if others and attribute(node, "keepdims", 1) else None
    elif node.op_type not in _ELEMENTWISE:
        return None
    axes = {index: axis for index, sizes in enumerate(shapes) if sizes and len(sizes) >= -axis and sizes[axis] != 1}
    whole = [value for index, value in enumerate(node.inputs) if value and index in axes]
    same = all(facts[value].shape[axis] == facts[result].shape[axis] for facts in corners for value in whole)
    return axes if same else None


def _move(editor: Editor, selector: ir.Node, region: dict[ir.Node, Axes], rows: slice, facts: StaticTensors) -> None:
    selected: dict[tuple[ir.Value, int], ir.Value] = {}
    for node, axes in region.items():
        node.outputs[0].shape = None
        for index, axis in axes.items():
            value = node.inputs[index]
            assert value is not None
            if value.producer() not in region:
                if (value, axis) not in selected:
                    selected[value, axis] = add_window(editor, value, value, {axis: (rows.start, rows.stop, rows.step)})
                node.replace_input_with(index, selected[value, axis])
    source, first = selector.inputs[:2]
    assert source is not None and first is not None
    if selector.op_type == "Gather":
        selector.replace_input_with(1, editor.constant(np.zeros(facts[first].shape, np.int64), "first"))
    else:
        editor.replace(selector.outputs[0], source)
