"""Replaces a quantized operator, which takes and gives integers, by the float one between Q/DQ nodes."""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir

from pipeline.graph.edit import DT
from pipeline.graph.lowering.context import DeclinedError, LoweringContext, Results
from pipeline.graph.lowering.rule import LoweringRule, operator_of
from pipeline.graph.lowering.rules.integers import widened

_WHOLE = "computes with whole numbers that only fp32 holds"


def _float(site: LoweringContext, index: int, axis: int | None = None) -> ir.Value:
    """Dequantize the input at this index, which its scale and zero point follow."""
    return site.op.DequantizeLinear(site.input(index), site.input(index + 1), site.optional(index + 2), axis=axis)


def _packed(site: LoweringContext, value: ir.Value, index: int, like: int = 0) -> ir.Value:
    zero = site.optional(index + 1) or site.constant(0, site.dtype(site.input(like)))
    return site.op.QuantizeLinear(value, site.input(index), zero)


def _plain(site: LoweringContext, op: str, *inputs: ir.Value | None) -> ir.Value:
    attributes = {
        name: attribute for name, attribute in site.node.attributes.items() if name not in ("channels_last", "opset")
    }
    return site.write(op, inputs, attributes)[0]


def _bias(site: LoweringContext, index: int) -> ir.Value | None:
    bias = site.optional(index)
    return bias and site.op.Mul(widened(site, bias, DT.FLOAT), site.op.Mul(site.input(1), site.input(4)))


def _conv(site: LoweringContext) -> Results:
    return _packed(site, _plain(site, "Conv", _float(site, 0), _float(site, 3, 0), _bias(site, 8)), 6)


def _matmul(site: LoweringContext) -> Results:
    if max(site.rank(site.input(1)), site.rank(site.input(4))) > 1:
        raise DeclinedError("its scales have more than one dimension")
    return _packed(site, site.op.MatMul(_float(site, 0, -2), _float(site, 3, -1)), 6)


def _gemm(site: LoweringContext) -> Results:
    weights, bias = _float(site, 3, 0 if site.attribute("transB") else 1), _bias(site, 6)
    result = _plain(site, "Gemm", _float(site, 0), weights, bias and site.op.Mul(bias, site.attribute("alpha", 1.0)))
    return _packed(site, result, 7) if site.optional(7) else result


def _binary(site: LoweringContext) -> Results:
    return _packed(site, _plain(site, site.node.op_type.removeprefix("QLinear"), _float(site, 0), _float(site, 3)), 6)


def _unary(site: LoweringContext) -> Results:
    op, value = site.node.op_type.removeprefix("QLinear"), _float(site, 0)
    if op == "Softmax" and site.attribute("opset", 13) < 13:
        flat = site.op.Softmax(site.op.Flatten(value, axis=site.attribute("axis", -1)), axis=1)
        return _packed(site, site.reshape(flat, site.dims(value)), 3)
    if not site.attribute("channels_last"):
        return _packed(site, _plain(site, op, value), 3)
    last = site.rank(value) - 1
    result = _plain(site, op, site.op.Transpose(value, perm=[0, last, *range(1, last)]))
    return _packed(site, site.op.Transpose(result, perm=[0, *range(2, last + 1), 1]), 3)


def _concat(site: LoweringContext) -> Results:
    parts = [_float(site, index) for index in range(2, len(site.node.inputs), 3)]
    return _packed(site, _plain(site, "Concat", *parts), 0, like=2)


def _centred(site: LoweringContext, data: ir.Value, zero: ir.Value | None, trailing: int = 0) -> ir.Value:
    """Subtract the zero point: one number, or one for each index of the axis with `trailing` axes after it."""
    value = widened(site, data, DT.FLOAT)
    if zero is None:
        return value
    offset = widened(site, zero, DT.FLOAT)
    if site.rank(zero) == 1:
        offset = site.reshape(offset, [] if site.shape(zero) == (1,) else [-1] + [1] * trailing)
    return site.op.Sub(value, offset)


def _integer_product(site: LoweringContext) -> Results:
    is_conv = site.node.op_type == "ConvInteger"
    with site.in_fp32(_WHOLE):
        data = _centred(site, site.input(0), site.optional(2), 1)
        weights = _centred(site, site.input(1), site.optional(3), site.rank(site.input(1)) - 1 if is_conv else 0)
        # A convolution may be computed by a transform, which leaves whole numbers a little off.
        return site.cast(site.op.Round(_plain(site, "Conv" if is_conv else "MatMul", data, weights)), DT.INT32)


def _scaled_product(site: LoweringContext) -> Results:
    op = site.op
    if site.node.op_type == "DynamicQuantizeMatMul":
        data, scale, zero = site.write("DynamicQuantizeLinear", [site.input(0)], {}, 3)
        zeros, (weight_scale, bias) = (zero, site.optional(3)), (site.input(2), site.optional(4))
    else:
        data, scale, weight_scale, bias = site.input(0), site.input(2), site.input(3), site.optional(6)
        zeros = (site.optional(4), site.optional(5))  # type: ignore[assignment]
    dtype = site.dtype(weight_scale)
    with site.in_fp32(_WHOLE):
        left = op.Mul(site.cast(_centred(site, data, zeros[0]), dtype), scale)
        right = op.Mul(site.cast(_centred(site, site.input(1), zeros[1]), dtype), weight_scale)
    return op.Add(op.MatMul(left, right), bias) if bias else op.MatMul(left, right)


_RULES = {
    "QLinearConv": _conv,
    "QLinearMatMul": _matmul,
    "ConvInteger": _integer_product,
    "MatMulInteger": _integer_product,
    "com.microsoft.QGemm": _gemm,
    "com.microsoft.QLinearAdd": _binary,
    "com.microsoft.QLinearMul": _binary,
    "com.microsoft.QLinearConcat": _concat,
    "com.microsoft.QLinearSigmoid": _unary,
    "com.microsoft.QLinearLeakyRelu": _unary,
    "com.microsoft.QLinearSoftmax": _unary,
    "com.microsoft.QLinearAveragePool": _unary,
    "com.microsoft.QLinearGlobalAveragePool": _unary,
    "com.microsoft.MatMulIntegerToFloat": _scaled_product,
    "com.microsoft.DynamicQuantizeMatMul": _scaled_product,
}


def _claims(node: ir.Node, refused: Collection[str]) -> bool:
    """Claim every such node. No TensorRT takes them, and its parser cannot go past the types between them."""
    return operator_of(node) in _RULES


RULE = LoweringRule("quantized_operators", "the float operator, with the same rounding around it", _RULES, _claims)
