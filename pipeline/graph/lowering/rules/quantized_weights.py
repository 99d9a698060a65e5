"""Gives quantized weights another form with the same values.

Those that onnxruntime packs into a few bits each go behind a DequantizeLinear, in 4 or 8 bits. Those that are behind
one already take a safe form.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import DT, PRODUCT_OPS, attribute, made_by, operand
from pipeline.graph.faults.patterns import weight_dequantizer
from pipeline.graph.lowering.rule import DeclinedError, LoweringContext, LoweringRule, OldOpsetError, Results
from pipeline.graph.precision import rounding, weight_only

_LARGEST_GAIN = 2.0**14  # well within fp16


def _unpacked(packed: np.ndarray, bits: int) -> np.ndarray:
    """Unpack bytes along the last axis, the lowest bits first."""
    parts = (packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & np.uint8((1 << bits) - 1)
    return parts.reshape(*packed.shape[:-1], -1)


@dataclass(frozen=True)
class _BlockRows:
    """Holds rows of weights in whole blocks. A weight is its level times its block's scale, plus its block's offset."""

    levels: np.ndarray  # signed, [rows, blocks * block size]
    scales: np.ndarray  # [rows, blocks]
    offsets: np.ndarray  # [rows, blocks]; TensorRT has no zero points, so they are added apart

    @staticmethod
    def of(levels: np.ndarray, scales: np.ndarray, zeros: np.ndarray, *, bits: int, block_size: int) -> _BlockRows:
        """Takes levels and zero points that are counted from the middle of their range."""
        filled = np.pad(levels, ((0, 0), (0, scales.shape[1] * block_size - levels.shape[1])))
        offsets = -zeros.astype(np.float32) * scales.astype(np.float32)
        if bits == 8 and (is_negative := scales < 0).any():  # TensorRT takes those with 4 bits only
            # -128 has no opposite, so each level q becomes -q - 1, and the offset makes up for the 1.
            filled = np.where(np.repeat(is_negative, block_size, axis=1), ~filled, filled)
            scales = np.abs(scales)
            offsets += is_negative * scales
        if (is_empty := scales == 0).any():  # TensorRT refuses a scale of 0
            filled[np.repeat(is_empty, block_size, axis=1)] = 0
            scales = np.where(is_empty, np.ones_like(scales), scales)
        return _BlockRows(filled.astype(weight_only.STORED_TYPES[max(bits, 4)].numpy()), scales, offsets)

    def write(self, ctx: LoweringContext) -> ir.Value:
        """Writes the levels times the scales. TensorRT stores equal levels once, as those of a tied embedding are."""
        if ctx.opsets[""] < weight_only.OPSET:
            raise OldOpsetError(weight_only.OPSET)
        block_size = self.levels.shape[1] // self.scales.shape[1]
        return ctx.op.DequantizeLinear(
            ctx.constant(self.levels), ctx.constant(self.scales), axis=1, block_size=block_size
        )


def _centred(packed: np.ndarray, bits: int) -> np.ndarray:
    """Unpacks unsigned levels, and counts them from the middle of their range."""
    return (_unpacked(packed, bits) - np.uint8(1 << (bits - 1))).view(np.int8)


def _matmul_n_bits(ctx: LoweringContext) -> Results:
    depth, columns, block, bits = *map(ctx.attribute, ("K", "N", "block_size")), ctx.attribute("bits", 4)
    if bits not in (2, 4, 8) or ctx.attribute("weight_prepacked"):
        raise DeclinedError("its weights are packed for one kernel, or in a width other than 2, 4 or 8 bits")
    scales = ctx.fixed(ctx.input(2)).reshape(columns, -(-depth // block))
    zeros = np.zeros(scales.shape)
    if zero_points := ctx.optional(3):
        zeros = ctx.fixed(zero_points).reshape(columns, -1)
        zeros = _centred(zeros, bits) if zeros.dtype == np.uint8 else zeros.astype(np.float32) - (1 << (bits - 1))
    data, levels = ctx.input(0), _centred(ctx.fixed(ctx.input(1)).reshape(columns, -1), bits)
    if block_indices := ctx.optional(4):
        data, levels = _sorted_into_blocks(ctx, levels, ctx.fixed(block_indices)[:depth], block)
    rows = _BlockRows.of(levels, scales, zeros[:, : scales.shape[1]], bits=bits, block_size=block)
    weights = ctx.op.Transpose(rows.write(ctx), perm=[1, 0])
    if filling := rows.levels.shape[1] - depth:
        data = ctx.op.Pad(data, [0, filling], axes=[-1])
    result = ctx.op.MatMul(data, weights)
    if rows.offsets.any():
        sums = ctx.op.ReduceSum(
            ctx.reshape(data, ctx.dims(data, 0, -1), [scales.shape[1], block]), axes=[-1], keepdims=0
        )
        with ctx.marked(weight_only.KEEP_WEIGHTS, "zero points"):
            result = ctx.op.Add(result, ctx.op.MatMul(sums, rows.offsets.T))
    return ctx.op.Add(result, bias) if (bias := ctx.optional(5)) else result


def _sorted_into_blocks(
    ctx: LoweringContext, levels: np.ndarray, block_indices: np.ndarray, block_size: int
) -> tuple[ir.Value, np.ndarray]:
    """Reorders the data and the levels alike, for weights whose blocks are scattered, as GPTQ leaves them."""
    order, in_place = np.argsort(block_indices, kind="stable"), np.arange(len(block_indices))
    if not np.array_equal(block_indices[order], in_place // block_size):
        raise DeclinedError(f"its g_idx does not put {block_size} weights in each block")
    if np.array_equal(order, in_place):
        return ctx.input(0), levels
    return ctx.op.Gather(ctx.input(0), order, axis=-1), levels[:, order]


def _gather_block_quantized(ctx: LoweringContext) -> Results:
    table, scales, block = ctx.fixed(ctx.input(0)), ctx.fixed(ctx.input(2)), ctx.attribute("block_size", 128)
    axis, gather_axis = ctx.attribute("quantize_axis", 1) % table.ndim, ctx.attribute("gather_axis", 0) % table.ndim
    bits = ctx.attribute("bits", 4) if table.dtype == np.uint8 else 4

    def centred(array: np.ndarray) -> np.ndarray:
        if array.dtype == np.uint8:
            return _centred(array, bits)
        return array.astype(np.int8) - np.int8(8 if array.dtype == DT.UINT4.numpy() else 0)

    levels = centred(table)
    # With no zero points, packed bytes count from the middle of their range, and 4-bit types from 0.
    zeros = np.full(scales.shape, -8 if table.dtype == DT.UINT4.numpy() else 0)
    if zero_points := ctx.optional(3):
        zeros = centred(ctx.fixed(zero_points))[..., : scales.shape[-1]]
    blocks = np.arange(levels.shape[axis]) // block
    if (levels.ndim, gather_axis, axis) != (2, 0, 1):  # not an embedding table
        ctx.afford(levels.size * scales.itemsize)
        weights = (levels - zeros.astype(np.float32).take(blocks, axis)) * scales.astype(np.float32).take(blocks, axis)
        return ctx.op.Gather(weights.astype(scales.dtype), ctx.input(1), axis=gather_axis)
    rows = _BlockRows.of(levels, scales, zeros, bits=bits, block_size=block)
    result = ctx.op.Gather(rows.write(ctx), ctx.input(1))
    if rows.levels.shape != levels.shape:
        result = ctx.slice(result, -1, 0, levels.shape[1])
    if rows.offsets.any():
        with ctx.marked(weight_only.KEEP_WEIGHTS, "zero points"):
            offsets = ctx.op.Gather(ctx.constant(rows.offsets.astype(scales.dtype)), ctx.input(1))
        result = ctx.op.Add(result, ctx.op.Gather(offsets, blocks, axis=-1))
    return result


def _blocks_as_channels(ctx: LoweringContext) -> Results:
    """Stores each block as a row with one scale, which TensorRT dequantizes in a kernel of its own."""
    levels, scales = ctx.fixed(ctx.input(0)), ctx.fixed(ctx.input(1))
    if is_by_column := ctx.attribute("axis", 1) % 2 == 0:
        levels, scales = levels.T, scales.T
    # A scale for each channel must be positive, so the signs are applied afterwards.
    blocks = ctx.op.DequantizeLinear(
        ctx.constant(levels.reshape(scales.size, -1)), ctx.constant(np.abs(scales).ravel()), axis=0
    )
    if (scales < 0).any():
        blocks = ctx.op.Mul(blocks, np.sign(scales).reshape(-1, 1))
    weights = ctx.reshape(blocks, levels.shape)
    return ctx.op.Transpose(weights, perm=[1, 0]) if is_by_column else weights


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
    "the plain operator, with the same few bits behind a DequantizeLinear",
    {"com.microsoft.MatMulNBits": _matmul_n_bits, "com.microsoft.GatherBlockQuantized": _gather_block_quantized},
)
BLOCKS_AS_CHANNELS = LoweringRule(
    "blocks_as_channels", "the same levels with each block as a channel", {"DequantizeLinear": _blocks_as_channels}
)
FLOAT_WEIGHTS = LoweringRule(
    "float_weights", "the same node on dequantized weights", dict.fromkeys(PRODUCT_OPS, _with_float_weights)
)
SCALES_AFTER_PRODUCT = LoweringRule(
    "scales_after_product",
    "the same node with one scale, and a Mul that scales each channel",
    dict.fromkeys(PRODUCT_OPS, _with_scales_after),
)
