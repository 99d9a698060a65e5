"""Quantizes to int8 or fp8, with a symmetric Q/DQ pair on both operands of each convolution and matrix product.

Outputs and biases stay in floating point, which is the form that TensorRT fuses into low-precision kernels.
`placement` adds the pairs that keep tensors in 8 bits between those kernels.

TensorRT-RTX 1.4 gets a matrix product wrong if its weights have an fp16 scale for each channel. fp8 has range enough
for one scale. int8 has not, so a Mul scales the channels; fp32 scales would be right too, but are slower.
"""

from __future__ import annotations

from collections.abc import Container, Sequence

import numpy as np
import onnx_ir as ir

from pipeline.core.errors import InputError
from pipeline.graph.edit import DT, PRODUCT_OPS, Editor, all_nodes, attribute, constant, operand, prune, weights_of
from pipeline.graph.files.normalize import at_opset
from pipeline.graph.precision import placement, rounding, weight_only
from pipeline.graph.precision.calibrate import CalibrationResult
from pipeline.graph.precision.retype import retype
from pipeline.graph.precision.rounding import largest_by_channel, output_axis, scale_for

OPSET = 19  # the first with fp8, and with fp16 scales
_LARGEST_GAIN = 2.0**14  # well within fp16


def prepared(model: ir.Model) -> ir.Model:
    """Return the model in fp32, at an opset that will do, with each product's weights as direct constants."""
    retype(model, lambda node: DT.FLOAT)
    weight_only.unpack(model)
    editor = Editor(model)
    for node in list(model.graph):
        value = node.inputs[1] if node.op_type in PRODUCT_OPS else None
        if value is not None and value.producer() and (array := weights_of(value)) is not None:
            editor.replace(value, editor.constant(array, f"{value.name}_folded"))
    prune(model)
    return at_opset(model, OPSET, "quantizing")


def quantizable(model: ir.Model, precision: str, skip: Container[ir.Node]) -> list[ir.Node]:
    """List the main-graph products of an activation and constant weights, for which TensorRT has kernels."""

    def suits(node: ir.Node) -> bool:
        if node.op_type not in PRODUCT_OPS or node in skip:
            return False
        data, weights = node.inputs[:2]
        if data is None or data.is_initializer() or weights is None or weights.const_value is None:
            return False
        shape = weights.const_value.shape.numpy()
        grouped = attribute(node, "group", 1) != 1
        if (
            weights.dtype != DT.FLOAT
            or len(shape) < 2
            or (node.op_type == "ConvTranspose" and (grouped or precision == "fp8"))
        ):
            return False
        return precision == "int8" or (not grouped and all(size % 16 == 0 for size in shape[:2]))

    return [node for node in model.graph if suits(node)]


def activations(nodes: list[ir.Node]) -> list[str]:
    """List the tensors that must have a range."""
    return list(dict.fromkeys(str(node.inputs[0].name) for node in nodes if node.inputs[0]))


def worth_calibrating(model: ir.Model) -> list[str]:
    """List the tensors that may get a pair, in either precision and whichever nodes are skipped."""
    placed = placement.place(model.graph, quantizable(model, "int8", ()), "int8")
    return list(dict.fromkeys(str(value.name) for value in placed.edges.values()))


def _level_channels(editor: Editor, node: ir.Node) -> None:
    """Give a matrix product's output channels weights of one size, and put their differences into a Mul after it."""
    weights, product = node.inputs[1], node.outputs[0]
    array = constant(weights)
    assert weights is not None and array is not None
    axis = output_axis(node, array.ndim)
    largest = largest_by_channel(array, axis)
    if not largest.any():
        return
    # At the median the product stays about as large as it was, so it does not overflow.
    gains = scale_for(largest, max(float(np.median(largest[largest > 0])), float(largest.max()) / _LARGEST_GAIN))
    levelled = array / rounding.along(gains, axis, array.ndim)
    node.replace_input_with(1, editor.constant(levelled, f"{weights.name}_levelled"))
    result = editor.add("Mul", [product, editor.constant(gains, f"{weights.name}_gains")], product)
    restoring = result.producer()
    if (bias := operand(node, 2)) is not None:
        node.resize_inputs(2)
        if (beta := attribute(node, "beta", 1.0)) != 1:
            bias = editor.add("Mul", [bias, editor.constant(np.array(beta, np.float32), f"{node.name}_beta")], node)
        result = editor.add("Add", [result, bias], result)
    if not product.is_graph_output():  # ranges, and the search for a fault, find a tensor by its name
        product.name, result.name = result.name, product.name
    editor.replace(product, result, keep=restoring)


