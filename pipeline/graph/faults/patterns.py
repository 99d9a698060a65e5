"""Recognizes the nodes that TensorRT is known to compute wrongly. No pattern needs the sizes of a profile."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import (
    DT,
    MULTIPLY_ADD_OPS,
    PRODUCT_OPS,
    attribute,
    constant,
    is_op,
    made_by,
    only_consumer,
    operand,
)

EXACT_IN_TF32 = "exact_in_tf32"  # a key of the metadata of a product whose operands were split
HAS_SEVERAL_ROWS = "has_several_rows"  # likewise, of a MatMul that was found not to multiply a vector
LEAST_GRU_UNITS = 8
_MOST_STEPS_IN_A_CHAIN = 4
_CONVOLUTIONS = ("Conv", "ConvTranspose")
_FP8 = (DT.FLOAT8E4M3FN, DT.FLOAT8E4M3FNUZ, DT.FLOAT8E5M2, DT.FLOAT8E5M2FNUZ)


def is_attention_with_lengths(node: ir.Node) -> bool:
    """Recognize an Attention that is given nonpad_kv_seqlen."""
    return is_op(node, "Attention") and operand(node, 6) is not None


def is_grid_sample_with_new_mode_name(node: ir.Node) -> bool:
    """Recognize the names that opset 20 gave to the modes "bilinear" and "bicubic"."""
    return is_op(node, "GridSample") and attribute(node, "mode") in ("linear", "cubic")


def is_transposed_attention_grid(node: ir.Node) -> bool:
    """Recognize the Transpose that joins an attention's heads after its tokens were made a grid, as in SAM."""
    if not is_op(node, "Transpose") or attribute(node, "perm") != [0, 2, 3, 1, 4]:
        return False
    reshape = made_by(node.inputs[0], "Reshape")
    product = made_by(reshape.inputs[0], "MatMul") if reshape else None
    weights = product.inputs[0] if product else None
    while step := made_by(weights, "Cast", "Identity", "Where"):
        weights = step.inputs[-1]
    return made_by(weights, "Softmax") is not None


def is_chained_product(node: ir.Node) -> bool:
    """Recognize a MatMul that applies a computed matrix again to what an earlier product with that matrix gave."""
    matrix = node.inputs[1] if is_op(node, "MatMul") and HAS_SEVERAL_ROWS not in node.metadata_props else None
    if matrix is None or matrix.producer() is None or len(matrix.uses()) < 2 or is_made_of_weights(matrix):
        return False
    products = {user for user, index in matrix.uses() if is_op(user, "MatMul") and index == 1}
    for neighbours in (ir.Node.predecessors, ir.Node.successors):
        front = {node}
        for _ in range(_MOST_STEPS_IN_A_CHAIN):
            front = {other for near in front for other in neighbours(near) if other is not matrix.producer()}
            if front & products:
                return True
    return False


def is_made_of_weights(value: ir.Value | None) -> bool:
    """Tell whether a value is a constant, or one that was only rearranged, cast or dequantized."""
    while step := made_by(value, "Transpose", "Identity", "Reshape", "Cast", "Slice", "Gather", "DequantizeLinear"):
        value = step.inputs[0]
    return value is not None and value.const_value is not None


def is_unclamped_grid_sample(node: ir.Node) -> bool:
    """Recognize a GridSample with zero padding whose coordinates may be infinite."""
    if not is_op(node, "GridSample") or attribute(node, "padding_mode", "zeros") != "zeros":
        return False
    grid = node.inputs[1]
    while step := made_by(grid, "Cast", "Where"):  # the safe form ends in a Where that replaces NaNs
        if step.op_type == "Where" and made_by(step.inputs[0], "IsNaN") is None:
            break
        grid = step.inputs[-1]
    return grid is not None and grid.const_value is None and made_by(grid, "Clip") is None


def is_trilu_without_upper(node: ir.Node) -> bool:
    """Recognize a Trilu that leaves `upper` at its default."""
    return is_op(node, "Trilu") and "upper" not in node.attributes


