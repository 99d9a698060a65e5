"""Rewrites PyTorch's exported attention in the textbook form: product, one factor, mask, softmax and product.

PyTorch scales the queries and the keys apart, which with a mask costs TensorRT two more kernels a layer. It also turns
the softmax's NaNs into zeros, for which TensorRT picks another fused kernel. Only a mask of -inf can make those NaNs.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from pipeline.graph.analysis.shape_analysis import ShapeAnalysis
from pipeline.graph.edit import DT, Editor, constant, made_by, only_consumer


def rewrite(model: ir.Model, analysis: ShapeAnalysis) -> bool:
    """Simplifies each attention in fp32, and returns whether any changed."""
    editor, changed = Editor(model), False
    for softmax in [node for node in model.graph if node.op_type == "Softmax"]:
        masked = made_by(softmax.inputs[0], "Add")
        scores, mask = masked.inputs if masked else (softmax.inputs[0], None)
        if not (product := made_by(scores, "MatMul")):
            scores, mask = mask, scores
            product = made_by(scores, "MatMul")
        # In a narrower type, a finite mask and a score can add up to -inf, and a product can overflow unscaled.
        if product and product.outputs[0].dtype == DT.FLOAT:
            changed |= _scale_once(editor, product, analysis)
            changed |= (mask is None or _is_finite(mask)) and _drop_guard(editor, softmax.outputs[0])
    return changed


def _scaled(value: ir.Value | None, analysis: ShapeAnalysis) -> tuple[ir.Value, float] | None:
    """Returns the tensor and the number that this is the product of."""
    if value and only_consumer(value) and (node := made_by(value, "Mul")):
        for tensor, other in (node.inputs, node.inputs[::-1]):
            number = analysis.fixed(other)
            if tensor and number is not None and number.size == 1 and number.ndim <= 1:
                return tensor, float(number.item())
    return None


def _scale_once(editor: Editor, product: ir.Node, analysis: ShapeAnalysis) -> bool:
    queries, keys = (_scaled(value, analysis) for value in product.inputs)
    if not (queries and keys):
        return False
    factor = editor.constant(np.array(queries[1] * keys[1], np.float32), f"{product.name}/factor")
    unscaled = editor.repeat(product, [queries[0], keys[0]], product)
    editor.replace(product.outputs[0], editor.add("Mul", [unscaled, factor], product))
    return True


def _is_finite(mask: ir.Value) -> bool:
    choice = made_by(mask, "Where")
    arrays = map(constant, choice.inputs[1:] if choice else [mask])
    return all(array is not None and np.isfinite(array).all() for array in arrays)


def _drop_guard(editor: Editor, weights: ir.Value) -> bool:
    guards = [
        node
        for node in weights.consumers()
        if node.op_type == "Where"
        and node.inputs[2] is weights
        and (test := made_by(node.inputs[0], "IsNaN"))
        and test.inputs[0] is weights
        and (filler := constant(node.inputs[1])) is not None
        and filler.size == 1
        and filler.ndim <= 1
    ]
    for guard in guards:
        editor.replace(guard.outputs[0], weights)
    return bool(guards)
