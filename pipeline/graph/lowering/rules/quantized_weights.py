"""Gives quantized weights another form with the same values.

Those that onnxruntime packs into a few bits each become floats. Those behind a DequantizeLinear take a safe form.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import PRODUCT_OPS, attribute, made_by, operand
from pipeline.graph.faults.patterns import weight_dequantizer
from pipeline.graph.lowering.rule import DeclinedError, LoweringContext, LoweringRule, Results
from pipeline.graph.precision import rounding

_LARGEST_GAIN = 2.0**14  # well within fp16


def _unpacked(packed: np.ndarray, bits: int) -> np.ndarray:
    """Unpack bytes along the last axis, the lowest bits first."""
    parts = (packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & np.uint8((1 << bits) - 1)
    return parts.reshape(*packed.shape[:-1], -1)


def _matmul_n_bits(ctx: LoweringContext) -> Results:
    depth, columns, block, bits = *map(ctx.attribute, ("K", "N", "block_size")), ctx.attribute("bits", 4)
    if bits not in (2, 4, 8) or ctx.attribute("weight_prepacked"):
        raise DeclinedError("its weights are packed for one kernel, or in a width other than 2, 4 or 8 bits")
    scales = ctx.fixed(ctx.input(2)).reshape(columns, -1)
    ctx.afford(depth * columns * scales.itemsize)
    zeros = np.full(scales.shape, 1 << (bits - 1))
    if zero_points := ctx.optional(3):
        zeros = ctx.fixed(zero_points).reshape(columns, -1)
        zeros = _unpacked(zeros, bits) if zeros.dtype == np.uint8 else zeros
    order = ctx.optional(4)
    blocks = ctx.fixed(order)[:depth] if order else np.arange(depth) // block
    weights = _unpacked(ctx.fixed(ctx.input(1)).reshape(columns, -1), bits)[:, :depth].astype(np.float32)
    weights -= zeros.astype(np.float32)[:, blocks]
    weights *= scales.astype(np.float32)[:, blocks]
    result = ctx.op.MatMul(ctx.input(0), weights.T.astype(scales.dtype, order="C"))
    return ctx.op.Add(result, bias) if (bias := ctx.optional(5)) else result


def _gather_block_quantized(ctx: LoweringContext) -> Results:
    table, scales = ctx.fixed(ctx.input(0)), ctx.fixed(ctx.input(2))
    zeros = ctx.fixed(zero_points) if (zero_points := ctx.optional(3)) else np.zeros(scales.shape)
    axis, bits = ctx.attribute("quantize_axis", 1), ctx.attribute("bits", 4)
    if table.dtype == np.uint8:
        table = _unpacked(table, bits)
        zeros = _unpacked(zeros, bits) if zero_points else zeros + (1 << (bits - 1))
    ctx.afford(table.size * scales.itemsize)
    blocks = np.arange(table.shape[axis]) // ctx.attribute("block_size", 128)
    rows = table.astype(np.float32)
    rows -= zeros.astype(np.float32).take(blocks, axis)
    rows *= scales.astype(np.float32).take(blocks, axis)
    return ctx.op.Gather(rows.astype(scales.dtype), ctx.input(1), axis=ctx.attribute("gather_axis", 0))


def _levels_and_scales(ctx: LoweringContext) -> tuple[np.ndarray, np.ndarray, ir.DataType]:
    """Return the stored weights as floats and the scales that multiply them, both in the product's order of axes."""
    dequantizer = weight_dequantizer(ctx.node)
    assert dequantizer is not None
    packed, scale, zero = (operand(dequantizer, index) for index in range(3))
    assert packed is not None and scale is not None
    if attribute(dequantizer, "block_size") or (zero and ctx.fixed(zero).astype(np.float32).any()):
        raise DeclinedError("its weights have a scale for each block, or a zero point")
    quantizer = made_by(packed, "QuantizeLinear")
    source = quantizer.inputs[0] if quantizer else packed
    assert source is not None
    levels = ctx.fixed(source).astype(np.float32)

    def shaped(node: ir.Node) -> np.ndarray:
        assert node.inputs[1] is not None
        scales = ctx.fixed(node.inputs[1]).astype(np.float32)
        return rounding.along(scales.ravel(), attribute(node, "axis", 1) % levels.ndim, levels.ndim)

    if quantizer:
        levels = rounding.through(levels / shaped(quantizer), np.ones((), np.float32), ctx.dtype(packed))
    scales, steps, value = shaped(dequantizer), [], ctx.node.inputs[1]
    while step := made_by(value, "Transpose", "Identity", "Cast"):
        steps.append(step)
        value = step.inputs[0]
    if value is not dequantizer.outputs[0]:
        raise DeclinedError("its weights are reshaped after they are dequantized")
    for step in (step for step in reversed(steps) if step.op_type == "Transpose"):
        levels, scales = (array.transpose(attribute(step, "perm")) for array in (levels, scales))
    return levels, scales, ctx.dtype(packed)


def _with_float_weights(ctx: LoweringContext) -> Results:
    levels, scales, _ = _levels_and_scales(ctx)
    weights = ctx.constant(levels * scales, ctx.dtype(ctx.input(1)))
    return ctx.again([ctx.input(0), weights, ctx.optional(2)])


def _with_scales_after(ctx: LoweringContext) -> Results:
    """Keep the stored weights under one scale, and multiply each output channel by what is left of its own."""
    op, dtype = ctx.op, ctx.dtype(ctx.input(1))
    levels, scales, stored = _levels_and_scales(ctx)
    is_by_output = scales.size == scales.shape[rounding.output_axis(ctx.node, levels.ndim)]
    # Under the median scale the product stays about as large as it was, so it does not overflow.
    common = np.asarray(max(np.median(np.abs(scales)), np.abs(scales).max() / _LARGEST_GAIN), dtype.numpy())
    if not is_by_output or not common or (ctx.node.op_type == "ConvTranspose" and ctx.attribute("group", 1) > 1):
        return _with_float_weights(ctx)
    weights = op.DequantizeLinear(ctx.constant(levels, stored), ctx.constant(common, dtype))
    channel = [-1] + [1] * (levels.ndim - 2 if ctx.node.op_type.startswith("Conv") else 0)
    (product,) = ctx.again([ctx.input(0), weights])
    result = op.Mul(product, (scales / np.float32(common)).reshape(channel))
    if (bias := ctx.optional(2)) is None:
        return result
    if ctx.node.op_type != "Gemm":
        return op.Add(result, ctx.reshape(bias, channel))
    return op.Add(result, op.Mul(bias, ctx.attribute("beta", 1.0)))


PACKED_WEIGHTS = LoweringRule(
    "packed_weights",
    "the plain operator on dequantized weights",
    {"com.microsoft.MatMulNBits": _matmul_n_bits, "com.microsoft.GatherBlockQuantized": _gather_block_quantized},
)
FLOAT_WEIGHTS = LoweringRule(
    "float_weights", "the same node on dequantized weights", dict.fromkeys(PRODUCT_OPS, _with_float_weights)
)
SCALES_AFTER_PRODUCT = LoweringRule(
    "scales_after_product",
    "the same node with one scale, and a Mul that scales each channel",
    dict.fromkeys(PRODUCT_OPS, _with_scales_after),
)
