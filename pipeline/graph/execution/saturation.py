"""Keeps onnxruntime's integer products exact on every CPU.

On x86 without VNNI, its uint8 by int8 kernels add pairs of products in 16 bits, which saturates. Adding 128 to the
weights and to their zero point changes no result, and picks the uint8 by uint8 kernels, which do not. onnxruntime's own
switch for this misses weights that are not constants, and breaks int8 by int8.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import DT, Editor, all_nodes, constant, operand, prune
from pipeline.graph.files.normalize import normalize

# Which inputs are the weights and their zero point.
_SLOTS = {
    "MatMulInteger": (1, 3),
    "QLinearMatMul": (3, 5),
    "QLinearConv": (3, 5),
    "QGemm": (3, 5),
    "MatMulIntegerToFloat": (1, 5),
    "DynamicQuantizeMatMul": (1, 3),
}


def possible(model: ir.Model) -> bool:
    """Says whether the model has an integer product that can saturate."""
    return any(node.op_type in _SLOTS for node in all_nodes(model.graph))


def avoided(model: ir.Model) -> ir.Model:
    """Returns an equal model whose products cannot saturate, and leaves this one as it is."""
    if not possible(model):
        return model
    editor = Editor(model := normalize(model.clone()))
    for node in [node for node in all_nodes(model.graph) if node.op_type in _SLOTS]:
        slots = _SLOTS[node.op_type]
        data, weights = operand(node, 0), operand(node, slots[0])
        if data and weights and weights.dtype == DT.INT8 and data.dtype != DT.INT8:
            node.resize_inputs(max(len(node.inputs), slots[1] + 1))
            for slot in slots:
                node.replace_input_with(slot, _unsigned(editor, node.inputs[slot], node))
    prune(model)
    return model


def _unsigned(editor: Editor, value: ir.Value | None, reader: ir.Node) -> ir.Value:
    array = constant(value) if value else np.zeros((), np.int8)
    if array is not None:
        return editor.constant(array.view(np.uint8) ^ np.uint8(128), f"{reader.name}/unsigned")
    wide = editor.add("Cast", [value], reader, dtype=DT.INT32, to=int(DT.INT32))
    shifted = editor.add("Add", [wide, editor.constant(np.array(128, np.int32), f"{reader.name}/shift")], reader)
    return editor.add("Cast", [shifted], reader, dtype=DT.UINT8, to=int(DT.UINT8))
