"""Adds to a simulation what a GPU's convolutions and matrix products lose inside their kernels.

Measured on TensorRT-RTX 1.4, an fp16 product keeps its running sum in fp16, and rounds it after every 16 terms. After
n such steps the error is sqrt((n + 1) / 2) times that of one rounding, which is 10 times for 3,072 terms. Depthwise
and transposed convolutions, and products of one row, sum in fp32. An fp32 product rounds its operands to TF32.
"""

from __future__ import annotations

import functools
import math

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import DT, MOVEMENT_OPS, PRODUCT_OPS, Editor, attribute, constant, operand
from pipeline.graph.precision.retype import own_type

_TERMS_PER_STEP = 16
_TF32_DROPPED_BITS = 13  # of fp32's 24


def sums_in_fp16(node: ir.Node) -> bool:
    """Says whether TensorRT may keep this node's running sums in fp16."""
    if node.domain or node.op_type not in ("Conv", "MatMul", "Gemm", "Einsum") or len(node.inputs) < 2:
        return False
    if _is_quantized(node) or _is_depthwise(node):
        return False
    # TensorRT drops the Casts around a lone fp32 matrix product.
    return own_type(node) == DT.FLOAT16 or (node.op_type == "MatMul" and _is_between_casts(node))


def add_summation_error(editor: Editor, node: ir.Node) -> None:
    """Adds an error of the size that summing in fp16 gives to the result of a node that now computes in fp32.

    Summing in steps would take as many products. Instead the error of rounding the sum once is magnified, which needs
    no random numbers.
    """
    result = node.outputs[0]
    gain = _convolution_gain(editor, node) if node.op_type == "Conv" else _matrix_gain(editor, node)
    if gain is None:
        return
    readers = list(result.uses())
    # The bias is added last, so the error follows the size of the sum without it. A sum with no bias is scaled a
    # little, or this error would be the very one that rounding the result makes.
    bias = _bias(node)
    op, number = ("Sub", bias) if bias is not None and bias.any() else ("Mul", np.array(0.99, np.float32))
    total = editor.add(op, [result, editor.constant(number, "offset")], result)
    rounded = editor.cast(editor.cast(total, DT.FLOAT16), DT.FLOAT)
    error = editor.add("Sub", [rounded, total], rounded)
    error = editor.add("Mul", [error, gain], error)
    noisy = editor.add("Add", [result, error], error)
    for reader, index in readers:
        reader.replace_input_with(index, noisy)
    if result.is_graph_output():
        editor.take_output(result, noisy)


def _convolution_gain(editor: Editor, node: ir.Node) -> ir.Value | None:
    """Gives the factor on one rounding's error. Each place in the kernel takes steps of its own."""
    if (shape := _weight_shape(node)) is None:
        return None
    steps = math.ceil(shape[1] / _TERMS_PER_STEP) * math.prod(shape[2:])
    return editor.constant(np.array(math.sqrt((steps - 1) / 2), np.float32), "gain") if steps > 1 else None


def _matrix_gain(editor: Editor, node: ir.Node) -> ir.Value | None:
    """Gives the factor on one rounding's error, from the shapes at run time."""
    if not (axes := _summed_axes(node)):
        return None

    def compute(op: str, *operands: ir.Value | float | None) -> ir.Value:
        values = [
            editor.constant(np.array(term, np.float32), "number") if isinstance(term, float) else term
            for term in operands
        ]
        return editor.add(op, values, node, dtype=DT.FLOAT)

    shape = editor.cast(editor.add("Shape", [node.inputs[0]], node, dtype=DT.INT64), DT.FLOAT)
    lengths = compute("Gather", shape, editor.integers(axes, "axes"))
    terms, elements = (editor.add("ReduceProd", [sizes], node, keepdims=0) for sizes in (lengths, shape))
    later_steps = compute("Relu", compute("Sub", compute("Ceil", compute("Div", terms, float(_TERMS_PER_STEP))), 1.0))
    has_rows = compute("Min", compute("Sub", elements, terms), 1.0)  # 0 for one row, and below for none
    return compute("Sqrt", compute("Mul", compute("Div", later_steps, 2.0), compute("Relu", has_rows)))


