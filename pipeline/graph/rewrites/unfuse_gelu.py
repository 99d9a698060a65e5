"""Gives an exact GELU a kernel of its own, by running it on its tensor in another shape.

Fused into the matrix product before it, the error function is computed by the few threads that write the product out,
while the tensor cores wait.
"""

from __future__ import annotations

import onnx_ir as ir

from pipeline.graph.analysis.shape_analysis import ShapeAnalysis
from pipeline.graph.edit import Editor, attribute, constant, only_consumer

_ARITHMETIC = frozenset({"Add", "Mul", "Div", "Erf", "Gelu"})


def rewrite(model: ir.Model, analysis: ShapeAnalysis) -> bool:
    """Separates each such GELU from its matrix product, and returns whether there was one."""
    editor, changed = Editor(model), False
    for product in [node for node in model.graph if node.op_type in ("MatMul", "Gemm")]:
        source = product.outputs[0]
        if (bias := only_consumer(source)) and bias.op_type == "Add":
            source = bias.outputs[0]
        shape, nodes = analysis.shape(source), _gelu(source)
        # With more axes, TensorRT keeps the two apart already.
        if not nodes or not shape or len(shape) > 3 or not (width := shape[-1]) or width % 2:
            continue
        halves = editor.add("Reshape", [source, editor.integers([-1, width // 2], "shape")], source)
        result = nodes[-1].outputs[0]
        for node in nodes:
            for index in (index for index, value in enumerate(node.inputs) if value is source):
                node.replace_input_with(index, halves)
        restored = editor.add(
            "Reshape", [result, editor.add("Shape", [source], source, dtype=ir.DataType.INT64)], result
        )
        editor.replace(result, restored, keep=restored.producer())
        for node in nodes:
            node.outputs[0].shape = None
        changed = True
    return changed


def _gelu(source: ir.Value) -> list[ir.Node]:
    """Returns the nodes of an elementwise function of this tensor alone, if it has an Erf and one result."""
    nodes: list[ir.Node] = []
    values = [source]
    for value in values:  # grows as it goes
        for node in value.consumers():
            ready = all(operand in values or _is_number(operand) for operand in node.inputs)
            if ready and node.op_type in _ARITHMETIC and not node.domain and node not in nodes:
                nodes.append(node)
                values.append(node.outputs[0])
    closed = all(set(value.consumers()) <= set(nodes) and not value.is_graph_output() for value in values[1:-1])
    exact = any(node.op_type in ("Erf", "Gelu") and attribute(node, "approximate", "none") == "none" for node in nodes)
    return nodes if closed and exact else []


def _is_number(value: ir.Value | None) -> bool:
    array = constant(value)
    return array is not None and array.size == 1 and array.ndim <= 1
