"""Builds the fixed-cache decoder from a traced one, and moves what depends only on the encoder to the encoder.

The layers are copied as they are. Each attention is replaced, and so is each tensor that depends only on positions.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from pipeline.core.errors import InputError
from pipeline.core.record.generation import BATCH_AXIS, ENCODER_AXIS, LOGITS, CacheTensor
from pipeline.graph.edit import DT, prune
from pipeline.graph.generation import grouped_query, position_tables
from pipeline.graph.generation.attention_blocks import (
    AttendedTensor,
    AttentionBlock,
    find_blocks,
    is_grouped_query_attention,
)
from pipeline.graph.generation.cache_writer import CacheWriter, decoder_inputs
from pipeline.graph.generation.graph_copy import GraphCopy, shape_operand
from pipeline.graph.generation.position_tables import PastLength, PositionValue
from pipeline.graph.generation.source_interface import ATTENTION_MASK
from pipeline.graph.generation.tracing import BATCH, TOKENS, CannotConvertError, DecoderTrace, Dependence, Dimension

ENCODER_MASK = "encoder_mask"
_PRODUCTS = ("MatMul", "Gemm", "MatMulNBits")


class DecoderRewrite:
    """Holds the state of one rewrite. The encoder is edited in place: its outputs become the decoder's inputs."""

    def __init__(
        self, trace: DecoderTrace, encoder: ir.Model | None, encoded: Mapping[str, ir.Value], *, max_length: int
    ) -> None:
        """`encoded` maps each input of the traced decoder that the encoder fills to that value of the encoder's."""
        self._trace, self._max_length = trace, max_length
        source = trace.model
        graph = ir.Graph(decoder_inputs(), [], nodes=[], opset_imports={"": source.opset_imports[""]}, name="decoder")
        self.decoder = ir.Model(graph, ir_version=source.ir_version)
        token_ids = graph.inputs[0]
        self._copy = GraphCopy(self.decoder, trace, {"batch": (token_ids, 0), "tokens": (token_ids, 1)})
        self._cache = CacheWriter(self._copy.write, max_length)
        self._copy.write.editor.name(LOGITS)
        by_name = {value.name: value for value in source.graph.inputs}
        traced_ids = by_name[trace.inputs.token_ids.name]
        self._copy.copies[traced_ids] = self._copy.write.cast(token_ids, traced_ids.dtype or DT.INT64)
        self._encoder_copy, self._encoder_mask = None, None
        self.encoder_outputs: list[str] = []
        if encoder is not None:
            states = next(iter(encoded.values()))
            self._encoder_copy = GraphCopy(encoder, trace, {"batch": (states, 0), "encoder_length": (states, -2)})
            encoder.graph.outputs.clear()
            for name, value in encoded.items():
                traced = by_name[name]
                self._encoder_copy.copies[traced] = self._encoder_copy.write.cast(value, traced.dtype or DT.FLOAT)
            mask = next((value for value in encoder.graph.inputs if value.name == ATTENTION_MASK), None)
            if mask is not None and trace.probes[0].encoder_length != trace.probes[1].encoder_length:
                is_real = self._encoder_copy.write.cast(mask, DT.BOOL)
                self._encoder_mask = self._from_encoder(is_real, ENCODER_MASK, [BATCH_AXIS, ENCODER_AXIS])

    @property
    def caches(self) -> tuple[CacheTensor, ...]:
        """Returns the caches that have been written."""
        return tuple(self._cache.caches)

    def run(self) -> int:
        """Writes both graphs, and returns the size of the vocabulary."""
        trace, logits = self._trace, self._trace.model.graph.outputs[0]
        blocks = {block.result: block for block in find_blocks(trace)}
        needed = _needed_nodes(trace, logits, blocks)
        blocks = {node: block for node, block in blocks.items() if node in needed}
        own = [block for block in blocks.values() if not block.is_cross]
        factors = dict(zip(blocks, position_tables.score_factors(trace, list(blocks.values())), strict=True))
        biases = dict(zip(own, position_tables.distance_biases(trace, own, self._max_length), strict=True))
        readers = {
            value: node
            for node in needed
            for value in _reads(node, blocks)
            if trace.dependence(value) == Dependence.POSITIONS
        }
        by_position = position_tables.position_values(trace, readers, self._max_length)
        head, hidden = _vocabulary_head(trace, logits)
        for node in needed:
            if block := blocks.get(node):
                self._write_attention(block, factors[node], biases.get(block))
            elif is_grouped_query_attention(node):
                self._write_grouped_query(node)
            else:
                copy = self._copy_for(node.outputs[0])
                replaced = {
                    value: self._position_operand(node, by_position[value], copy)
                    for value in _reads(node, blocks)
                    if value in by_position
                }
                if node is head:
                    replaced[hidden] = self._cache.last_token(copy.value(hidden), trace.shape(hidden)[-1].factor)
                copy.node(node, replaced)
        return self._finish(logits)

    def _copy_for(self, value: ir.Value) -> GraphCopy:
        in_encoder = self._trace.dependence(value) == Dependence.ENCODER
        return self._encoder_copy if in_encoder and self._encoder_copy else self._copy

    def _position_operand(self, node: ir.Node, evaluated: PositionValue, copy: GraphCopy) -> ir.Value:
        if isinstance(evaluated, np.ndarray):
            return copy.write.editor.constant(evaluated, f"{node.name}/constant")
        shape = self._trace.shape(node.outputs[0])
        if shape[0] != BATCH:
            raise CannotConvertError(node, "applies positions to a tensor whose first axis is not the batch")
        if isinstance(evaluated, PastLength):
            return self._cache.past_length(evaluated.dtype, len(shape))
        return self._cache.table_rows(evaluated, rank=0 if evaluated.axis else len(shape))

    def _write_attention(self, block: AttentionBlock, factor: float, bias: position_tables.DistanceBias | None) -> None:
        copy, trace, heads = self._copy, self._trace, (BATCH, Dimension(block.heads), TOKENS)
        keys, values = self._attended(block, block.keys, "key"), self._attended(block, block.values, "value")
        dtype, result = keys.dtype or DT.FLOAT, block.result.outputs[0]
        queries = copy.value(block.queries)
        queries = copy.reshape(queries, trace.shape(block.queries), (*heads, Dimension(block.keys.width)))
        padding = self._cache.padding_mask(self._encoder_mask) if self._encoder_mask else None
        mask = self._cache.causal_mask(bias, dtype) if bias else padding
        qkv = copy.write.cast(queries, dtype), keys, values
        attended = self._cache.attention(qkv, mask, heads=block.heads, width=block.values.width, scale=factor)
        attended = copy.write.cast(attended, result.dtype or dtype)
        copy.copies[result] = copy.reshape(attended, (*heads, Dimension(block.values.width)), trace.shape(result))

    def _attended(self, block: AttentionBlock, tensor: AttendedTensor, kind: str) -> ir.Value:
        """Returns all the keys or values that an attention reads, as [batch, heads, length, width]."""
        copy = self._copy_for(tensor.value)
        value, shape = copy.value(tensor.value), self._trace.shape(tensor.value)
        if tensor.is_product_operand:
            if kind == "key":
                axes = range(len(shape))
                value = copy.write("Transpose", value, perm=[*axes[:-2], axes[-1], axes[-2]])
                shape = (*shape[:-2], shape[-1], shape[-2])
            value = copy.reshape(value, shape, (BATCH, Dimension(tensor.heads), *shape[-2:]))
        if not block.is_cross:
            return self._cache.cached(value, kind, heads=tensor.heads, width=tensor.width)
        length = ENCODER_AXIS if shape[-2].sizes else shape[-2].factor
        layer = sum(name.endswith(kind) for name in self.encoder_outputs)
        return self._from_encoder(value, f"cross.{layer}.{kind}", [BATCH_AXIS, tensor.heads, length, tensor.width])

    def _from_encoder(self, value: ir.Value, name: str, shape: list[int | str]) -> ir.Value:
        """Makes a value of the encoder's its output, and returns the decoder's input for it."""
        assert self._encoder_copy is not None
        output = self._encoder_copy.write("Identity", value)
        output.name, output.shape = self._encoder_copy.write.editor.name(name), ir.Shape(shape)
        self._encoder_copy.model.graph.outputs.append(output)
        self.decoder.graph.inputs.append(received := ir.val(output.name, value.dtype, ir.Shape(shape)))
        self.encoder_outputs.append(output.name)
        return received

    def _write_grouped_query(self, node: ir.Node) -> None:
        self._copy.copies[node.outputs[0]] = grouped_query.write_grouped_query(
            node,
            [self._copy.value(value) for value in grouped_query.projections(node)],
            trace=self._trace,
            write=self._copy.write,
            cache=self._cache,
            max_length=self._max_length,
        )

    def _finish(self, logits: ir.Value) -> int:
        if not self.caches:
            raise InputError("the decoder has no self-attention to cache.", "give a transformer decoder.")
        vocabulary_size = self._trace.shape(logits)[-1].factor
        last = self._copy.write.reshape(self._copy.value(logits), vocabulary_size)
        last.name, last.shape = LOGITS, ir.Shape([BATCH_AXIS, vocabulary_size])
        self.decoder.graph.outputs.insert(0, last)
        prune(self.decoder)
        if self._encoder_copy:
            prune(self._encoder_copy.model)
        return vocabulary_size


