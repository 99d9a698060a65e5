"""Replaces onnxruntime's rotary embedding, which turns pairs of each head's features by an angle from a table."""

from __future__ import annotations

import onnx_ir as ir

from pipeline.graph.lowering.context import DeclinedError, LoweringContext, Results
from pipeline.graph.lowering.rule import LoweringRule


def split_heads(site: LoweringContext, value: ir.Value, heads: int) -> ir.Value:
    """Rearrange from [batch, tokens, heads x width] to [batch, heads, tokens, width]."""
    return site.op.Transpose(site.reshape(value, [0, 0, heads, site.size(value, 2) // heads]), perm=[0, 2, 1, 3])


def join_heads(site: LoweringContext, value: ir.Value) -> ir.Value:
    width = site.size(value, 1) * site.size(value, 3)
    return site.reshape(site.op.Transpose(value, perm=[0, 2, 1, 3]), [0, 0, width])


def rotated(
    site: LoweringContext, x: ir.Value, positions: ir.Value, tables: list[ir.Value], *, interleaved: bool
) -> ir.Value:
    """Rotate x of [batch, heads, tokens, width] by the tables' angles at positions of [batch, tokens]."""
    op, half, width = site.op, site.size(tables[0], 1), site.size(x, 3)
    cos, sin = (op.Unsqueeze(op.Gather(table, positions), axes=[1]) for table in tables)
    bounds = ((0, 2 * half, 2), (1, 2 * half, 2)) if interleaved else ((0, half, 1), (half, 2 * half, 1))
    real, imaginary = (site.slice(x, 3, *part) for part in bounds)
    turned = [op.Sub(op.Mul(real, cos), op.Mul(imaginary, sin)), op.Add(op.Mul(real, sin), op.Mul(imaginary, cos))]
    if interleaved:
        turned = [
            site.reshape(op.Concat(*(op.Unsqueeze(part, axes=[4]) for part in turned), axis=4), [0, 0, 0, 2 * half])
        ]
    return op.Concat(*turned, *([site.slice(x, 3, 2 * half)] if 2 * half < width else []), axis=3)


def _rotary(site: LoweringContext) -> Results:
    if site.attribute("is_packed_batching"):
        raise DeclinedError("its replacement does not cover is_packed_batching")
    x, positions, tables = site.input(0), site.input(1), [site.input(2), site.input(3)]
    if turning := site.attribute("rotary_embedding_dim"):
        tables = [site.slice(table, 1, 0, turning // 2) for table in tables]
    is_flat = site.rank(x) == 3
    if is_flat:
        x = split_heads(site, x, site.attribute("num_heads") or site.size(x, 2) // (2 * site.size(tables[0], 1)))
    if site.rank(positions) < 2:  # that of the first token
        positions = site.op.Unsqueeze(site.op.Add(site.count(x, 2), positions), axes=[0])
    result = rotated(site, x, positions, tables, interleaved=bool(site.attribute("interleaved")))
    return join_heads(site, result) if is_flat else result


RULE = LoweringRule("rotary", "table look-ups and products", {"com.microsoft.RotaryEmbedding": _rotary})
