"""Replaces onnxruntime's attention operators and its rotary embedding. ONNX's own have function bodies."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import DT
from pipeline.graph.lowering.rule import DeclinedError, LoweringContext, LoweringRule, Results


def _split_heads(ctx: LoweringContext, value: ir.Value, heads: int) -> ir.Value:
    """Rearrange from [batch, tokens, heads x width] to [batch, heads, tokens, width]."""
    return ctx.op.Transpose(ctx.reshape(value, [0, 0, heads, ctx.size(value, 2) // heads]), perm=[0, 2, 1, 3])


def _join_heads(ctx: LoweringContext, value: ir.Value) -> ir.Value:
    """Rearrange from [batch, heads, tokens, width] to [batch, tokens, heads x width]."""
    width = ctx.size(value, 1) * ctx.size(value, 3)
    return ctx.reshape(ctx.op.Transpose(value, perm=[0, 2, 1, 3]), [0, 0, width])


def _rotated(
    ctx: LoweringContext, x: ir.Value, positions: ir.Value, tables: list[ir.Value], *, interleaved: bool
) -> ir.Value:
    """Rotate x of [batch, heads, tokens, width] by the tables' angles at positions of [batch, tokens]."""
    op, half, width = ctx.op, ctx.size(tables[0], 1), ctx.size(x, 3)
    cos, sin = (op.Unsqueeze(op.Gather(table, positions), axes=[1]) for table in tables)
    bounds = ((0, 2 * half, 2), (1, 2 * half, 2)) if interleaved else ((0, half, 1), (half, 2 * half, 1))
    real, imaginary = (ctx.slice(x, 3, *part) for part in bounds)
    turned = [op.Sub(op.Mul(real, cos), op.Mul(imaginary, sin)), op.Add(op.Mul(real, sin), op.Mul(imaginary, cos))]
    if interleaved:
        turned = [
            ctx.reshape(op.Concat(*(op.Unsqueeze(part, axes=[4]) for part in turned), axis=4), [0, 0, 0, 2 * half])
        ]
    return op.Concat(*turned, *([ctx.slice(x, 3, 2 * half)] if 2 * half < width else []), axis=3)


