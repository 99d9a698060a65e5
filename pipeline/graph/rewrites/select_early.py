"""Computes only the rows of a result that are used, as where a classifier uses one token.

The selection moves up through the products, normalizations and elementwise nodes that treat each row alone, which in a
transformer is all that follows the last attention.
"""

from __future__ import annotations

from collections import defaultdict

import numpy as np
import onnx_ir as ir

from pipeline.graph.analysis.shape_analysis import ShapeAnalysis
from pipeline.graph.edit import Editor, attribute
from pipeline.graph.forms.reader import ACTIVATIONS
from pipeline.graph.forms.writer import END, slice_after

_ELEMENTWISE = ACTIVATIONS | {"Add", "Sub", "Mul", "Div", "Pow", "Erf", "Sqrt", "Reciprocal", "Neg", "Cast", "Identity"}
# For each input that has the rows, by its index: the axis that they lie on, counted from the end.
Axes = dict[int, int]


def rewrite(model: ir.Model, analysis: ShapeAnalysis) -> bool:
    """Moves each such selection up, and returns whether there was one."""
    editor, changed = Editor(model), False
    for node in list(model.graph):
        if not (selection := _selection(node, analysis)):
            continue
        axis, rows = selection
        region = _region(node, axis, analysis)
        if any(member.op_type == "MatMul" for member in region):
            _move(editor, region, rows)
            source, index = node.inputs[:2]
            if node.op_type == "Gather":
                first = np.zeros(analysis.at_corners(index)[0].shape, np.int64)
                node.replace_input_with(1, editor.constant(first, "first"))
            elif source is not None:
                editor.replace(node.outputs[0], source)
            analysis.forget([member.outputs[0] for member in region])
            changed = True
    return changed


def _selection(node: ir.Node, analysis: ShapeAnalysis) -> tuple[int, slice] | None:
    selection = analysis.one_axis_slice(node)
    index = analysis.fixed(node.inputs[1]) if node.op_type == "Gather" else None
    if index is not None and index.size == 1:
        selection = attribute(node, "axis", 0), slice(index.item(), index.item() + 1 or END, 1)
    shape = analysis.shape(node.inputs[0]) if selection else None
    return (selection[0] % len(shape) - len(shape), selection[1]) if selection and shape else None


def _region(selector: ir.Node, axis: int, analysis: ShapeAnalysis) -> dict[ir.Node, Axes]:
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
        if len(node.outputs) == 1 and not node.domain and (axes := _input_axes(node, axis, analysis)):
            region[node] = axes
            pending += [(node.inputs[index], inner) for index, inner in axes.items()]
    return region


def _input_axes(node: ir.Node, axis: int, analysis: ShapeAnalysis) -> Axes | None:
    """Returns the axis of the rows in each input that has them, or None if the node mixes rows."""
    result, shapes = node.outputs[0], [analysis.shape(value) for value in node.inputs]
    if None in shapes or not (shape := analysis.shape(result)):
        return None
    if node.op_type == "Transpose" and (order := attribute(node, "perm")):
        return {0: order[axis] - len(shape)}
    if node.op_type == "MatMul":
        return {0: axis} if axis < -1 and len(shapes[1] or ()) == 2 else None
    if node.op_type == "LayerNormalization":
        if attribute(node, "axis", -1) % len(shape) - len(shape) <= axis:
            return None
    elif node.op_type == "ReduceMean":
        others = axis % len(shape) not in analysis.reduced_axes(node, len(shape))
        return {0: axis} if others and attribute(node, "keepdims", 1) else None
    elif node.op_type not in _ELEMENTWISE:
        return None
    axes = {index: axis for index, sizes in enumerate(shapes) if sizes and len(sizes) >= -axis and sizes[axis] != 1}
    whole = [value for index, value in enumerate(node.inputs) if value and index in axes]
    same = all(
        corner[value].shape[axis] == corner[result].shape[axis] for corner in analysis.corners for value in whole
    )
    return axes if same else None


def _move(editor: Editor, region: dict[ir.Node, Axes], rows: slice) -> None:
    """Selects the rows of each tensor that enters the region."""
    selected: dict[tuple[ir.Value, int], ir.Value] = {}
    for node, axes in region.items():
        node.outputs[0].shape = None
        for index, axis in axes.items():
            value = node.inputs[index]
            assert value is not None
            if value.producer() not in region:
                if (value, axis) not in selected:
                    selected[value, axis] = slice_after(editor, value, axis, (rows.start, rows.stop, rows.step))
                node.replace_input_with(index, selected[value, axis])
