"""Takes apart the convolutions, products and activations that onnxruntime fused, for TensorRT to fuse."""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir

from pipeline.graph.lowering.context import DeclinedError, LoweringContext, Results
from pipeline.graph.lowering.rule import LoweringRule

_PARAMETERS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}


def _without_activation(site: LoweringContext, op: str) -> ir.Value:
    attributes = {
        name: attribute for name, attribute in site.node.attributes.items() if not name.startswith("activation")
    }
    return site.write(op, site.node.inputs[:3], attributes)[0]


def _parameter_names(site: LoweringContext) -> Sequence[str]:
    if (activation := site.attribute("activation")) and activation not in _PARAMETERS:
        raise DeclinedError(f"its activation, {activation}, is not known")
    return _PARAMETERS.get(activation, ())


def _activated(site: LoweringContext, value: ir.Value, parameters: dict[str, float]) -> ir.Value:
    activation = site.attribute("activation")
    return site.write(activation, [value], parameters)[0] if activation else value


def _conv(site: LoweringContext) -> Results:
    parameters = dict(zip(_parameter_names(site), site.attribute("activation_params", []), strict=False))
    result = _without_activation(site, "Conv")
    return _activated(site, site.op.Add(result, skip) if (skip := site.optional(3)) else result, parameters)


def _gemm(site: LoweringContext) -> Results:
    parameters = {name: site.attribute(f"activation_{name}") for name in _parameter_names(site)}
    return _activated(site, _without_activation(site, "Gemm"), parameters)


def _matmul(site: LoweringContext) -> Results:
    def arranged(value: ir.Value, side: str) -> ir.Value:
        if not (site.attribute(f"trans{side}") or site.attribute(f"transBatch{side}")) or site.rank(value) < 2:
            return value
        order = list(range(site.rank(value)))
        if site.attribute(f"transBatch{side}"):
            order = [*order[1:-1], 0, order[-1]]
        if site.attribute(f"trans{side}"):
            order[-2:] = order[-1], order[-2]
        return site.op.Transpose(value, perm=order)

    result, alpha = (
        site.op.MatMul(arranged(site.input(0), "A"), arranged(site.input(1), "B")),
        site.attribute("alpha", 1),
    )
    return result if alpha == 1 else site.op.Mul(result, alpha)


def _gelu(site: LoweringContext) -> Results:
    op, approximate = site.op, site.node.op_type == "FastGelu"
    x = op.Add(site.input(0), bias) if (bias := site.optional(1)) else site.input(0)
    if site.opsets.get("", 0) >= 20:
        return op.Gelu(x, approximate="tanh" if approximate else "none")
    if approximate:
        gain = math.sqrt(2 / math.pi)
        curve = op.Tanh(op.Mul(x, op.Add(op.Mul(op.Mul(x, 0.044715 * gain), x), gain)))
    else:
        curve = op.Erf(op.Div(x, math.sqrt(2)))
    return op.Mul(op.Mul(x, 0.5), op.Add(curve, 1))


def _quick_gelu(site: LoweringContext) -> Results:
    x, alpha = site.input(0), site.attribute("alpha", 1.702)
    return site.op.Mul(x, site.op.Sigmoid(x if alpha == 1 else site.op.Mul(x, alpha)))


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
