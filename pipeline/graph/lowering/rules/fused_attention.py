"""Replaces onnxruntime's attention operators by products and a softmax. ONNX's own has a function body."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import DT
from pipeline.graph.lowering.context import DeclinedError, LoweringContext, Results
from pipeline.graph.lowering.rule import LoweringRule
from pipeline.graph.lowering.rules.rotary import join_heads, rotated, split_heads


def _decline_options(site: LoweringContext, attributes: tuple[str, ...], inputs: dict[int, str]) -> None:
    used = [name for name in attributes if site.attribute(name, 0) > 0]
    used += [name for index, name in inputs.items() if site.optional(index)]
    if used:
        raise DeclinedError(f"its replacement does not cover {', '.join(used)}")


def _parts(site: LoweringContext, value: ir.Value, widths: list[int]) -> list[ir.Value]:
    edges = [0, *itertools.accumulate(widths)]
    return [site.slice(value, -1, start, end) for start, end in itertools.pairwise(edges)]


def _scores(site: LoweringContext, query: ir.Value, key: ir.Value) -> ir.Value:
    scale = site.attribute("scale") or 1 / math.sqrt(site.size(query, 3))
    return site.op.MatMul(site.op.Mul(query, scale), site.op.Transpose(key, perm=[0, 1, 3, 2]))


def _hidden(site: LoweringContext, scores: ir.Value, is_hidden: ir.Value) -> ir.Value:
    return site.op.Where(is_hidden, -math.inf, scores)


def _padding(site: LoweringContext, mask: ir.Value, query: ir.Value, key: ir.Value) -> ir.Value:
    """Mark the keys to leave out, in a mask of four axes."""
    op = site.op
    if site.rank(mask) in (2, 3):
        return op.Unsqueeze(op.Less(mask, 1), axes=[1, 2] if site.rank(mask) == 2 else [1])
    pairs = zip(site.known.at_corners(mask), site.known.at_corners(query), strict=True)
    if any(one.shape != other.shape[:1] for one, other in pairs):
        raise DeclinedError("its mask is neither a length for each sequence nor a flag for each token")
    return op.GreaterOrEqual(site.count(key, 2), site.reshape(site.cast(mask, DT.INT64), [-1, 1, 1, 1]))


def _future(site: LoweringContext, query: ir.Value, key: ir.Value, past: ir.Value | None) -> ir.Value:
    """Mark the keys that come after each query.

    As in onnxruntime, the first query meets the first key after the cache, and the last query sees every key.
    """
    op, queries = site.op, site.count(query, 2)
    newest = op.Add(queries, site.dims(past, -2, -1)) if past else queries
    newest = op.Where(op.Less(queries, op.Sub(site.dims(query, 2, 3), 1)), newest, site.dims(key, 2, 3))
    return op.Greater(site.count(key, 2), op.Unsqueeze(newest, axes=[1]))


def _attend(
    site: LoweringContext,
    heads: Sequence[ir.Value],
    *,
    mask: ir.Value | None,
    bias: ir.Value | None,
    past: ir.Value | None,
) -> ir.Value:
    op, (query, key, value) = site.op, heads
    scores = _scores(site, query, key)
    scores = op.Add(scores, bias) if bias else scores
    if mask:
        penalty = site.constant(site.attribute("mask_filter_value", -10000.0), site.dtype(scores))
        scores = op.Add(scores, op.Where(_padding(site, mask, query, key), penalty, 0))
    if site.attribute("unidirectional"):
        scores = _hidden(site, scores, _future(site, query, key, past))
    return join_heads(site, op.MatMul(op.Softmax(scores, axis=-1), value))


def _with_projection(site: LoweringContext) -> Results:
    _decline_options(site, ("do_rotary", "past_present_share_buffer"), {})
    op, weights, bias = site.op, site.input(1), site.optional(2)
    widths = site.attribute("qkv_hidden_sizes") or [site.size(weights, 1) // 3] * 3
    projected = op.MatMul(site.input(0), weights)
    parts = _parts(site, op.Add(projected, bias) if bias else projected, widths)
    query, key, value = (split_heads(site, part, site.attribute("num_heads")) for part in parts)
    if past := site.optional(4):
        key, value = (op.Concat(op.Gather(past, index), new, axis=2) for index, new in enumerate((key, value)))
    present = (
        op.Concat(*(op.Unsqueeze(tensor, axes=[0]) for tensor in (key, value)), axis=0) if site.is_read(1) else None
    )
    return _attend(site, (query, key, value), mask=site.optional(3), bias=site.optional(5), past=past), present


def _multi_head(site: LoweringContext) -> Results:
    _decline_options(site, (), {8: "past_sequence_length", 9: "cache_indirection"})
    op, heads = site.op, site.attribute("num_heads")
    qkv = [value for value in site.node.inputs[:3] if value is not None]
    if len(qkv) < 3:  # packed as [batch, tokens, heads, 2 or 3, width]
        packed = qkv.pop()
        width = heads * site.size(packed, 4)
        qkv += [site.reshape(op.Gather(packed, index, axis=3), [0, 0, width]) for index in range(3 - len(qkv))]
    if bias := site.optional(3):
        widths = [
            math.prod(site.size(tensor, axis) for axis in ((2,) if site.rank(tensor) == 3 else (1, 3)))
            for tensor in qkv
        ]
        pairs = zip(qkv, _parts(site, bias, widths), strict=True)
        qkv = [op.Add(tensor, part) if site.rank(tensor) == 3 else tensor for tensor, part in pairs]
    query, key, value = (split_heads(site, tensor, heads) if site.rank(tensor) == 3 else tensor for tensor in qkv)
    if past := site.optional(6):
        key, value = op.Concat(past, key, axis=2), op.Concat(site.input(7), value, axis=2)
    return _attend(site, (query, key, value), mask=site.optional(4), bias=site.optional(5), past=past), key, value


def _cache_grows(site: LoweringContext, past: ir.Value, new: ir.Value) -> bool:
    """Tell whether the node appends to its cache, or fills one of fixed length that has room left."""
    corners = zip(*map(site.known.at_corners, (site.input(6), past, new)), strict=False)
    sizes = [(total.value, old.shape[2], fresh.shape[2]) for total, old, fresh in corners]
    if sizes and all(total is not None and total.item() == old + fresh for total, old, fresh in sizes):
        return True
    if sizes and all(total is not None and total.item() <= old for total, old, _ in sizes):
        return False
    raise DeclinedError("its total_sequence_length must be the cache's length plus the tokens', in every profile")


def _written(site: LoweringContext, past: ir.Value | None, new: ir.Value, start: ir.Value) -> ir.Value:
    """Return the cache with each sequence's new entries at its own `start`, and zeros after them."""
    op = site.op
    if past is None:
        return new
    cache = op.Concat(past, new, axis=2) if _cache_grows(site, past, new) else past
    offsets = op.Unsqueeze(op.Sub(site.count(cache, 2), start), axes=[1, 3])
    last = op.Sub(site.dims(new, 2, 3), 1)
    placed = op.GatherElements(new, op.Expand(op.Max(op.Min(offsets, last), 0), op.Shape(cache)), axis=2)
    return op.Where(op.Less(offsets, 0), cache, op.Where(op.Greater(offsets, last), 0, placed))


