"""Evaluates, once and for the whole cache, the tensors of a decoder that depend only on positions and sizes.

Rotary angles and learned positions become tables with a row for each position. Masks and biases become tables with a
column for each distance between a query and a key. Each table is compared with the graph at other sizes, so a tensor
that is no such function is refused.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from pipeline.core.errors import InputError
from pipeline.graph.edit import DT, SHAPE_OPS, Editor, attribute, is_op, prune
from pipeline.graph.execution import cpu
from pipeline.graph.generation.attention_blocks import AttentionBlock
from pipeline.graph.generation.tracing import (
    BATCH,
    TOKENS,
    CallSizes,
    CannotConvertError,
    DecoderTrace,
    Dependence,
    Dimension,
    unpadded_feeds,
)

_MASKED_BELOW = -5000  # exporters mask with -10000 or less, and the exponential of half of that is 0 already
_ONE = Dimension(1)


@dataclass(frozen=True)
class PositionTable:
    """Holds a tensor's values at each position, and where its axis of tokens was."""

    rows: np.ndarray  # [max_length, the axes after that of the tokens]
    axis: int


@dataclass(frozen=True)
class PastLength:
    """Stands for the number of tokens before a call, which some models add to positions that they count themselves."""

    dtype: ir.DataType


PositionValue = np.ndarray | PositionTable | PastLength


@dataclass(frozen=True)
class DistanceBias:
    """Holds what self-attention adds to a score, by the distance from the key to the query."""

    window: int  # keys at this distance or more are masked
    table: np.ndarray | None = None  # [heads, window]; None where it is all zero


@contextlib.contextmanager
def _evaluator(
    trace: DecoderTrace, wanted: Sequence[ir.Value], zeroed: Sequence[ir.Value] = (), *, last_row: bool = False
) -> Iterator[Callable[[CallSizes], list[np.ndarray]]]:
    """Yields a function that computes these values with no activation, from the traced shapes alone.

    The `zeroed` activations count as zeros. With `last_row`, only the last query's part of each value is returned.
    """
    copy = trace.model.clone()
    editor, graph = Editor(copy), copy.graph
    values = ir.convenience.create_value_mapping(graph, include_subgraphs=False)
    measured: dict[str, tuple[ir.Value, ir.Node | None]] = {}

    def shape_input(activation: ir.Value, reader: ir.Node | None) -> ir.Value:
        graph.inputs.append(value := ir.val(editor.name("traced_shape"), DT.INT64))
        measured[str(value.name)] = activation, reader
        return value

    graph.outputs.clear()
    outputs = [editor.add("Identity", [values[str(value.name)]], graph) for value in wanted]
    if last_row:
        bounds = [editor.integers([bound], "bound") for bound in (-1, np.iinfo(np.int64).max, -2)]
        outputs = [editor.add("Slice", [output, *bounds], graph) for output in outputs]
    graph.outputs.extend(outputs)
    for node in trace.model.graph:
        if is_op(node, *SHAPE_OPS) and (activations := trace.activations(node)):
            editor.replace(values[str(node.outputs[0].name)], shape_input(activations[0], node))
    for activation in zeroed:
        old, zero = values[str(activation.name)], ir.tensor(np.zeros(1, (activation.dtype or DT.FLOAT).numpy()))
        editor.replace(
            old, editor.add("ConstantOfShape", [shape_input(activation, None)], old, dtype=zero.dtype, value=zero)
        )
    prune(copy)
    for value in [value for value in graph.inputs if not value.uses()]:
        graph.inputs.remove(value)
        measured.pop(str(value.name), None)
    for value in graph.inputs:
        value.shape = None

    def evaluate(call: CallSizes) -> list[np.ndarray]:
        feeds = unpadded_feeds(trace.inputs, call)
        for name, (activation, reader) in measured.items():
            sizes = np.array([dimension.at(call) for dimension in trace.shape(activation)], np.int64)
            if reader and reader.op_type == "Size":
                feeds[name] = sizes.prod()
            else:
                feeds[name] = sizes[attribute(reader, "start") : attribute(reader, "end")] if reader else sizes
        try:
            results = run(feeds)
        except cpu.CannotRunError as error:
            raise InputError(
                f"the decoder has no position for token {call.total}: {error.message}",
                "lower generation.max_length to the length that the model was trained for.",
            ) from error
        return [results[str(output.name)] for output in outputs]

    with cpu.open_model(copy) as run:
        yield evaluate


def position_values(
    trace: DecoderTrace, readers: Mapping[ir.Value, ir.Node], max_length: int
) -> dict[ir.Value, PositionValue]:
    """Returns each value as a constant or as a table. `readers` gives the node to name if it is neither."""
    if not readers:
        return {}
    longest = max(max_length, *(probe.total for probe in trace.probes))
    with _evaluator(trace, list(readers)) as evaluate:
        first, second = map(evaluate, trace.probes)
        whole = evaluate(CallSizes(1, longest, encoder_length=trace.probes[0].encoder_length))
    return {
        value: _tabulate(trace, reader, probed=(first[index], second[index]), whole=whole[index], length=longest)
        for index, (value, reader) in enumerate(readers.items())
    }


