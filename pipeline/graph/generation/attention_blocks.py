"""Finds each attention of a decoder: its queries, its keys and values before they are cached, and its result."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from pipeline.graph.edit import is_op, made_by
from pipeline.graph.generation.tracing import BATCH, CannotConvertError, DecoderTrace, Dependence, Dimension

_RESHAPING = ("Reshape", "Flatten", "Unsqueeze", "Squeeze", "Cast", "Identity")
# What may stand between the first product and the softmax: factors, masks and biases.
_ON_SCORES = (*_RESHAPING, "Add", "Sub", "Mul", "Div", "Where", "Max")
_ON_WEIGHTS = (*_RESHAPING, "Dropout", "Where")
# What may stand between the cache and a product: a factor, a transposition and the repetition of shared heads.
_ON_CACHE = (*_RESHAPING, "Transpose", "Expand", "Tile", "Mul", "Div", "Slice")


@dataclass(frozen=True)
class AttendedTensor:
    """Describes the keys or the values of an attention."""

    value: ir.Value  # of the call's own tokens, or of the encoder's
    heads: int
    width: int
    is_product_operand: bool = False  # the graph never has it as [batch, heads, length, width]


@dataclass(frozen=True)
class AttentionBlock:
    """Describes an attention that is written as a product, a softmax and a product."""

    softmax: ir.Node
    queries: ir.Value
    keys: AttendedTensor
    values: AttendedTensor
    heads: int
    scores: ir.Value  # the first product's result
    biased_scores: ir.Value  # what the softmax gets, apart from its shape and type
    scalings: tuple[ir.Node, ...]  # each Mul or Div on the way from the keys to the softmax
    result: ir.Node  # the second product
    is_cross: bool


def is_grouped_query_attention(node: ir.Node) -> bool:
    """Tells whether the node is onnxruntime's operator for an attention with its cache."""
    return (node.domain, node.op_type) == ("com.microsoft", "GroupQueryAttention")


def find_blocks(trace: DecoderTrace) -> list[AttentionBlock]:
    """Returns the attentions in running order. A softmax that weighs no values, as in a router, is not one."""
    softmaxes = [node for node in trace.model.graph if is_op(node, "Softmax")]
    of_tokens = [node for node in softmaxes if trace.dependence(node.outputs[0]) == Dependence.TOKENS]
    return [_block(softmax, result, trace) for softmax in of_tokens if (result := _weighted_sum(softmax, trace))]


def _weighted_sum(softmax: ir.Node, trace: DecoderTrace) -> ir.Node | None:
    pending = list(softmax.outputs[0].consumers())
    while pending:
        node = pending.pop()
        if is_op(node, "MatMul") and len(trace.activations(node)) == 2:
            return node
        if is_op(node, *_ON_WEIGHTS):
            pending += node.outputs[0].consumers()
    return None


def _chain(value: ir.Value, ops: tuple[str, ...], trace: DecoderTrace) -> list[ir.Value]:
    """Returns the value and those before it, for as long as one of these operators makes each from one activation."""
    chain = [value]
    while (node := made_by(chain[-1], *ops)) and len(sources := trace.activations(node)) == 1:
        chain.append(sources[0])
    return chain


def _block(softmax: ir.Node, result: ir.Node, trace: DecoderTrace) -> AttentionBlock:
    on_scores = _chain(trace.activations(softmax)[0], _ON_SCORES, trace)
    product = on_scores[-1].producer() or softmax
    if not is_op(product, "MatMul") or len(trace.activations(product)) != 2:
        raise CannotConvertError(product, "changes attention scores by more than a factor, a bias and a mask")
    queries, key_operand = trace.activations(product)
    keys, on_keys = _attended(key_operand, trace, length_axis=-1)
    values, on_values = _attended(trace.activations(result)[1], trace, length_axis=-2)
    if scaled := next(filter(None, (made_by(value, "Mul", "Div") for value in on_values)), None):
        raise CannotConvertError(scaled, "scales the values after they are cached")
    return AttentionBlock(
        softmax=softmax,
        queries=queries,
        keys=keys,
        values=values,
        heads=_heads(queries, trace),
        scores=on_scores[-1],
        biased_scores=next(value for value in on_scores if not made_by(value, *_RESHAPING)),
        scalings=tuple(node for value in (*on_scores, *on_keys) if (node := made_by(value, "Mul", "Div"))),
        result=result,
        is_cross=trace.dependence(key_operand) == Dependence.ENCODER,
    )


def _heads(value: ir.Value, trace: DecoderTrace) -> int:
    """Counts the heads of a product's operand, whose leading axes hold the batch and the heads in any grouping."""
    heads = 1
    for dimension in trace.shape(value)[:-2]:
        heads *= dimension.factor
    return heads


def _attended(operand: ir.Value, trace: DecoderTrace, *, length_axis: int) -> tuple[AttendedTensor, list[ir.Value]]:
    """Follows a product's operand back to the keys or values, and returns them with the tensors on the way."""
    shape = trace.shape(operand)
    length, width = shape[length_axis], shape[-3 - length_axis]
    chain = _chain(operand, _ON_CACHE, trace)

    def is_by_heads(value: ir.Value) -> bool:
        sizes = trace.shape(value)
        return len(sizes) == 4 and (sizes[0], sizes[2], sizes[3]) == (BATCH, length, width) and not sizes[1].sizes

    earliest = max((index for index, value in enumerate(chain) if is_by_heads(value)), default=None)
    if earliest is None:
        attended = AttendedTensor(operand, _heads(operand, trace), width.factor, is_product_operand=True)
        passed = []
    else:
        whole = chain[earliest]
        attended = AttendedTensor(_new_part(whole, trace), trace.shape(whole)[1].factor, width.factor)
        passed = chain[:earliest]
    if length == Dimension(1, ("total",)) and (earliest is None or attended.value is chain[earliest]):
        node = chain[-1].producer() or operand.consumers()[0]
        raise CannotConvertError(node, "is not a Concat of a cache input and the new keys or values")
    return attended, passed


def _new_part(whole: ir.Value, trace: DecoderTrace) -> ir.Value:
    """Returns what a Concat appends to a cache input, or the value itself if it is made in another way."""
    parts = trace.activations(join) if (join := made_by(whole, "Concat")) else []
    appends = len(parts) == 2 and _chain(parts[0], ("Identity", "Cast", "Concat"), trace)[-1].is_graph_input()
    return parts[1] if appends else whole
