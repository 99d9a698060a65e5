"""Replaces two Transposes that have only activations between them by one, or by none."""

from __future__ import annotations

import onnx_ir as ir

from pipeline.graph.analysis.shape_analysis import ShapeAnalysis
from pipeline.graph.edit import Editor, attribute, only_consumer
from pipeline.graph.forms.reader import ACTIVATIONS


def rewrite(model: ir.Model, analysis: ShapeAnalysis) -> bool:
    """Merges each such pair, and returns whether there was one."""
    editor, changed = Editor(model), False
    for last in list(model.graph):
        if last.op_type != "Transpose" or not last.inputs[0]:
            continue
        between: list[ir.Node] = []
        first = last.inputs[0].producer()
        while first and first.op_type in ACTIVATIONS and only_consumer(first.outputs[0]) and first.inputs[0]:
            between.insert(0, first)
            first = first.inputs[0].producer()
        if not first or first.op_type != "Transpose" or not (value := first.inputs[0]):
            continue
        inner, outer = attribute(first, "perm"), attribute(last, "perm")
        if inner and outer:
            for node in between:
                value = editor.repeat(node, [value], last)
            order = [inner[axis] for axis in outer]
            editor.replace(
                last.outputs[0], value if order == sorted(order) else editor.add("Transpose", [value], last, perm=order)
            )
            changed = True
    return changed
