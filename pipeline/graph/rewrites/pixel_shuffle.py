"""Replaces the Reshape, Transpose and Reshape that exporters write for a pixel shuffle by one DepthToSpace."""

from __future__ import annotations

import onnx_ir as ir

from pipeline.graph.analysis.shape_analysis import ShapeAnalysis
from pipeline.graph.analysis.static_shapes import StaticTensors
from pipeline.graph.edit import Editor, attribute, only_consumer

# The mode, and where the block's height is among the six axes.
_FORMS = {(0, 1, 4, 2, 5, 3): ("CRD", 2), (0, 3, 4, 1, 5, 2): ("DCR", 1)}


def _block(corner: StaticTensors, values: list[ir.Value], axis: int) -> int | None:
    if not all(value in corner for value in values):
        return None
    source, split, result = (corner[value].shape for value in values)
    if len(source) != 4 or split[axis] != split[axis + 1] or (split[0], *split[4:]) != (source[0], *source[2:]):
        return None
    block = split[axis]
    return block if result == (source[0], source[1] // block**2, source[2] * block, source[3] * block) else None


def rewrite(model: ir.Model, analysis: ShapeAnalysis) -> bool:
    """Replaces each pixel shuffle, and returns whether there was one."""
    editor, changed = Editor(model), False
    for first in list(model.graph):
        middle = only_consumer(first.outputs[0]) if first.op_type == "Reshape" else None
        form = _FORMS.get(tuple(attribute(middle, "perm", []))) if middle and middle.op_type == "Transpose" else None
        last = only_consumer(middle.outputs[0]) if middle and form else None
        if form and last and last.op_type == "Reshape" and (source := first.inputs[0]):
            blocks = {
                _block(corner, [source, first.outputs[0], last.outputs[0]], form[1]) for corner in analysis.corners
            }
            if len(blocks) == 1 and (block := blocks.pop()):
                editor.replace(
                    last.outputs[0], editor.add("DepthToSpace", [source], last, blocksize=block, mode=form[0])
                )
                changed = True
    return changed