def _within_window(
    site: LoweringContext, scores: ir.Value, value: ir.Value, positions: ir.Value, lengths: ir.Value
) -> ir.Value:
    """Attend from each position to the real keys up to it, or to those of them that its window covers."""
    op, keys, window = site.op, site.count(value, 2), site.attribute("local_window_size", -1)
    newest = op.Unsqueeze(op.Min(positions, op.Sub(lengths, 1)), axes=[1, 3])
    scores = _hidden(site, scores, op.Greater(keys, newest))
    if window <= 0:
        return op.MatMul(op.Softmax(scores, axis=-1), value)
    # The window of a padding token may hold no real key. It gives zeros, and keeps one key to spare Softmax a NaN.
    oldest = op.Unsqueeze(op.Sub(positions, window - 1), axes=[1, 3])
    scores = _hidden(site, scores, op.Less(keys, op.Min(oldest, newest)))
    return op.Where(op.Greater(oldest, newest), 0, op.MatMul(op.Softmax(scores, axis=-1), value))


def _grouped(site: LoweringContext) -> Results:
    options = ("smooth_softmax", "qk_output", "kv_cache_bit_width", "sliding_window_cache")
    extras = {11: "head_sink", 12: "k_scale", 13: "v_scale", 14: "q_norm_weight", 16: "query_seqlens"}
    _decline_options(site, options, extras)
    if not site.attribute("causal", 1):
        raise DeclinedError("its replacement does not cover causal=0")
    op, heads, shared = site.op, site.attribute("num_heads"), site.attribute("kv_num_heads")
    qkv = [value for value in site.node.inputs[:3] if value is not None]
    if len(qkv) == 1:
        width = site.size(qkv[0], 2) // (heads + 2 * shared)
        qkv = _parts(site, qkv[0], [heads * width, shared * width, shared * width])
    query, key, value = map(split_heads, [site] * 3, qkv, (heads, shared, shared))
    lengths = op.Add(site.reshape(site.cast(site.input(5), DT.INT64), [-1, 1]), 1)
    start = op.Max(op.Sub(lengths, site.dims(query, 2, 3)), 0)  # a first prompt may be padded on the right
    own = op.Add(start, site.count(query, 2))
    if site.attribute("do_rotary"):
        tables, interleaved = [site.input(7), site.input(8)], bool(site.attribute("rotary_interleaved"))
        positions = site.optional(9) or own
        query, key = (rotated(site, tensor, positions, tables, interleaved=interleaved) for tensor in (query, key))
    key, value = _written(site, site.optional(3), key, start), _written(site, site.optional(4), value, start)
    owners = np.arange(heads) // (heads // shared)
    scores = _scores(site, query, op.Gather(key, owners, axis=1))
    if cap := site.attribute("softcap"):
        scores = op.Mul(op.Tanh(op.Div(scores, cap)), cap)
    scores = op.Add(scores, bias) if (bias := site.optional(10)) else scores
    return join_heads(site, _within_window(site, scores, op.Gather(value, owners, axis=1), own, lengths)), key, value


RULE = LoweringRule(
    "fused_attention",
    "products and a softmax",
    {
        "com.microsoft.Attention": _with_projection,
        "com.microsoft.MultiHeadAttention": _multi_head,
        "com.microsoft.GroupQueryAttention": _grouped,
    },
)