def add_pair(
    editor: Editor, value: ir.Value, scale: np.ndarray, stored: ir.DataType, user: ir.Node, **axis: int
) -> ir.Value:
    parameters = [
        editor.constant(scale, f"{value.name}_scale"),
        editor.constant(np.zeros(scale.shape, stored.numpy()), f"{value.name}_zero"),
    ]
    packed = editor.add("QuantizeLinear", [value, *parameters], user, dtype=stored, **axis)  # type: ignore[arg-type]
    name = f"{value.name}/DequantizeLinear"
    return editor.add("DequantizeLinear", [packed, *parameters], user, name=name, dtype=DT.FLOAT, **axis)


def quantize(
    model: ir.Model, nodes: list[ir.Node], precision: str, calibrated: CalibrationResult, wide: Container[ir.Node] = ()
) -> None:
    """Quantize these products, and what lies between them. Nodes in `wide` keep their inputs as they are."""
    editor, (stored, top) = Editor(model), rounding.FORMATS[precision]
    placed = placement.place(model.graph, nodes, precision, calibrated.ranges, wide)
    ranges, means = placed.ranges(calibrated.ranges), {}
    shared: dict[tuple[ir.Value, float], ir.Value] = {}
    for (node, index), value in placed.edges.items():
        if (value, size := ranges[node, index]) not in shared:
            shared[value, size] = add_pair(editor, value, scale_for(size, top), stored, node)
        node.replace_input_with(index, shared[value, size])
        means[node] = calibrated.means.get(str(value.name))
    for node in nodes:
        _quantize_weights(editor, node, precision, means[node])


def _quantize_weights(editor: Editor, node: ir.Node, precision: str, means: Sequence[float] | None) -> None:
    (stored, top), is_matrix = rounding.FORMATS[precision], node.op_type in ("MatMul", "Gemm")
    if precision == "int8" and is_matrix:
        _level_channels(editor, node)
    weights, array = node.inputs[1], constant(node.inputs[1])
    assert weights is not None and array is not None
    if is_matrix:
        node.replace_input_with(1, add_pair(editor, weights, scale_for(np.abs(array).max(), top), stored, node))
        return
    axis = output_axis(node, array.ndim)
    scale = scale_for(largest_by_channel(array, axis), top)
    node.replace_input_with(1, add_pair(editor, weights, scale, stored, node, axis=axis))
    bias = rounding.corrected_bias(node, rounding.rounded_weights(node, array, precision) - array, means)
    if bias is not None:
        node.resize_inputs(3)
        node.replace_input_with(2, editor.constant(bias, f"{node.name}_corrected_bias"))


def check_importable(model: ir.Model) -> None:
    """Refuse quantization that TensorRT cannot take, in words that its parser does not have."""
    problems = []
    for node in all_nodes(model.graph):
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            zero = constant(operand(node, 2))
            packed = node.outputs[0] if node.op_type == "QuantizeLinear" else node.inputs[0]
            if zero is not None and zero.astype(np.float32).any():
                problems.append(f"{node.op_type} '{node.name}' has a zero point other than 0")
            elif packed is not None and packed.dtype in (DT.UINT8, DT.INT32):
                problems.append(f"{node.op_type} '{node.name}' works on {packed.dtype.name.lower()}")
        elif node.op_type.startswith(("QLinear", "DynamicQuantize")) or node.op_type in (
            "ConvInteger",
            "MatMulInteger",
        ):
            problems.append(f"'{node.name}' is {node.op_type}, not a Q/DQ pair")
    if problems:
        more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise InputError(
            f"TensorRT cannot take this model's quantization: {'; '.join(problems[:5])}{more}.",
            "start from the float model with precision=int8 calibration.data=..., or quantize it again as symmetric "
            "signed int8 Q/DQ with zero points of 0 and float biases.",
        )
