"""Replaces Q/DQ with a zero point, or in a type that TensorRT lacks, by the same rounding in floats."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import DT, constant, operand
from pipeline.graph.lowering.context import DeclinedError, LoweringContext, Results
from pipeline.graph.lowering.rule import LoweringRule
from pipeline.graph.lowering.rules.integers import limits, narrowed, reads_carried, widened

ROUNDS = "rounds as the model's own quantization does"
_PLAIN_TYPES = (DT.UINT4, DT.UINT8, DT.INT16, DT.UINT16, DT.INT32)


def _claims(node: ir.Node, refused: Collection[str]) -> bool:
    """Claim such Q/DQ nodes, as the parser lets some through and the build then fails without naming them."""
    if node.op_type not in ("QuantizeLinear", "DequantizeLinear"):
        return False
    packed = node.outputs[0] if node.op_type == "QuantizeLinear" else node.inputs[0]
    zero = constant(operand(node, 2))
    has_offset = zero is not None and bool(zero.astype(np.float32).any())
    return has_offset or (packed is not None and packed.dtype in _PLAIN_TYPES) or reads_carried(node)


def _spread(site: LoweringContext, parameter: ir.Value) -> ir.Value:
    """Shape a scale or a zero point to meet the data."""
    value, shape = widened(site, parameter, DT.FLOAT), site.shape(parameter)
    if all(size == 1 for size in shape) and not site.attribute("block_size"):
        return site.reshape(value, [])
    data, axis = site.input(0), site.attribute("axis", 1)
    if block := site.attribute("block_size"):
        return site.op.Gather(value, site.op.Div(site.count(data, axis), block), axis=axis)
    return site.reshape(value, [-1] + [1] * (site.rank(data) - 1 - axis % site.rank(data)))


def _quantize(site: LoweringContext) -> Results:
    zero = site.optional(2)
    dtype = site.dtype(zero) if zero else DT(site.attribute("output_dtype") or DT.UINT8)
    if not dtype.is_integer():
        raise DeclinedError(f"rounding to {dtype.name.lower()} has no replacement")
    with site.in_fp32(ROUNDS):
        steps = site.op.Round(site.op.Div(site.cast(site.input(0), DT.FLOAT), _spread(site, site.input(1))))
        steps = site.op.Add(steps, _spread(site, zero)) if zero else steps
        return narrowed(site, site.op.Clip(steps, *limits(dtype)), dtype)


def _dequantize(site: LoweringContext) -> Results:
    zero, scale = site.optional(2), site.input(1)
    with site.in_fp32(ROUNDS):
        steps = widened(site, site.input(0), DT.FLOAT)
        steps = site.op.Sub(steps, _spread(site, zero)) if zero else steps
        return site.cast(
            site.op.Mul(steps, _spread(site, scale)), DT(site.attribute("output_dtype") or site.dtype(scale))
        )


def _quantize_by_range(site: LoweringContext) -> Results:
    op, data = site.op, site.input(0)
    with site.in_fp32(ROUNDS):
        low, high = op.Min(op.ReduceMin(data, keepdims=0), 0), op.Max(op.ReduceMax(data, keepdims=0), 0)
        scale = op.Where(op.Equal(high, low), np.float32(1), op.Div(op.Sub(high, low), 255))
        zero = op.Round(op.Clip(op.Div(op.Neg(low), scale), 0, 255))
        steps = op.Clip(op.Add(op.Round(op.Div(data, scale)), zero), 0, 255)
        return narrowed(site, steps, DT.UINT8), scale, narrowed(site, zero, DT.UINT8)


RULE = LoweringRule(
    "zero_points",
    "the same rounding and scaling in floats",
    {
        **dict.fromkeys(("QuantizeLinear", "com.microsoft.QuantizeLinear"), _quantize),
        **dict.fromkeys(("DequantizeLinear", "com.microsoft.DequantizeLinear"), _dequantize),
        "DynamicQuantizeLinear": _quantize_by_range,
    },
    _claims,
)