def is_simplified_normalization(node: ir.Node) -> bool:
    """Recognize onnxruntime's RMS normalization, with or without a skip."""
    is_with_skip = (node.domain, node.op_type) == ("com.microsoft", "SkipSimplifiedLayerNormalization")
    return is_with_skip or is_op(node, "SimplifiedLayerNormalization")


def is_group_norm(node: ir.Node) -> bool:
    """Recognize GroupNormalization, also as PyTorch exports it: an InstanceNormalization between Reshapes."""
    is_exported = is_op(node, "InstanceNormalization") and made_by(node.inputs[0], "Reshape") is not None
    return is_exported or is_op(node, "GroupNormalization")


def is_narrow_gru(node: ir.Node) -> bool:
    """Recognize a GRU of few hidden units that applies its reset gate before the product."""
    is_narrow = is_op(node, "GRU") and attribute(node, "hidden_size", LEAST_GRU_UNITS) < LEAST_GRU_UNITS
    return is_narrow and not attribute(node, "linear_before_reset")


def is_batch_first_rnn(node: ir.Node) -> bool:
    """Recognize a recurrent layer with layout=1."""
    return is_op(node, "RNN", "GRU", "LSTM") and attribute(node, "layout") == 1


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
    """Return `x` and `high` if the node ends min(max(x, 0), high), written as a Clip or as Max and Min."""
    source = low = high = None
    if is_op(node, "Clip"):
        source = node.inputs[0]
        low = attribute(node, "min", _single_number(operand(node, 1)))
        high = attribute(node, "max", _single_number(operand(node, 2)))
    elif is_op(node, "Min"):
        rectified, high = _split_off_number(node)
        if first := made_by(rectified, "Max"):
            source, low = _split_off_number(first)
    if source is None or source.dtype is None or not source.dtype.is_floating_point():
        return None
    return (source, high) if low == 0 and high is not None and 0 < high < np.finfo(np.float32).max else None


def is_fusable_bounded_relu(node: ir.Node) -> bool:
    """Recognize a bounded Relu, unless it stands between convolutions as in MobileNetV2, where it keeps its bound."""
    if (parts := bounded_relu(node)) is None:
        return False
    readers = node.outputs[0].consumers()
    feeds_convolutions = bool(readers) and all(is_op(reader, "Conv", "GlobalAveragePool") for reader in readers)
    return not (made_by(parts[0], "Conv") and feeds_convolutions)


def _is_pointwise(node: ir.Node | None) -> bool:
    """Recognize a 1x1 convolution of one group whose weights are constant."""
    weights = node.inputs[1] if node is not None and is_op(node, "Conv") and attribute(node, "group", 1) == 1 else None
    if weights is None or weights.const_value is None:
        return False
    return set(weights.const_value.shape.numpy()[2:]) == {1}


def is_mergeable_convolution(node: ir.Node) -> bool:
    """Recognize the second of two adjacent 1x1 convolutions in fp16 or bf16."""
    return follows_pointwise_convolution(node) and node.outputs[0].dtype in (DT.FLOAT16, DT.BFLOAT16)


def follows_pointwise_convolution(node: ir.Node) -> bool:
    """Recognize a 1x1 convolution that alone reads another, with nothing between them but scales and shifts."""
    data = node.inputs[0] if _is_pointwise(node) else None
    while data is not None and only_consumer(data):
        if (step := made_by(data, "Add", "Sub", "Mul", "Div", "BatchNormalization", "Identity")) is None:
            return _is_pointwise(data.producer())
        computed = [value for value in step.inputs if not is_made_of_weights(value)]
        data = computed[0] if len(computed) == 1 else None
    return False


def weight_dequantizer(node: ir.Node) -> ir.Node | None:
    """Return the DequantizeLinear that gives a convolution or a matrix product its weights."""
    return _dequantizer(operand(node, 1)) if is_op(node, *PRODUCT_OPS) else None


