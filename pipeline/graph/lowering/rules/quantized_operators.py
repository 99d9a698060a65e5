"""Replaces a quantized operator, which takes and gives integers, by the float one between Q/DQ nodes."""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir

from pipeline.graph.edit import DT
from pipeline.graph.lowering.rule import DeclinedError, LoweringContext, LoweringRule, Results, operator_of
from pipeline.graph.lowering.rules.integers import widened

_WHOLE = "computes with whole numbers that only fp32 holds"


def _float(ctx: LoweringContext, index: int, axis: int | None = None) -> ir.Value:
    """Dequantize the input at this index, which its scale and zero point follow."""
    return ctx.op.DequantizeLinear(ctx.input(index), ctx.input(index + 1), ctx.optional(index + 2), axis=axis)


def _packed(ctx: LoweringContext, value: ir.Value, index: int, like: int = 0) -> ir.Value:
    zero = ctx.optional(index + 1) or ctx.constant(0, ctx.dtype(ctx.input(like)))
    return ctx.op.QuantizeLinear(value, ctx.input(index), zero)


def _plain(ctx: LoweringContext, op: str, *inputs: ir.Value | None) -> ir.Value:
    attributes = {
        name: attribute for name, attribute in ctx.node.attributes.items() if name not in ("channels_last", "opset")
    }
    return ctx.write(op, inputs, attributes)[0]


def _bias(ctx: LoweringContext, index: int) -> ir.Value | None:
    bias = ctx.optional(index)
    return bias and ctx.op.Mul(widened(ctx, bias, DT.FLOAT), ctx.op.Mul(ctx.input(1), ctx.input(4)))


def _conv(ctx: LoweringContext) -> Results:
    return _packed(ctx, _plain(ctx, "Conv", _float(ctx, 0), _float(ctx, 3, 0), _bias(ctx, 8)), 6)


def _matmul(ctx: LoweringContext) -> Results:
    if max(ctx.rank(ctx.input(1)), ctx.rank(ctx.input(4))) > 1:
        raise DeclinedError("its scales have more than one dimension")
    return _packed(ctx, ctx.op.MatMul(_float(ctx, 0, -2), _float(ctx, 3, -1)), 6)


def _gemm(ctx: LoweringContext) -> Results:
    weights, bias = _float(ctx, 3, 0 if ctx.attribute("transB") else 1), _bias(ctx, 6)
    result = _plain(ctx, "Gemm", _float(ctx, 0), weights, bias and ctx.op.Mul(bias, ctx.attribute("alpha", 1.0)))
    return _packed(ctx, result, 7) if ctx.optional(7) else result


def _binary(ctx: LoweringContext) -> Results:
    return _packed(ctx, _plain(ctx, ctx.node.op_type.removeprefix("QLinear"), _float(ctx, 0), _float(ctx, 3)), 6)


def _unary(ctx: LoweringContext) -> Results:
    op, value = ctx.node.op_type.removeprefix("QLinear"), _float(ctx, 0)
    if op == "Softmax" and ctx.attribute("opset", 13) < 13:
        flat = ctx.op.Softmax(ctx.op.Flatten(value, axis=ctx.attribute("axis", -1)), axis=1)
        return _packed(ctx, ctx.reshape(flat, ctx.dims(value)), 3)
    if not ctx.attribute("channels_last"):
        return _packed(ctx, _plain(ctx, op, value), 3)
    last = ctx.rank(value) - 1
    result = _plain(ctx, op, ctx.op.Transpose(value, perm=[0, last, *range(1, last)]))
    return _packed(ctx, ctx.op.Transpose(result, perm=[0, *range(2, last + 1), 1]), 3)


def _concat(ctx: LoweringContext) -> Results:
    parts = [_float(ctx, index) for index in range(2, len(ctx.node.inputs), 3)]
    return _packed(ctx, _plain(ctx, "Concat", *parts), 0, like=2)


def _centred(ctx: LoweringContext, data: ir.Value, zero: ir.Value | None, trailing: int = 0) -> ir.Value:
    """Subtract the zero point: one number, or one for each index of the axis with `trailing` axes after it."""
    value = widened(ctx, data, DT.FLOAT)
    if zero is None:
        return value
    offset = widened(ctx, zero, DT.FLOAT)
    if ctx.rank(zero) == 1:
        offset = ctx.reshape(offset, [] if ctx.shape(zero) == (1,) else [-1] + [1] * trailing)
    return ctx.op.Sub(value, offset)


def _integer_product(ctx: LoweringContext) -> Results:
    is_conv = ctx.node.op_type == "ConvInteger"
    with ctx.in_fp32(_WHOLE):
        data = _centred(ctx, ctx.input(0), ctx.optional(2), 1)
        weights = _centred(ctx, ctx.input(1), ctx.optional(3), ctx.rank(ctx.input(1)) - 1 if is_conv else 0)
        # A convolution may be computed by a transform, which leaves whole numbers a little off.
        return ctx.cast(ctx.op.Round(_plain(ctx, "Conv" if is_conv else "MatMul", data, weights)), DT.INT32)


def _scaled_product(ctx: LoweringContext) -> Results:
    op = ctx.op
    if ctx.node.op_type == "DynamicQuantizeMatMul":
        data, scale, zero = ctx.write("DynamicQuantizeLinear", [ctx.input(0)], {}, 3)
        zeros, (weight_scale, bias) = (zero, ctx.optional(3)), (ctx.input(2), ctx.optional(4))
    else:
        data, scale, weight_scale, bias = ctx.input(0), ctx.input(2), ctx.input(3), ctx.optional(6)
        zeros = (ctx.optional(4), ctx.optional(5))  # type: ignore[assignment]
    dtype = ctx.dtype(weight_scale)
    with ctx.in_fp32(_WHOLE):
        left = op.Mul(ctx.cast(_centred(ctx, data, zeros[0]), dtype), scale)
        right = op.Mul(ctx.cast(_centred(ctx, ctx.input(1), zeros[1]), dtype), weight_scale)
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
