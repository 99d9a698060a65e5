"""Computes once what never changes: arithmetic on constants, and on shapes where the profiles allow only one."""

from __future__ import annotations

import onnx_ir as ir

from pipeline.graph.analysis import static_shapes
from pipeline.graph.analysis.shape_analysis import ShapeAnalysis
from pipeline.graph.edit import Editor

_MOST_NEW_ELEMENTS = 1 << 18  # enough for an attention mask, which TensorRT otherwise builds anew on every run


def rewrite(model: ir.Model, analysis: ShapeAnalysis) -> bool:
    """Replaces each result that never changes by a constant, and returns whether there was one."""
    editor, tensors, changed = Editor(model), analysis.corners[0], False
    for node in list(model.graph):
        if any(value.is_graph_output() or value not in tensors for value in node.outputs):
            continue
        inputs = {str(value.name): value.const_value for value in node.inputs if value is not None}
        computed = [tensors[value].value for value in node.outputs]
        if len(analysis.corners) == 1 and all(result is not None for result in computed):
            results = computed
        elif all(tensor is not None for tensor in inputs.values()):
            arrays = {name: tensor.numpy() for name, tensor in inputs.items() if tensor is not None}
            grows = sum(tensors[value].size for value in node.outputs) > _MOST_NEW_ELEMENTS + sum(
                array.size for array in arrays.values()
            )
            results = [] if grows else list(static_shapes.evaluate(node, arrays, model.opset_imports))
        else:
            continue
        for value, data in zip(node.outputs, results, strict=False):
            assert data is not None
            editor.replace(value, editor.constant(data.astype(tensors[value].dtype.numpy()), f"{value.name}_folded"))
            changed = True
    return changed
