"""Takes apart the convolutions, products and activations that onnxruntime fused, for TensorRT to fuse."""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir

from pipeline.graph.lowering.rule import DeclinedError, LoweringContext, LoweringRule, Results

_PARAMETERS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}


def _without_activation(ctx: LoweringContext, op: str) -> ir.Value:
    attributes = {
        name: attribute for name, attribute in ctx.node.attributes.items() if not name.startswith("activation")
    }
    return ctx.write(op, ctx.node.inputs[:3], attributes)[0]


def _parameter_names(ctx: LoweringContext) -> Sequence[str]:
    if (activation := ctx.attribute("activation")) and activation not in _PARAMETERS:
        raise DeclinedError(f"its activation, {activation}, is not known")
    return _PARAMETERS.get(activation, ())


def _activated(ctx: LoweringContext, value: ir.Value, parameters: dict[str, float]) -> ir.Value:
    activation = ctx.attribute("activation")
    return ctx.write(activation, [value], parameters)[0] if activation else value


def _conv(ctx: LoweringContext) -> Results:
    parameters = dict(zip(_parameter_names(ctx), ctx.attribute("activation_params", []), strict=False))
    result = _without_activation(ctx, "Conv")
    return _activated(ctx, ctx.op.Add(result, skip) if (skip := ctx.optional(3)) else result, parameters)


def _gemm(ctx: LoweringContext) -> Results:
    parameters = {name: ctx.attribute(f"activation_{name}") for name in _parameter_names(ctx)}
    return _activated(ctx, _without_activation(ctx, "Gemm"), parameters)


def _matmul(ctx: LoweringContext) -> Results:
    def arranged(value: ir.Value, side: str) -> ir.Value:
        if not (ctx.attribute(f"trans{side}") or ctx.attribute(f"transBatch{side}")) or ctx.rank(value) < 2:
            return value
        order = list(range(ctx.rank(value)))
        if ctx.attribute(f"transBatch{side}"):
            order = [*order[1:-1], 0, order[-1]]
        if ctx.attribute(f"trans{side}"):
            order[-2:] = order[-1], order[-2]
        return ctx.op.Transpose(value, perm=order)

    result, alpha = (
        ctx.op.MatMul(arranged(ctx.input(0), "A"), arranged(ctx.input(1), "B")),
        ctx.attribute("alpha", 1),
    )
    return result if alpha == 1 else ctx.op.Mul(result, alpha)


def _gelu(ctx: LoweringContext) -> Results:
    op, approximate = ctx.op, ctx.node.op_type == "FastGelu"
    x = op.Add(ctx.input(0), bias) if (bias := ctx.optional(1)) else ctx.input(0)
    if ctx.opsets.get("", 0) >= 20:
        return op.Gelu(x, approximate="tanh" if approximate else "none")
    if approximate:
        gain = math.sqrt(2 / math.pi)
        curve = op.Tanh(op.Mul(x, op.Add(op.Mul(op.Mul(x, 0.044715 * gain), x), gain)))
    else:
        curve = op.Erf(op.Div(x, math.sqrt(2)))
    return op.Mul(op.Mul(x, 0.5), op.Add(curve, 1))


def _quick_gelu(ctx: LoweringContext) -> Results:
    x, alpha = ctx.input(0), ctx.attribute("alpha", 1.702)
    return ctx.op.Mul(x, ctx.op.Sigmoid(x if alpha == 1 else ctx.op.Mul(x, alpha)))


RULE = LoweringRule(
    "fused_layers",
    "the operators that onnxruntime fused into it",
    {
        "com.microsoft.FusedConv": _conv,
        "com.microsoft.FusedGemm": _gemm,
        "com.microsoft.FusedMatMul": _matmul,
        "com.microsoft.Gelu": _gelu,
        "com.microsoft.BiasGelu": _gelu,
        "com.microsoft.FastGelu": _gelu,
        "com.microsoft.QuickGelu": _quick_gelu,
    },
)