def _tabulate(
    trace: DecoderTrace, reader: ir.Node, *, probed: tuple[np.ndarray, np.ndarray], whole: np.ndarray, length: int
) -> PositionValue:
    if all(np.array_equal(whole, array) for array in probed):
        return whole
    if reader.op_type == "Add" and [array.tolist() for array in probed] == [call.past for call in trace.probes]:
        return PastLength(DT.from_numpy(whole.dtype))
    shape = trace.fit(probed[0].shape, probed[1].shape) or ()
    axis = shape.index(TOKENS) if TOKENS in shape else None
    if axis is None or not {*shape[:axis]} <= {BATCH, _ONE} or any(size.sizes for size in shape[axis + 1 :]):
        raise CannotConvertError(reader, "reads a length, or a tensor that does not have one row for each position")
    shorter = "lower generation.max_length to the length that the model was trained for."
    if whole.shape[axis] != length:
        raise CannotConvertError(reader, f"reads a table of only {whole.shape[axis]} positions", shorter)
    rows = whole.reshape(whole.shape[axis:])
    for call, array in zip(trace.probes, probed, strict=True):
        if not _close(array, rows[call.past : call.total]):
            raise CannotConvertError(reader, "reads values for a position that change as the text grows", shorter)
    return PositionTable(rows, axis)


def _close(first: np.ndarray, second: np.ndarray) -> bool:
    tolerance = 4e-3 if np.float16 in (first.dtype, second.dtype) else 1e-4
    return np.allclose(first.astype(np.float64), second.astype(np.float64), rtol=tolerance, atol=tolerance)


def score_factors(trace: DecoderTrace, blocks: Sequence[AttentionBlock]) -> list[float]:
    """Returns the number by which each attention multiplies the product of its queries and its keys."""
    operands = {
        node: next(value for value in node.inputs if value and trace.dependence(value) <= Dependence.POSITIONS)
        for block in blocks
        for node in block.scalings
    }
    numbers = position_values(trace, {value: node for node, value in operands.items()}, max_length=1)
    factors = []
    for block in blocks:
        factor = 1.0
        for node in block.scalings:
            number = numbers[operands[node]]
            divides = node.op_type == "Div"
            if not isinstance(number, np.ndarray) or number.size != 1 or (divides and node.inputs[0] is operands[node]):
                raise CannotConvertError(node, "scales attention scores by something other than one number")
            factor = factor / number.item() if divides else factor * number.item()
        factors.append(factor)
    return factors


def distance_biases(trace: DecoderTrace, blocks: Sequence[AttentionBlock], max_length: int) -> list[DistanceBias]:
    """Returns what each self-attention adds to its scores. That is what its softmax gets if the scores are zero."""
    if not blocks:
        return []
    wanted = [block.biased_scores for block in blocks]
    scores, encoder_length = [block.scores for block in blocks], trace.probes[0].encoder_length

    def ending_at(total: int) -> CallSizes:
        past = total - 1 if trace.probes[0].past else 0
        return CallSizes(1, total - past, past, encoder_length)

    with _evaluator(trace, wanted, scores, last_row=True) as evaluate:
        last_rows = [evaluate(ending_at(total)) for total in (max_length, max_length // 2 + 1)]
    with _evaluator(trace, wanted, scores) as evaluate:
        squares = evaluate(CallSizes(1, min(max_length, 6), 0, encoder_length))
    return [
        _by_distance(block, longest, others)
        for block, longest, *others in zip(blocks, *last_rows, squares, strict=True)
    ]


def _relative(bias: np.ndarray, heads: int) -> np.ndarray:
    """Returns a bias as [heads, queries, keys], with -inf where it masks and 0 for each query's own key.

    A softmax does not notice a number that is added to a whole row.
    """
    bias = bias.astype(np.float32).reshape(heads, *bias.shape[-2:])
    queries = np.arange(bias.shape[1])
    own = bias[:, queries, queries + bias.shape[2] - bias.shape[1]]
    with np.errstate(invalid="ignore", over="ignore"):
        relative = bias - own[..., None]
        return np.where(relative < _MASKED_BELOW, -np.inf, relative)


def _by_distance(block: AttentionBlock, longest: np.ndarray, others: Sequence[np.ndarray]) -> DistanceBias:
    table = _relative(longest, block.heads)[:, 0, ::-1]
    window = int(np.isfinite(table[0]).sum())
    agrees = bool(np.isfinite(table[:, :window]).all()) and not np.isfinite(table[:, window:]).any()
    for other in others:
        bias = _relative(other, block.heads)
        distances = np.arange(bias.shape[2] - bias.shape[1], bias.shape[2])[:, None] - np.arange(bias.shape[2])
        if np.isfinite(bias[:, distances < 0]).any():
            raise CannotConvertError(
                block.softmax,
                "lets a token attend to later ones",
                "export the decoder with its causal mask, for any number of tokens, or give the merged decoder.",
            )
        agrees &= _close(bias[:, distances >= 0].astype(other.dtype), table[:, distances[distances >= 0]])
    if not agrees:
        raise CannotConvertError(block.softmax, "has a mask or bias that is not a function of the distance to the key")
    return DistanceBias(window, np.ascontiguousarray(table[:, :window]) if table[:, :window].any() else None)
