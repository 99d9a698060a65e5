"""Pads the constant weights of a MatMul or Gemm with zero columns to a multiple of 8, as a vocabulary of 50257 needs.

The padding flows through biases and activations into the next product, whose weights ignore it; anything else gets a
slice.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from pipeline.graph.analysis.shape_analysis import ShapeAnalysis
from pipeline.graph.edit import Editor, attribute, constant, is_float, operand, set_attribute, weights_of
from pipeline.graph.forms.padding import with_zeros
from pipeline.graph.forms.reader import ACTIVATIONS
from pipeline.graph.forms.writer import slice_after
from pipeline.graph.rewrites.fixed_forms import MULTIPLE, aligned


def _padded(array: np.ndarray, axis: int) -> np.ndarray:
    return with_zeros(array, axis, aligned(array.shape[axis]))


def _weights(node: ir.Node) -> np.ndarray | None:
    """Returns the weights as inputs by outputs, if the node is a product that can be padded."""
    if node.op_type not in ("MatMul", "Gemm") or node.domain or attribute(node, "transA"):
        return None
    weights, bias = weights_of(node.inputs[1]), operand(node, 2)
    if weights is None or weights.ndim != 2 or not is_float(node.inputs[1]) or (bias and constant(bias) is None):
        return None
    return weights.T if attribute(node, "transB") else weights


def rewrite(model: ir.Model, analysis: ShapeAnalysis) -> bool:
    """Pads each product that needs it, and returns whether there was one."""
    editor, changed = Editor(model), False
    wide: dict[ir.Value | None, tuple[ir.Value, int]] = {}  # a tensor's padded twin, and its true width

    def widened(value: ir.Value | None, width: int) -> ir.Value | None:
        if value is None or value in wide:
            return value and wide[value][0]
        array = constant(value)
        assert array is not None
        return editor.constant(_padded(array, -1), f"{value.name}_padded") if array.shape[-1:] == (width,) else value

    def follows(value: ir.Value | None, width: int) -> bool:
        array = constant(value)
        return wide[value][1] == width if value in wide else array is not None and array.shape[-1:] in _fits(width)

    for node in list(model.graph):
        twin = next((wide[value] for value in node.inputs if value in wide), None)
        if (weights := _weights(node)) is not None and (twin or weights.shape[1] % MULTIPLE):
            width, changed = weights.shape[1], True
            weights = _padded(_padded(weights, 0) if twin else weights, 1)
            inputs = [twin[0] if twin else node.inputs[0], editor.constant(weights, f"{node.name}_weights")]
            inputs += [widened(value, width) for value in node.inputs[2:]]
            if node.op_type == "Gemm":
                set_attribute(node, "transB", 0)
        elif twin and _is_elementwise(node) and all(follows(value, twin[1]) for value in node.inputs):
            width = twin[1]
            inputs = [widened(value, width) for value in node.inputs]
        else:
            continue
        for index, value in enumerate(inputs):
            node.replace_input_with(index, value)
        if width % MULTIPLE:
            result = node.outputs[0]
            narrow = slice_after(editor, result, -1, (0, width, 1))
            editor.replace(result, narrow, keep=narrow.producer())
            result.shape = None
            wide[narrow] = result, width
    return changed


def _is_elementwise(node: ir.Node) -> bool:
    return node.op_type in ACTIVATIONS | {"Add", "Mul", "Erf"} and not node.domain


def _fits(width: int) -> tuple[tuple[int, ...], ...]:
    """Returns the last dimensions of a constant that broadcasts against this width without widening it."""
    return (), (1,), (width,)
