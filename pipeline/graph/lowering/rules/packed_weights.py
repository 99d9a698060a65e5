"""Unpacks to floats the weights that onnxruntime stores in a few bits each, in blocks with a scale."""

from __future__ import annotations

import numpy as np

from pipeline.graph.lowering.context import DeclinedError, LoweringContext, Results
from pipeline.graph.lowering.rule import LoweringRule


def _unpacked(packed: np.ndarray, bits: int) -> np.ndarray:
    """Unpack bytes along the last axis, the lowest bits first."""
    parts = (packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & np.uint8((1 << bits) - 1)
    return parts.reshape(*packed.shape[:-1], -1)


def _matmul(site: LoweringContext) -> Results:
    depth, columns, block, bits = *map(site.attribute, ("K", "N", "block_size")), site.attribute("bits", 4)
    if bits not in (2, 4, 8) or site.attribute("weight_prepacked"):
        raise DeclinedError("its weights are packed for one kernel, or in a width other than 2, 4 or 8 bits")
    scales = site.fixed(site.input(2)).reshape(columns, -1)
    site.afford(depth * columns * scales.itemsize)
    zeros = np.full(scales.shape, 1 << (bits - 1))
    if zero_points := site.optional(3):
        zeros = site.fixed(zero_points).reshape(columns, -1)
        zeros = _unpacked(zeros, bits) if zeros.dtype == np.uint8 else zeros
    order = site.optional(4)
    blocks = site.fixed(order)[:depth] if order else np.arange(depth) // block
    weights = _unpacked(site.fixed(site.input(1)).reshape(columns, -1), bits)[:, :depth].astype(np.float32)
    weights -= zeros.astype(np.float32)[:, blocks]
    weights *= scales.astype(np.float32)[:, blocks]
    result = site.op.MatMul(site.input(0), weights.T.astype(scales.dtype, order="C"))
    return site.op.Add(result, bias) if (bias := site.optional(5)) else result


def _gather(site: LoweringContext) -> Results:
    table, scales = site.fixed(site.input(0)), site.fixed(site.input(2))
    zeros = site.fixed(zero_points) if (zero_points := site.optional(3)) else np.zeros(scales.shape)
    axis, bits = site.attribute("quantize_axis", 1), site.attribute("bits", 4)
    if table.dtype == np.uint8:
        table = _unpacked(table, bits)
        zeros = _unpacked(zeros, bits) if zero_points else zeros + (1 << (bits - 1))
    site.afford(table.size * scales.itemsize)
    blocks = np.arange(table.shape[axis]) // site.attribute("block_size", 128)
    rows = table.astype(np.float32)
    rows -= zeros.astype(np.float32).take(blocks, axis)
    rows *= scales.astype(np.float32).take(blocks, axis)
    return site.op.Gather(rows.astype(scales.dtype), site.input(1), axis=site.attribute("gather_axis", 0))


RULE = LoweringRule(
    "packed_weights",
    "the plain operator on dequantized weights",
    {"com.microsoft.MatMulNBits": _matmul, "com.microsoft.GatherBlockQuantized": _gather},
)
