"""Writes the nodes that the fixed-cache form adds to a decoder: its inputs, caches, masks and attentions."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from pipeline.core.record.generation import BATCH_AXIS, INPUT_IDS, LAST_INDEX, POSITION, TOKENS_AXIS, CacheTensor
from pipeline.graph.edit import DT
from pipeline.graph.generation.position_tables import DistanceBias, PositionTable
from pipeline.graph.vision.writer import NodeWriter

_FUSED_WIDTHS = range(16, 257, 8)  # TensorRT fails to build an Attention whose heads have any other
_MASKED = -10000  # far enough down for a softmax, and still in fp16's range once a score is added


def decoder_inputs() -> list[ir.Value]:
    """Returns the inputs that every fixed-cache decoder starts with."""
    shapes = {INPUT_IDS: [BATCH_AXIS, TOKENS_AXIS], POSITION: [BATCH_AXIS], LAST_INDEX: [BATCH_AXIS]}
    return [ir.val(name, DT.INT64, ir.Shape(shape)) for name, shape in shapes.items()]


def plain_attention(write: NodeWriter, qkv: Sequence[ir.Value], mask: ir.Value | None, scale: float) -> ir.Value:
    """Writes what Attention computes as two products and a softmax. The queries have as many heads as the keys."""
    queries, keys, values = qkv
    scores = write("MatMul", write("Mul", queries, scale), write("Transpose", keys, perm=[0, 1, 3, 2]))
    if mask is not None:
        scores = write("Where", mask, scores, -np.inf) if mask.dtype == DT.BOOL else write("Add", scores, mask)
    return write("MatMul", write("Softmax", scores, axis=-1), values)


class CacheWriter:
    """Appends to a graph whose first inputs are `decoder_inputs`. Masks and tables are shared between layers."""

    def __init__(self, write: NodeWriter, max_length: int) -> None:
        self._write, self._graph, self._max_length = write, write.model.graph, max_length
        self._token_ids, self._position, self._last_index = self._graph.inputs[:3]
        self._shared: dict[object, ir.Value] = {}
        self.caches: list[CacheTensor] = []

    @functools.cached_property
    def _token_count(self) -> ir.Value:
        return self._write("Shape", self._token_ids, start=1, end=2)

    @functools.cached_property
    def positions(self) -> ir.Value:
        """Returns the place of each token in the cache, as [batch, tokens]."""
        write = self._write
        offsets = write("Slice", write.integers(*range(self._max_length)), write.integers(0), self._token_count)
        return write("Add", write.reshape(self._position, 1), offsets)

    def table_rows(self, table: PositionTable, rank: int) -> ir.Value:
        """Returns each token's row of a table, with the batch first and at least `rank` axes."""
        write, rows = self._write, np.ascontiguousarray(table.rows[: self._max_length])
        inner_axes = max(table.axis - 1, rank - rows.ndim - 1, 0)
        key = (rows.dtype, rows.shape, rows.tobytes(), inner_axes)
        if key not in self._shared:
            dtype = DT.from_numpy(rows.dtype)
            if rows.ndim == 1 and np.array_equal(rows, np.arange(len(rows))):
                picked = write.cast(self.positions, dtype)
            else:
                picked = write("Gather", write.editor.constant(rows, "fixed_cache/by_position"), self.positions)
            if inner_axes:
                picked = write("Unsqueeze", picked, write.integers(*range(1, 1 + inner_axes)))
            self._shared[key] = picked
        return self._shared[key]

    def past_length(self, dtype: ir.DataType, rank: int) -> ir.Value:
        """Returns the number of tokens before each row's first, with the batch first and `rank` axes."""
        return self._write.cast(self._write.reshape(self._position, *[1] * (rank - 1)), dtype)

    def cached(self, new: ir.Value, kind: str, *, heads: int, width: int) -> ir.Value:
        """Adds a cache of this kind, `key` or `value`, and returns it with the new tokens written in."""
        write, shape = self._write, ir.Shape([BATCH_AXIS, heads, self._max_length, width])
        name = f"cache.{len(self.caches) // 2}.{kind}"
        self._graph.inputs.append(cache := ir.val(write.editor.name(name), new.dtype, shape))
        written = write("TensorScatter", cache, new, self._position)
        written.name, written.shape = write.editor.name(f"{name}_out"), shape.copy()
        self._graph.outputs.append(written)
        self.caches.append(CacheTensor(str(cache.name), written.name, heads, width))
        return written

    def attention(
        self, qkv: Sequence[ir.Value], mask: ir.Value | None, *, heads: int, width: int, scale: float
    ) -> ir.Value:
        """Returns the attention of queries of [batch, heads, tokens, width] to cached keys and values.

        Queries that share a head of the cache count as further tokens, so that head is read once. `width` is that of
        the values. A query that shares its head with none is doubled: TensorRT-RTX 1.4's kernels for a single query are
        slower, give wrong values for a batch or for over 512 keys, and do not build for that many keys with a mask.
        """
        write, (queries, keys, values) = self._write, qkv
        assert keys.shape is not None
        _, cached_heads, _, key_width = keys.shape
        assert isinstance(cached_heads, int) and isinstance(key_width, int)
        group = heads // cached_heads
        if group > 1:
            queries = write.reshape(queries, cached_heads, -1, key_width)
            mask = mask and self._for_more_queries(mask, group, cached_heads)
        else:
            queries = write("Concat", queries, queries, axis=2)
            mask = mask and self._for_more_queries(mask, 2, None)
        if width == key_width and width in _FUSED_WIDTHS:
            attended = write("Attention", queries, keys, values, *([mask] if mask else []), scale=scale)
        else:
            attended = plain_attention(write, (queries, keys, values), mask, scale)
        if group > 1:
            return write.reshape(attended, heads, -1, width)
        return write("Slice", attended, write.integers(0), self._token_count, write.integers(2))

    def _for_more_queries(self, mask: ir.Value, times: int, cached_heads: int | None) -> ir.Value:
        """Lengthens a mask's axis of queries. With `cached_heads`, a bias gives each group's heads to that axis."""
        key = (mask, times, cached_heads)
        if key not in self._shared:
            if cached_heads and mask.dtype != DT.BOOL:
                self._shared[key] = self._write.reshape(mask, cached_heads, -1, self._max_length)
            else:
                self._shared[key] = self._write("Concat", *[mask] * times, axis=2)
        return self._shared[key]

    def causal_mask(self, bias: DistanceBias, dtype: ir.DataType) -> ir.Value:
        """Returns a mask of [batch, 1, tokens, max_length], or a bias for each head if there is one."""
        key = (bias.window, None if bias.table is None else (bias.table.tobytes(), dtype))
        if key not in self._shared:
            self._shared[key] = self._plain_mask(bias.window) if bias.table is None else self._bias(bias.table, dtype)
        return self._shared[key]

    @functools.cached_property
    def _distances(self) -> ir.Value:
        """Returns how far each place in the cache is before each token, as [batch, tokens, max_length]."""
        write = self._write
        queries = write("Unsqueeze", write.cast(self.positions, DT.INT32), write.integers(2))
        return write("Sub", queries, np.arange(self._max_length))

    def _plain_mask(self, window: int) -> ir.Value:
        write = self._write
        visible = write("Greater", self._distances, -1)
        if window < self._max_length:
            visible = write("And", visible, write("Less", self._distances, window))
        return write("Unsqueeze", visible, write.integers(1))

    def _bias(self, table: np.ndarray, dtype: ir.DataType) -> ir.Value:
        write, window = self._write, table.shape[1]
        padded = write.constant(np.pad(table, ((0, 0), (1, 1)), constant_values=_MASKED), dtype)
        columns = write("Min", write("Max", write("Add", self._distances, 1), 0), window + 1)
        return write("Transpose", write("Gather", padded, columns, axis=1), perm=[1, 0, 2, 3])

    def padding_mask(self, is_real: ir.Value) -> ir.Value:
        """Returns a mask of [batch, 1, tokens, encoder_length] from one of [batch, encoder_length]."""
        if is_real not in self._shared:
            write = self._write
            shape = write("Concat", write.integers(1, 1), self._token_count, write.integers(1), axis=0)
            self._shared[is_real] = write("Expand", write.reshape(is_real, 1, 1, -1), shape)
        return self._shared[is_real]

    def last_token(self, hidden: ir.Value, width: int) -> ir.Value:
        """Picks each row's last real token from [batch, tokens, width]. The axis of the tokens stays."""
        write = self._write
        indices = write("Expand", write.reshape(self._last_index, 1, 1), write.integers(1, 1, width))
        return write("GatherElements", hidden, indices, axis=1)