def _dequantizer(value: ir.Value | None) -> ir.Node | None:
    while step := made_by(value, "Transpose", "Identity", "Reshape", "Flatten", "Cast"):
        value = step.inputs[0]
    return made_by(value, "DequantizeLinear")


def quantized_weights(node: ir.Node) -> ir.Node | None:
    """Return the weights' DequantizeLinear if the data has one too. With weights alone the product runs in floats."""
    dequantizer = weight_dequantizer(node)
    return dequantizer if dequantizer and _dequantizer(node.inputs[0]) else None


def is_fp8_convolution(node: ir.Node) -> bool:
    """Recognize a convolution of quantized data with fp8 weights."""
    dequantizer = quantized_weights(node) if is_op(node, *_CONVOLUTIONS) else None
    packed = dequantizer.inputs[0] if dequantizer else None
    return packed is not None and packed.dtype in _FP8


def has_fp16_channel_scales(node: ir.Node) -> bool:
    """Recognize a quantized product in fp16 whose weights have a scale for each channel."""
    dequantizer = quantized_weights(node)
    scale = dequantizer.inputs[1] if dequantizer else None
    if dequantizer is None or scale is None or attribute(dequantizer, "block_size"):
        return False
    # An fp32 scale is no cure where a Cast to fp16 follows it.
    return node.outputs[0].dtype == DT.FLOAT16 and scale.const_value is not None and scale.const_value.size > 1


def has_short_last_block(node: ir.Node) -> bool:
    """Recognize Q/DQ whose block size does not divide its axis. TensorRT reads the size from the number of scales."""
    size = attribute(node, "block_size", 0) if is_op(node, "QuantizeLinear", "DequantizeLinear") else 0
    data = node.inputs[0] if size else None
    if data is None or (shape := data.const_value.shape if data.const_value is not None else data.shape) is None:
        return False
    length = shape[attribute(node, "axis", 1)]
    return isinstance(length, int) and length > size and length % size != 0


def _blocked_matrix(node: ir.Node) -> ir.TensorProtocol | None:
    """Return the constant matrix that a node dequantizes in blocks."""
    levels = node.inputs[0] if is_op(node, "DequantizeLinear") and attribute(node, "block_size") else None
    tensor = levels.const_value if levels is not None else None
    return tensor if tensor is not None and len(tensor.shape) == 2 else None


def has_one_block_in_a_row(node: ir.Node) -> bool:
    """Recognize a DequantizeLinear of a matrix whose rows are one block each."""
    matrix = _blocked_matrix(node)
    along_rows = matrix is not None and attribute(node, "axis", 1) % 2 == 1
    return matrix is not None and along_rows and matrix.shape.numpy()[1] <= attribute(node, "block_size")


def gives_int4_blocks_to_fp32_product(node: ir.Node) -> bool:
    """Recognize a DequantizeLinear of int4 blocks that TensorRT would fuse into a matrix product in fp32."""
    matrix = _blocked_matrix(node)
    if matrix is None or matrix.dtype != DT.INT4 or node.outputs[0].dtype != DT.FLOAT:
        return False
    readers = list(node.outputs[0].consumers())
    readers += [later for reader in readers if is_op(reader, "Transpose") for later in reader.outputs[0].consumers()]
    return any(is_op(reader, "MatMul", "Gemm") for reader in readers)


def is_fp32_product(node: ir.Node) -> bool:
    """Recognize a node that multiplies and adds in fp32, and so may be given to the tensor cores in TF32."""
    if not is_op(node, *MULTIPLY_ADD_OPS) or len(node.inputs) < 2 or EXACT_IN_TF32 in node.metadata_props:
        return False
    weights = node.inputs[1].const_value if node.inputs[1] else None
    if (
        is_op(node, "Conv")
        and attribute(node, "group", 1) > 1
        and weights is not None
        and weights.shape.numpy()[1] == 1
    ):
        return False  # a depthwise convolution sums over no channels, and was measured to be exact
    return node.inputs[0] is not None and node.inputs[0].dtype == DT.FLOAT and quantized_weights(node) is None
