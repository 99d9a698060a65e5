"""Recognizes the nodes that TensorRT is known to compute wrongly. No pattern needs the sizes of a profile."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import DT, PRODUCT_OPS, attribute, constant, operand

_CONVOLUTIONS = ("Conv", "ConvTranspose")
_FP8 = (DT.FLOAT8E4M3FN, DT.FLOAT8E4M3FNUZ, DT.FLOAT8E5M2, DT.FLOAT8E5M2FNUZ)


def _is(node: ir.Node | None, *ops: str) -> bool:
    return node is not None and not node.domain and node.op_type in ops


def _producer(value: ir.Value | None, *ops: str) -> ir.Node | None:
    node = value.producer() if value is not None else None
    return node if _is(node, *ops) else None


def is_attention_with_lengths(node: ir.Node) -> bool:
    return _is(node, "Attention") and operand(node, 6) is not None


def is_zero_padded_grid_sample(node: ir.Node) -> bool:
    return _is(node, "GridSample") and attribute(node, "padding_mode", "zeros") == "zeros"


def is_skip_rms_norm(node: ir.Node) -> bool:
    return (node.domain, node.op_type) == ("com.microsoft", "SkipSimplifiedLayerNormalization")


def is_batch_first_rnn(node: ir.Node) -> bool:
    return _is(node, "RNN", "GRU", "LSTM") and attribute(node, "layout") == 1


def _single_number(value: ir.Value | None) -> float | None:
    is_single = value is not None and value.const_value is not None and value.const_value.size == 1
    data = constant(value) if is_single else None
    return None if data is None else float(data.item())


def _split_off_number(node: ir.Node) -> tuple[ir.Value | None, float | None]:
    """Separate a Min or a Max of a tensor and one constant number into those two."""
    for tensor, number in (node.inputs, node.inputs[::-1]) if len(node.inputs) == 2 else ():
        if (bound := _single_number(number)) is not None:
            return tensor, bound
    return None, None


def bounded_relu(node: ir.Node) -> tuple[ir.Value, float] | None:
    """Return `x` and `high` if the node ends min(max(x, 0), high), written as a Clip or as two nodes."""
    source = low = high = None
    if _is(node, "Clip"):
        source = node.inputs[0]
        low = attribute(node, "min", _single_number(operand(node, 1)))
        high = attribute(node, "max", _single_number(operand(node, 2)))
    elif _is(node, "Min"):
        rectified, high = _split_off_number(node)
        if first := _producer(rectified, "Relu", "Max"):
            source, low = (first.inputs[0], 0.0) if first.op_type == "Relu" else _split_off_number(first)
    if source is None or source.dtype is None or not source.dtype.is_floating_point():
        return None
    return (source, high) if low == 0 and high is not None and 0 < high < np.finfo(np.float32).max else None


def is_fusable_bounded_relu(node: ir.Node) -> bool:
    return bounded_relu(node) is not None


def weight_dequantizer(node: ir.Node) -> ir.Node | None:
    """Return the DequantizeLinear that gives a convolution or a matrix product its weights."""
    weights = operand(node, 1) if _is(node, *PRODUCT_OPS) else None
    while step := _producer(weights, "Transpose", "Identity"):
        weights = step.inputs[0]
    return _producer(weights, "DequantizeLinear")


def is_fp8_convolution(node: ir.Node) -> bool:
    dequantizer = weight_dequantizer(node) if _is(node, *_CONVOLUTIONS) else None
    packed = dequantizer.inputs[0] if dequantizer else None
    return packed is not None and packed.dtype in _FP8


def has_fp16_channel_scales(node: ir.Node) -> bool:
    dequantizer = weight_dequantizer(node)
    scale = dequantizer.inputs[1] if dequantizer else None
    if dequantizer is None or scale is None or attribute(dequantizer, "block_size"):
        return False
    return scale.dtype == DT.FLOAT16 and scale.const_value is not None and scale.const_value.size > 1


def is_fp32_convolution(node: ir.Node) -> bool:
    return _is(node, *_CONVOLUTIONS) and node.outputs[0].dtype == DT.FLOAT and weight_dequantizer(node) is None
