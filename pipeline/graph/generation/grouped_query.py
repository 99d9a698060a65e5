"""Writes onnxruntime's GroupQueryAttention, which holds its own cache and rotary embedding, in the fixed-cache form."""

from __future__ import annotations

import math

import onnx_ir as ir

from pipeline.graph.edit import DT, attribute, constant, is_op, operand, weights_of
from pipeline.graph.generation.cache_writer import CacheWriter
from pipeline.graph.generation.position_tables import DistanceBias
from pipeline.graph.generation.tracing import CannotConvertError, DecoderTrace
from pipeline.graph.vision.writer import NodeWriter

_UNCOVERED_ATTRIBUTES = ("softcap", "smooth_softmax", "qk_output", "kv_cache_bit_width", "sliding_window_cache")
_FIRST_UNCOVERED_INPUT = 10  # a bias, then sinks, scales of a quantized cache and norms


def projections(node: ir.Node) -> list[ir.Value]:
    """Returns the node's queries, keys and values, or the one tensor that holds all three."""
    return [value for value in node.inputs[:3] if value is not None]


def declare_cache_sizes(node: ir.Node) -> None:
    """Writes numbers for the heads and the width in the shapes of the node's caches. onnxruntime-genai leaves names."""
    depths = []
    for reader in node.outputs[0].consumers():
        weights = weights_of(reader.inputs[1]) if is_op(reader, "MatMul") else None
        depths.append(attribute(reader, "K") if weights is None else len(weights))
    for cache in node.inputs[3:5]:
        if cache and cache.is_graph_input() and cache.shape and len(cache.shape) == 4 and any(depths):
            width = next(filter(None, depths)) // attribute(node, "num_heads")
            cache.shape = ir.Shape([cache.shape[0], attribute(node, "kv_num_heads"), cache.shape[2], width])


def write_grouped_query(
    node: ir.Node,
    copies: list[ir.Value],
    *,
    trace: DecoderTrace,
    write: NodeWriter,
    cache: CacheWriter,
    max_length: int,
) -> ir.Value:
    """Returns the node's first result, made from the `copies` of its `projections`."""
    uncovered = [name for name in _UNCOVERED_ATTRIBUTES if attribute(node, name, 0) > 0]
    uncovered += [f"the input '{value.name}'" for value in node.inputs[_FIRST_UNCOVERED_INPUT:] if value]
    if uncovered:
        raise CannotConvertError(node, f"uses {uncovered[0]}")
    heads, cached_heads = attribute(node, "num_heads"), attribute(node, "kv_num_heads")
    width = trace.shape(node.outputs[0])[-1].factor // heads
    if len(copies) == 1:
        edges = [count * width for count in (0, heads, heads + cached_heads, heads + 2 * cached_heads)]
        copies = [write.slice(copies[0], 2, edges[index], edges[index + 1]) for index in range(3)]
    queries, keys, values = (
        write("Transpose", write.reshape(value, 0, count, width), perm=[0, 2, 1, 3])
        for value, count in zip(copies, (heads, cached_heads, cached_heads), strict=True)
    )
    if attribute(node, "do_rotary"):
        tables = [_angle_table(node, index, write, max_length) for index in (7, 8)]
        assert tables[0].shape is not None
        options = {"interleaved": attribute(node, "rotary_interleaved", 0)}
        options["rotary_embedding_dim"] = 2 * tables[0].shape.numpy()[1]
        queries, keys = (write("RotaryEmbedding", x, *tables, cache.positions, **options) for x in (queries, keys))
    window = attribute(node, "local_window_size", -1)
    keys = cache.cached(keys, "key", heads=cached_heads, width=width)
    values = cache.cached(values, "value", heads=cached_heads, width=width)
    mask = cache.causal_mask(DistanceBias(window if window > 0 else max_length), queries.dtype or DT.FLOAT)
    scale = attribute(node, "scale") or 1 / math.sqrt(width)
    attended = cache.attention((queries, keys, values), mask, heads=heads, width=width, scale=scale)
    return write.reshape(write("Transpose", attended, perm=[0, 2, 1, 3]), 0, heads * width)


def _angle_table(node: ir.Node, index: int, write: NodeWriter, max_length: int) -> ir.Value:
    """Returns the rows of the node's sines or cosines that the cache needs. Layers share them."""
    source = operand(node, index)
    if source is None or (table := constant(source)) is None:
        raise CannotConvertError(node, "has rotary tables that change as the text grows")
    if len(table) < max_length:
        fix = f"set generation.max_length={len(table)} or less."
        raise CannotConvertError(node, f"has rotary tables of only {len(table)} positions", fix)
    name = f"{source.name}/in_cache"
    return write.model.graph.initializers.get(name) or write.editor.constant(table[:max_length], name)
