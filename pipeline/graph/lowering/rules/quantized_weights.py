"""Gives a product's quantized weights another form with the same values."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import PRODUCT_OPS, attribute, operand
from pipeline.graph.faults.patterns import weight_dequantizer
from pipeline.graph.lowering.context import DeclinedError, LoweringContext, Results
from pipeline.graph.lowering.rule import LoweringRule, made_by
from pipeline.graph.precision import rounding

_LARGEST_GAIN = 2.0**14  # well within fp16


def _levels_and_scales(site: LoweringContext) -> tuple[np.ndarray, np.ndarray, ir.DataType]:
    """Return the stored weights as floats and the scales that multiply them, both in the product's order of axes."""
    dequantizer = weight_dequantizer(site.node)
    assert dequantizer is not None
    packed, scale, zero = (operand(dequantizer, index) for index in range(3))
    assert packed is not None and scale is not None
    if attribute(dequantizer, "block_size") or (zero and site.fixed(zero).astype(np.float32).any()):
        raise DeclinedError("its weights have a scale for each block, or a zero point")
    quantizer = made_by(packed, "QuantizeLinear")
    source = quantizer.inputs[0] if quantizer else packed
    assert source is not None
    levels = site.fixed(source).astype(np.float32)

    def shaped(node: ir.Node) -> np.ndarray:
        assert node.inputs[1] is not None
        scales = site.fixed(node.inputs[1]).astype(np.float32)
        return rounding.along(scales.ravel(), attribute(node, "axis", 1) % levels.ndim, levels.ndim)

    if quantizer:
        levels = rounding.through(levels / shaped(quantizer), np.ones((), np.float32), site.dtype(packed))
    scales, steps, value = shaped(dequantizer), [], site.node.inputs[1]
    while step := made_by(value, "Transpose", "Identity", "Cast"):
        steps.append(step)
        value = step.inputs[0]
    if value is not dequantizer.outputs[0]:
        raise DeclinedError("its weights are reshaped after they are dequantized")
    for step in (step for step in reversed(steps) if step.op_type == "Transpose"):
        levels, scales = (array.transpose(attribute(step, "perm")) for array in (levels, scales))
    return levels, scales, site.dtype(packed)


def _with_float_weights(site: LoweringContext) -> Results:
    levels, scales, _ = _levels_and_scales(site)
    weights = site.constant(levels * scales, site.dtype(site.input(1)))
    return site.again([site.input(0), weights, site.optional(2)])


def _with_scales_after(site: LoweringContext) -> Results:
    """Keep the stored weights under one scale, and multiply each output channel by what is left of its own."""
    op, dtype = site.op, site.dtype(site.input(1))
    levels, scales, stored = _levels_and_scales(site)
    is_by_output = scales.size == scales.shape[rounding.output_axis(site.node, levels.ndim)]
    # Under the median scale the product stays about as large as it was, so it does not overflow.
    common = np.asarray(max(np.median(np.abs(scales)), np.abs(scales).max() / _LARGEST_GAIN), dtype.numpy())
    if not is_by_output or not common or (site.node.op_type == "ConvTranspose" and site.attribute("group", 1) > 1):
        return _with_float_weights(site)
    weights = op.DequantizeLinear(site.constant(levels, stored), site.constant(common, dtype))
    channel = [-1] + [1] * (levels.ndim - 2 if site.node.op_type.startswith("Conv") else 0)
    (product,) = site.again([site.input(0), weights])
    result = op.Mul(product, (scales / np.float32(common)).reshape(channel))
    if (bias := site.optional(2)) is None:
        return result
    if site.node.op_type != "Gemm":
        return op.Add(result, site.reshape(bias, channel))
    return op.Add(result, op.Mul(bias, site.attribute("beta", 1.0)))


FLOAT_WEIGHTS = LoweringRule(
    "float_weights", "the same node on dequantized weights", dict.fromkeys(PRODUCT_OPS, _with_float_weights)
)
SCALES_AFTER_PRODUCT = LoweringRule(
    "scales_after_product",
    "the same node with one scale, and a Mul that scales each channel",
    dict.fromkeys(PRODUCT_OPS, _with_scales_after),
)