def _summed_axes(node: ir.Node) -> list[int]:
    """Lists the axes of the first operand that the product sums over."""
    if node.op_type != "Einsum":
        return [0 if attribute(node, "transA") else -1]
    operands, arrow, kept = attribute(node, "equation").replace(" ", "").partition("->")
    first, _, others = operands.partition(",")
    before, _, after = first.partition("...")
    labels = [*enumerate(before), *enumerate(after, -len(after))]
    return [axis for axis, label in labels if label in others and not (arrow and label in kept)]


def _bias(node: ir.Node) -> np.ndarray | None:
    """Gives a constant bias in the shape in which it is added to the result."""
    bias = constant(operand(node, 2)) if node.op_type in ("Conv", "Gemm") else None
    if bias is None:
        return None
    if node.op_type == "Gemm":
        return np.asarray(bias.astype(np.float32) * np.float32(attribute(node, "beta", 1.0)))
    return bias.astype(np.float32).reshape(-1, *(1 for _ in (_weight_shape(node) or ())[2:]))


def runs_in_tf32(node: ir.Node) -> bool:
    """Says whether TensorRT may round this node's operands to TF32, which has only the 11 bits of fp16."""
    if (
        node.domain
        or node.op_type not in PRODUCT_OPS | {"Einsum"}
        or own_type(node) != DT.FLOAT
        or len(node.inputs) < 2
    ):
        return False
    return not _is_quantized(node) and not _is_depthwise(node)


def round_operands_to_tf32(editor: Editor, node: ir.Node) -> None:
    """Makes an fp32 product read its two operands with TF32's digits."""
    for index, value in enumerate(node.inputs[:2]):
        assert value is not None
        if (tensor := value.const_value) is not None:
            lazy = ir.LazyTensor(functools.partial(_tf32_tensor, tensor), DT.FLOAT, ir.Shape(tensor.shape.numpy()))
            node.replace_input_with(index, editor.constant(lazy, f"{value.name}_tf32"))
        else:
            node.replace_input_with(index, _add_tf32_rounding(editor, value, node))


def _tf32_tensor(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    fraction, exponent = np.frexp(tensor.numpy().astype(np.float32, copy=False))
    bits = 24 - _TF32_DROPPED_BITS
    return ir.tensor(np.asarray(np.ldexp(np.rint(np.ldexp(fraction, bits)), exponent - bits), np.float32))


def _add_tf32_rounding(editor: Editor, value: ir.Value, reader: ir.Node) -> ir.Value:
    """Rounds by Veltkamp's splitting, as ONNX has no such type. That gives NaN near infinity, so those values stay."""
    factor = editor.constant(np.array(2**_TF32_DROPPED_BITS + 1, np.float32), "tf32_split")
    scaled = editor.add("Mul", [value, factor], reader)
    rounded = editor.add("Sub", [scaled, editor.add("Sub", [scaled, value], reader)], reader)
    return editor.add(
        "Where", [editor.add("IsNaN", [rounded], reader, dtype=DT.BOOL), value, rounded], reader, dtype=DT.FLOAT
    )


def _is_quantized(node: ir.Node) -> bool:
    return all(
        (source := _source(value)) is not None and source.op_type == "DequantizeLinear" for value in node.inputs[:2]
    )


def _source(value: ir.Value | None) -> ir.Node | None:
    """Finds the node that computed a value, before any that only moved it."""
    node = value.producer() if value else None
    while node is not None and node.op_type in MOVEMENT_OPS and node.inputs[0] is not None:
        node = node.inputs[0].producer()
    return node


def _is_between_casts(node: ir.Node) -> bool:
    sources = [value.producer() if value else None for value in node.inputs]
    casts = [*(source for source in sources if source), *node.outputs[0].consumers()]
    return (
        None not in sources
        and not node.outputs[0].is_graph_output()
        and all(cast.op_type == "Cast" for cast in casts)
        and all(DT.FLOAT16 in {value.dtype for value in (*cast.inputs, *cast.outputs) if value} for cast in casts)
    )


def _weight_shape(node: ir.Node) -> tuple[int, ...] | None:
    """Gives the shape of constant weights, also behind a Cast or a DequantizeLinear."""
    weights = node.inputs[1]
    while weights is not None and weights.const_value is None:
        source = weights.producer()
        weights = source.inputs[0] if source and source.op_type in ("Cast", "DequantizeLinear") else None
    return None if weights is None or weights.const_value is None else tuple(weights.const_value.shape.numpy())


def _is_depthwise(node: ir.Node) -> bool:
    return attribute(node, "group", 1) > 1 and (shape := _weight_shape(node)) is not None and shape[1] == 1