def _rotary(ctx: LoweringContext) -> Results:
    if ctx.attribute("is_packed_batching"):
        raise DeclinedError("its replacement does not cover is_packed_batching")
    x, positions, tables = ctx.input(0), ctx.input(1), [ctx.input(2), ctx.input(3)]
    if turning := ctx.attribute("rotary_embedding_dim"):
        tables = [ctx.slice(table, 1, 0, turning // 2) for table in tables]
    is_flat = ctx.rank(x) == 3
    if is_flat:
        x = _split_heads(ctx, x, ctx.attribute("num_heads") or ctx.size(x, 2) // (2 * ctx.size(tables[0], 1)))
    if ctx.rank(positions) < 2:  # that of the first token
        positions = ctx.op.Unsqueeze(ctx.op.Add(ctx.count(x, 2), positions), axes=[0])
    result = _rotated(ctx, x, positions, tables, interleaved=bool(ctx.attribute("interleaved")))
    return _join_heads(ctx, result) if is_flat else result


def _decline_options(ctx: LoweringContext, attributes: tuple[str, ...], inputs: dict[int, str]) -> None:
    used = [name for name in attributes if ctx.attribute(name, 0) > 0]
    used += [name for index, name in inputs.items() if ctx.optional(index)]
    if used:
        raise DeclinedError(f"its replacement does not cover {', '.join(used)}")


def _parts(ctx: LoweringContext, value: ir.Value, widths: list[int]) -> list[ir.Value]:
    edges = [0, *itertools.accumulate(widths)]
    return [ctx.slice(value, -1, start, end) for start, end in itertools.pairwise(edges)]


def _scores(ctx: LoweringContext, query: ir.Value, key: ir.Value) -> ir.Value:
    scale = ctx.attribute("scale") or 1 / math.sqrt(ctx.size(query, 3))
    return ctx.op.MatMul(ctx.op.Mul(query, scale), ctx.op.Transpose(key, perm=[0, 1, 3, 2]))


def _hidden(ctx: LoweringContext, scores: ir.Value, is_hidden: ir.Value) -> ir.Value:
    return ctx.op.Where(is_hidden, -math.inf, scores)


def _padding(ctx: LoweringContext, mask: ir.Value, query: ir.Value, key: ir.Value) -> ir.Value:
    """Mark the keys to leave out, in a mask of four axes."""
    op = ctx.op
    if ctx.rank(mask) in (2, 3):
        return op.Unsqueeze(op.Less(mask, 1), axes=[1, 2] if ctx.rank(mask) == 2 else [1])
    pairs = zip(ctx.analysis.at_corners(mask), ctx.analysis.at_corners(query), strict=True)
    if any(one.shape != other.shape[:1] for one, other in pairs):
        raise DeclinedError("its mask is neither a length for each sequence nor a flag for each token")
    return op.GreaterOrEqual(ctx.count(key, 2), ctx.reshape(ctx.cast(mask, DT.INT64), [-1, 1, 1, 1]))


def _future(ctx: LoweringContext, query: ir.Value, key: ir.Value, past: ir.Value | None) -> ir.Value:
    """Mark the keys that come after each query.

    As in onnxruntime, the first query meets the first key after the cache, and the last query sees every key.
    """
    op, queries = ctx.op, ctx.count(query, 2)
    newest = op.Add(queries, ctx.dims(past, -2, -1)) if past else queries
    newest = op.Where(op.Less(queries, op.Sub(ctx.dims(query, 2, 3), 1)), newest, ctx.dims(key, 2, 3))
    return op.Greater(ctx.count(key, 2), op.Unsqueeze(newest, axes=[1]))


def _attend(
    ctx: LoweringContext,
    heads: Sequence[ir.Value],
    *,
    mask: ir.Value | None,
    bias: ir.Value | None,
    past: ir.Value | None,
) -> ir.Value:
    op, (query, key, value) = ctx.op, heads
    scores = _scores(ctx, query, key)
    scores = op.Add(scores, bias) if bias else scores
    if mask:
        penalty = ctx.constant(ctx.attribute("mask_filter_value", -10000.0), ctx.dtype(scores))
        scores = op.Add(scores, op.Where(_padding(ctx, mask, query, key), penalty, 0))
    if ctx.attribute("unidirectional"):
        scores = _hidden(ctx, scores, _future(ctx, query, key, past))
    return _join_heads(ctx, op.MatMul(op.Softmax(scores, axis=-1), value))


def _with_projection(ctx: LoweringContext) -> Results:
    _decline_options(ctx, ("do_rotary", "past_present_share_buffer"), {})
    op, weights, bias = ctx.op, ctx.input(1), ctx.optional(2)
    widths = ctx.attribute("qkv_hidden_sizes") or [ctx.size(weights, 1) // 3] * 3
    projected = op.MatMul(ctx.input(0), weights)
    parts = _parts(ctx, op.Add(projected, bias) if bias else projected, widths)
    query, key, value = (_split_heads(ctx, part, ctx.attribute("num_heads")) for part in parts)
    if past := ctx.optional(4):
        key, value = (op.Concat(op.Gather(past, index), new, axis=2) for index, new in enumerate((key, value)))
    present = (
        op.Concat(*(op.Unsqueeze(tensor, axes=[0]) for tensor in (key, value)), axis=0) if ctx.is_read(1) else None
    )
    return _attend(ctx, (query, key, value), mask=ctx.optional(3), bias=ctx.optional(5), past=past), present


def _multi_head(ctx: LoweringContext) -> Results:
    _decline_options(ctx, (), {8: "past_sequence_length", 9: "cache_indirection"})
    op, heads = ctx.op, ctx.attribute("num_heads")
    qkv = [value for value in ctx.node.inputs[:3] if value is not None]
    if len(qkv) < 3:  # packed as [batch, tokens, heads, 2 or 3, width]
        packed = qkv.pop()
        width = heads * ctx.size(packed, 4)
        qkv += [ctx.reshape(op.Gather(packed, index, axis=3), [0, 0, width]) for index in range(3 - len(qkv))]
    if bias := ctx.optional(3):
        widths = [
            math.prod(ctx.size(tensor, axis) for axis in ((2,) if ctx.rank(tensor) == 3 else (1, 3))) for tensor in qkv
        ]
        pairs = zip(qkv, _parts(ctx, bias, widths), strict=True)
        qkv = [op.Add(tensor, part) if ctx.rank(tensor) == 3 else tensor for tensor, part in pairs]
    query, key, value = (_split_heads(ctx, tensor, heads) if ctx.rank(tensor) == 3 else tensor for tensor in qkv)
    if past := ctx.optional(6):
        key, value = op.Concat(past, key, axis=2), op.Concat(ctx.input(7), value, axis=2)
    return _attend(ctx, (query, key, value), mask=ctx.optional(4), bias=ctx.optional(5), past=past), key, value


def _cache_grows(ctx: LoweringContext, past: ir.Value, new: ir.Value) -> bool:
    """Tell whether the node appends to its cache, or fills one of fixed length that has room left."""
    corners = zip(*map(ctx.analysis.at_corners, (ctx.input(6), past, new)), strict=False)
    sizes = [(total.value, old.shape[2], fresh.shape[2]) for total, old, fresh in corners]
    if sizes and all(total is not None and total.item() == old + fresh for total, old, fresh in sizes):
        return True
    if sizes and all(total is not None and total.item() <= old for total, old, _ in sizes):
        return False
    raise DeclinedError("its total_sequence_length must be the cache's length plus the tokens', in every profile")


def _written(ctx: LoweringContext, past: ir.Value | None, new: ir.Value, start: ir.Value) -> ir.Value:
    """Return the cache with each sequence's new entries at its own `start`, and zeros after them."""
    op = ctx.op
    if past is None:
        return new
    cache = op.Concat(past, new, axis=2) if _cache_grows(ctx, past, new) else past
    offsets = op.Unsqueeze(op.Sub(ctx.count(cache, 2), start), axes=[1, 3])
    last = op.Sub(ctx.dims(new, 2, 3), 1)
    placed = op.GatherElements(new, op.Expand(op.Max(op.Min(offsets, last), 0), op.Shape(cache)), axis=2)
    return op.Where(op.Less(offsets, 0), cache, op.Where(op.Greater(offsets, last), 0, placed))


def _within_window(
    ctx: LoweringContext, scores: ir.Value, value: ir.Value, positions: ir.Value, lengths: ir.Value
) -> ir.Value:
    """Attend from each position to the real keys up to it, or to those of them that its window covers."""
    op, keys, window = ctx.op, ctx.count(value, 2), ctx.attribute("local_window_size", -1)
    newest = op.Unsqueeze(op.Min(positions, op.Sub(lengths, 1)), axes=[1, 3])
    scores = _hidden(ctx, scores, op.Greater(keys, newest))
    if window <= 0:
        return op.MatMul(op.Softmax(scores, axis=-1), value)
    # The window of a padding token may hold no real key. It gives zeros, and keeps one key to spare Softmax a NaN.
    oldest = op.Unsqueeze(op.Sub(positions, window - 1), axes=[1, 3])
    scores = _hidden(ctx, scores, op.Less(keys, op.Min(oldest, newest)))
    return op.Where(op.Greater(oldest, newest), 0, op.MatMul(op.Softmax(scores, axis=-1), value))


def _grouped(ctx: LoweringContext) -> Results:
    options = ("smooth_softmax", "qk_output", "kv_cache_bit_width", "sliding_window_cache")
    extras = {11: "head_sink", 12: "k_scale", 13: "v_scale", 14: "q_norm_weight", 16: "query_seqlens"}
    _decline_options(ctx, options, extras)
    if not ctx.attribute("causal", 1):
        raise DeclinedError("its replacement does not cover causal=0")
    op, heads, shared = ctx.op, ctx.attribute("num_heads"), ctx.attribute("kv_num_heads")
    qkv = [value for value in ctx.node.inputs[:3] if value is not None]
    if len(qkv) == 1:
        width = ctx.size(qkv[0], 2) // (heads + 2 * shared)
        qkv = _parts(ctx, qkv[0], [heads * width, shared * width, shared * width])
    query, key, value = map(_split_heads, [ctx] * 3, qkv, (heads, shared, shared))
    lengths = op.Add(ctx.reshape(ctx.cast(ctx.input(5), DT.INT64), [-1, 1]), 1)
    start = op.Max(op.Sub(lengths, ctx.dims(query, 2, 3)), 0)  # a first prompt may be padded on the right
    token_positions = op.Add(start, ctx.count(query, 2))
    if ctx.attribute("do_rotary"):
        tables, interleaved = [ctx.input(7), ctx.input(8)], bool(ctx.attribute("rotary_interleaved"))
        positions = ctx.optional(9) or token_positions
        query, key = (_rotated(ctx, tensor, positions, tables, interleaved=interleaved) for tensor in (query, key))
    key, value = _written(ctx, ctx.optional(3), key, start), _written(ctx, ctx.optional(4), value, start)
    owners = np.arange(heads) // (heads // shared)
    scores = _scores(ctx, query, op.Gather(key, owners, axis=1))
    if cap := ctx.attribute("softcap"):
        scores = op.Mul(op.Tanh(op.Div(scores, cap)), cap)
    scores = op.Add(scores, bias) if (bias := ctx.optional(10)) else scores
    return (
        _join_heads(ctx, _within_window(ctx, scores, op.Gather(value, owners, axis=1), token_positions, lengths)),
        key,
        value,
    )


ROTARY = LoweringRule("rotary", "table look-ups and products", {"com.microsoft.RotaryEmbedding": _rotary})
ATTENTION = LoweringRule(
    "fused_attention",
    "products and a softmax",
    {
        "com.microsoft.Attention": _with_projection,
        "com.microsoft.MultiHeadAttention": _multi_head,
        "com.microsoft.GroupQueryAttention": _grouped,
    },
)