def _reads(node: ir.Node, blocks: Mapping[ir.Node, AttentionBlock]) -> list[ir.Value]:
    """Returns the traced values that a node's equal in the fixed-cache form is made from."""
    if block := blocks.get(node):
        return [block.queries, block.keys.value, block.values.value]
    if is_grouped_query_attention(node):
        return grouped_query.projections(node)
    return [value for value in node.inputs if value is not None and value is not shape_operand(node)]


def _needed_nodes(
    trace: DecoderTrace, logits: ir.Value, blocks: Mapping[ir.Node, AttentionBlock]
) -> dict[ir.Node, None]:
    """Returns, in running order, the nodes that compute the activations behind the logits."""
    past = {tensor.name for tensor in trace.inputs.past}
    wanted, needed = {logits}, []
    for node in reversed(trace.model.graph):
        if wanted.isdisjoint(node.outputs) or trace.dependence(node.outputs[0]) < Dependence.ENCODER:
            continue
        needed.append(node)
        wanted.update(reads := _reads(node, blocks))
        if cache := next((value for value in reads if value.name in past), None):
            raise CannotConvertError(node, f"reads '{cache.name}', and is not part of an attention")
        if node not in blocks and {Dependence.ENCODER, Dependence.TOKENS} <= set(map(trace.dependence, reads)):
            raise CannotConvertError(node, "reads the encoder's result, and is not part of an attention")
    return dict.fromkeys(reversed(needed))


def _vocabulary_head(trace: DecoderTrace, logits: ir.Value) -> tuple[ir.Node, ir.Value]:
    """Returns the node from which only the last token need be computed, and its input of [batch, tokens, width]."""
    value, passed_product = logits, False
    while (node := value.producer()) and len(sources := set(trace.activations(node))) == 1:
        value, passed_product = sources.pop(), passed_product or node.op_type in _PRODUCTS
        shape = trace.shape(value)
        if passed_product and trace.shape(logits)[:-1] == shape[:-1] == (BATCH, TOKENS):
            return node, value
    raise InputError(
        f"the decoder's '{logits.name}' is not a product that gives [batch, tokens, vocabulary].",
        "export the model with its language-model head, and with logits for every token.",
    )
