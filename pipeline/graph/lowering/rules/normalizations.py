"""Writes out normalizations: those that onnxruntime fused, and those over an instance, a group or the batch."""

from __future__ import annotations

import onnx_ir as ir

from pipeline.graph.edit import DT
from pipeline.graph.lowering.context import LoweringContext, Results
from pipeline.graph.lowering.rule import LoweringRule

_SQUARES = "sums the squares of a normalization"


def _by_squares(site: LoweringContext, x: ir.Value, axes: list[int], epsilon: float) -> ir.Value:
    op = site.op
    with site.in_fp32(_SQUARES):
        wide = site.cast(x, DT.FLOAT)
        root = op.Sqrt(op.Add(op.ReduceMean(op.Mul(wide, wide), axes=axes), epsilon))
        return site.cast(op.Div(wide, root), site.dtype(x))


def _layer_norm(site: LoweringContext, x: ir.Value, gain: ir.Value, shift: ir.Value | None) -> ir.Value:
    op, epsilon = site.op, site.attribute("epsilon", 1e-12)
    if site.opsets.get("", 0) >= 17:
        return op.LayerNormalization(x, gain, shift, epsilon=epsilon)
    result = op.Mul(_by_squares(site, op.Sub(x, op.ReduceMean(x, axes=[-1])), [-1], epsilon), gain)
    return op.Add(result, shift) if shift else result


def _simplified(site: LoweringContext) -> Results:
    x, axis = site.input(0), site.attribute("axis", -1)
    axes = list(range(axis if axis < 0 else axis - site.rank(x), 0))
    return site.op.Mul(_by_squares(site, x, axes, site.attribute("epsilon", 1e-5)), site.input(1))


def _with_skip(site: LoweringContext) -> Results:
    is_simplified = "Simplified" in site.node.op_type
    total = site.op.Add(site.input(0), site.input(1))
    total = site.op.Add(total, bias) if (bias := site.optional(3 if is_simplified else 4)) else total
    if is_simplified:
        result = site.op.Mul(_by_squares(site, total, [-1], site.attribute("epsilon", 1e-12)), site.input(2))
    else:
        result = _layer_norm(site, total, site.input(2), site.optional(3))
    return result, None, None, total


def _with_embedding(site: LoweringContext) -> Results:
    op, tokens = site.op, site.input(0)
    positions = site.optional(8) or site.count(tokens, 1)
    total = op.Add(op.Gather(site.input(2), tokens), op.Gather(site.input(3), positions))
    if segments := site.optional(1):
        total = op.Add(total, op.Gather(site.input(4), segments))
    mask = site.optional(7)
    counted = site.cast(op.Equal(mask, 1), DT.INT32) if mask else op.Mul(tokens, 0)
    lengths = op.ReduceSum(counted, axes=[1], keepdims=0)
    return _layer_norm(site, total, site.input(5), site.optional(6)), lengths, total


def _standardized(site: LoweringContext, x: ir.Value, axes: list[int]) -> ir.Value:
    op = site.op
    with site.in_fp32(_SQUARES):
        wide = site.cast(x, DT.FLOAT)
        unit = _by_squares(site, op.Sub(wide, op.ReduceMean(wide, axes=axes)), axes, site.attribute("epsilon", 1e-5))
        return site.cast(unit, site.dtype(x))


def _scaled_and_shifted(site: LoweringContext, unit: ir.Value, rank: int) -> ir.Value:
    gain, shift = (site.reshape(site.input(index), [-1] + [1] * (rank - 2)) for index in (1, 2))
    return site.op.Add(site.op.Mul(unit, gain), shift)


def _by_instance(site: LoweringContext) -> Results:
    x = site.input(0)
    unit = _standardized(site, site.reshape(x, [0, 0, -1]), [2])
    return site.reshape(_scaled_and_shifted(site, unit, 3), site.dims(x))


def _by_group(site: LoweringContext) -> Results:
    x = site.input(0)
    unit = _standardized(site, site.reshape(x, [0, site.attribute("num_groups"), -1]), [2])
    # The gains are one for each group before opset 21, and one for each channel from then on.
    rows = site.reshape(unit, [0], site.dims(site.input(1)), [-1])
    return site.reshape(_scaled_and_shifted(site, rows, 3), site.dims(x))


def _by_batch(site: LoweringContext) -> Results:
    if not site.attribute("training_mode"):
        return None
    op, x, momentum = site.op, site.input(0), site.attribute("momentum", 0.9)
    axes, column = [0, *range(2, site.rank(x))], [-1] + [1] * (site.rank(x) - 2)
    centred = op.Sub(x, mean := op.ReduceMean(x, axes=axes))
    variance = op.ReduceMean(op.Mul(centred, centred), axes=axes)
    unit = op.Div(centred, op.Sqrt(op.Add(variance, site.attribute("epsilon", 1e-5))))
    running = [
        op.Add(op.Mul(site.input(index), momentum), op.Mul(site.reshape(now, [-1]), 1 - momentum))
        for index, now in ((3, mean), (4, variance))
    ]
    return op.Add(op.Mul(unit, site.reshape(site.input(1), column)), site.reshape(site.input(2), column)), *running


RULE = LoweringRule(
    "normalizations",
    "its sums and its normalization as separate operators",
    {
        "SimplifiedLayerNormalization": _simplified,
        "com.microsoft.SkipLayerNormalization": _with_skip,
        "com.microsoft.SkipSimplifiedLayerNormalization": _with_skip,
        "com.microsoft.EmbedLayerNormalization": _with_embedding,
        "GroupNormalization": _by_group,
        "InstanceNormalization": _by_instance,
        "BatchNormalization": _by_batch,
    },
)
