"""Writes linear maps along one axis in which each result reads few elements: resampling, pooling, folding."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from pipeline.graph.lowering.rule import LoweringContext


def along(ctx: LoweringContext, numbers: np.ndarray, value: ir.Value, axis: int) -> np.ndarray:
    """Shape the numbers so that their first axis meets this axis of the value."""
    return numbers.reshape(numbers.shape + (1,) * (ctx.rank(value) - 1 - axis))


def weighted(ctx: LoweringContext, value: ir.Value, axis: int, indices: np.ndarray, weights: np.ndarray) -> ir.Value:
    """Compute result[i] = sum over j of value[indices[i, j]] * weights[i, j]."""
    op = ctx.op
    indices = np.clip(indices, 0, ctx.size(value, axis) - 1).astype(np.int64)
    if weights.shape[1] == 1 and (weights == 1).all():
        return op.Gather(value, indices[:, 0], axis=axis)
    factors = along(ctx, weights, value, axis).astype(ctx.dtype(value).numpy())
    terms = op.Mul(op.Gather(value, indices, axis=axis), factors)
    if not factors.all():  # a tap of weight 0 may read an infinity, and 0 x inf is NaN
        terms = op.Where(factors != 0, terms, 0)
    return op.ReduceSum(terms, axes=[axis + 1], keepdims=0)
