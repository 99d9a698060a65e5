"""Replaces a Clip with two constant bounds by a Min, then a Max.

TensorRT can take Clip(0, 6) for a plain Relu when it fuses it with its neighbours. It does the same to a Max followed
by a Min, so the upper bound must come first.
"""

from __future__ import annotations

import onnx_ir as ir

from pipeline.graph.analysis.shape_analysis import ShapeAnalysis
from pipeline.graph.edit import Editor, constant, operand


def rewrite(model: ir.Model, analysis: ShapeAnalysis) -> bool:
    """Replaces each such Clip, and returns whether there was one."""
    editor, changed = Editor(model), False
    for node in [node for node in model.graph if node.op_type == "Clip" and not node.domain]:
        source, low, high = (operand(node, index) for index in range(3))
        least, most = constant(low), constant(high)
        if least is None or most is None or least.ndim or most.ndim or not least <= most:
            continue
        capped = editor.add("Min", [source, high], node)
        editor.replace(node.outputs[0], editor.add("Max", [capped, low], node, name=f"{node.name}/Max"))
        changed = True
    return changed
