"""Builds the graphs that choose the next token. `core.signature.token_choice` describes their tensors."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from pipeline.core.record.generation import BATCH_AXIS, LAST_INDEX, LOGITS, POSITION, GenerationLayout
from pipeline.core.signature import token_choice as names
from pipeline.graph.edit import DT, Editor

# TensorRT's TopK stops at 3840 and is slow long before, so top-k and top-p search for their cutoff instead. Each round
# tries this many cutoffs at once, which narrows the range to 2^-24 of its width in all.
_CUTOFFS = 16
_ROUNDS = 6
_SCORE_RANGE = 32.0  # a token that scores this far under the best is drawn less than once in 10^13 times


class _NodeWriter:
    """Appends nodes to a model's graph. Python numbers and lists among their inputs become constants."""

    def __init__(self, model: ir.Model) -> None:
        self._editor, self._graph = Editor(model), model.graph

    def __call__(self, op: str, *inputs: Any, **attributes: Any) -> ir.Value:
        output = self._editor.add(op, [*map(self._value, inputs)], self._graph, name=f"token_choice/{op}", **attributes)
        output.type = None  # left to shape inference
        return output

    def _value(self, operand: Any) -> ir.Value:
        if isinstance(operand, ir.Value):
            return operand
        array = np.asarray(operand)
        if array.dtype.kind in "fi":
            array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        return self._editor.constant(array, "token_choice/constant")

    def reduce(self, op: str, value: ir.Value, axis: int, *, keepdims: bool = True) -> ir.Value:
        """Reduces one axis."""
        inputs, attributes = self._editor.axes(op, [axis], "token_choice/axes")
        return self(op, value, *inputs, keepdims=int(keepdims), **attributes)

    def input(self, name: str, dtype: ir.DataType, width: int) -> ir.Value:
        """Adds a graph input with a row for each prompt."""
        self._graph.inputs.append(value := ir.val(name, dtype, ir.Shape([BATCH_AXIS, width])))
        return value

    def output(self, value: ir.Value, name: str, dtype: ir.DataType, *widths: int) -> None:
        """Makes a value a graph output with a row for each prompt."""
        value.name, value.dtype, value.shape = name, dtype, ir.Shape([BATCH_AXIS, *widths])
        self._graph.outputs.append(value)


def add_greedy_choice(decoder: ir.Model, layout: GenerationLayout) -> None:
    """Gives a fixed-cache decoder the input `suppressed` and the outputs `next_token` and `next_position`.

    Its `logits` become float32 if they are not, since the sampler reads them.
    """
    tensors = {value.name: value for value in (*decoder.graph.inputs, *decoder.graph.outputs)}
    if (logits := tensors[LOGITS]).dtype != DT.FLOAT:
        editor = Editor(decoder)
        editor.take_output(logits, wide := editor.cast(logits, DT.FLOAT))
        logits = wide
    node = _NodeWriter(decoder)
    suppressed = node.input(names.SUPPRESSED, DT.BOOL, layout.vocabulary_size)
    best = node("ArgMax", node("Where", suppressed, -np.inf, logits), axis=1, keepdims=0)
    node.output(best, names.NEXT_TOKEN, DT.INT64)
    # A row that has filled the cache keeps running beside the others, and must not write past the end.
    after = node("Add", node("Add", tensors[POSITION], tensors[LAST_INDEX]), 1)
    node.output(node("Min", after, layout.max_length - 1), names.NEXT_POSITION, DT.INT64)


def sampler_model(vocabulary_size: int) -> ir.Model:
    """Returns the graph that applies the repetition penalty, temperature, top-k and top-p, and draws a token.

    It must be built in fp32. Tokens that tie with the last one of top-k or top-p are kept too.
    """
    model = ir.Model(ir.Graph([], [], nodes=[], opset_imports={"": 18}, name="sampler"), ir_version=10)
    node = _NodeWriter(model)
    logits = node.input(LOGITS, DT.FLOAT, vocabulary_size)
    suppressed = node.input(names.SUPPRESSED, DT.BOOL, vocabulary_size)
    seen = node.input(names.SEEN, DT.BOOL, vocabulary_size)
    controls = node.input(names.CONTROLS, DT.FLOAT, len(names.CONTROL_COLUMNS))
    temperature, top_k, top_p, penalty, block_draw, token_draw = (
        node("Slice", controls, [column], [column + 1], [1]) for column in range(len(names.CONTROL_COLUMNS))
    )

    penalized = node("Where", node("Less", logits, 0.0), node("Mul", logits, penalty), node("Div", logits, penalty))
    scores = node("Where", suppressed, -np.inf, node("Where", seen, penalized, logits))
    best = node("ArgMax", scores, axis=1, keepdims=1)
    scores = node("Sub", scores, node.reduce("ReduceMax", scores, 1))
    scores = node("Div", scores, node("Max", temperature, 1e-6))

    weights = node("Where", _reaching(node, scores, None, top_k), node("Exp", scores), 0.0)
    mass = node("Mul", top_p, node.reduce("ReduceSum", weights, 1))
    weights = node("Where", _reaching(node, scores, node("Unsqueeze", weights, [1]), mass), weights, 0.0)

    # A block of tokens is drawn and then a token in it, which keeps the running sums short and accurate.
    side = math.isqrt(vocabulary_size - 1) + 1
    blocks = node("Reshape", node("Pad", weights, [0, 0, 0, side * side - vocabulary_size]), [-1, side, side])
    block = _draw(node, node.reduce("ReduceSum", blocks, 2, keepdims=False), block_draw, side)
    in_block = node("Where", node("Unsqueeze", node("Equal", block, np.arange(side)), [2]), blocks, 0.0)
    offset = _draw(node, node.reduce("ReduceSum", in_block, 1, keepdims=False), token_draw, side)
    drawn = node("Add", node("Mul", block, side), offset)

    token = node("Where", node("Greater", temperature, 0.0), drawn, best)
    node.output(node("Reshape", token, [-1]), names.NEXT_TOKEN, DT.INT64)
    chosen = node("Equal", token, node("Range", 0, vocabulary_size, 1))
    node.output(node("Or", seen, chosen), names.NEXT_SEEN, DT.BOOL, vocabulary_size)
    return model


def _reaching(node: _NodeWriter, scores: ir.Value, weights: ir.Value | None, total: ir.Value) -> ir.Value:
    """Marks the fewest best tokens whose weights add up to `total`. With no weights, each counts as 1."""
    rows, total = node("Unsqueeze", scores, [1]), node("Unsqueeze", total, [2])
    cutoff: ir.Value | np.ndarray = np.full((1, 1, 1), -_SCORE_RANGE)  # the best score is 0
    for done in range(1, _ROUNDS + 1):
        spacing = _SCORE_RANGE / _CUTOFFS**done
        cutoffs = node("Add", cutoff, spacing * np.arange(1, _CUTOFFS + 1).reshape(1, -1, 1))
        kept = node("Cast", node("GreaterOrEqual", rows, cutoffs), to=int(DT.FLOAT))
        sums = node.reduce("ReduceSum", kept if weights is None else node("Mul", kept, weights), 2)
        cutoff = node.reduce("ReduceMax", node("Where", node("GreaterOrEqual", sums, total), cutoffs, cutoff), 1)
    return node("GreaterOrEqual", scores, node("Min", node("Reshape", cutoff, [-1, 1]), 0.0))


def _draw(node: _NodeWriter, weights: ir.Value, draw: ir.Value, count: int) -> ir.Value:
    """Returns the last index that has weight and whose share of the total starts at or before `draw`."""
    indices = np.arange(count)
    earlier = node("Less", indices.reshape(1, 1, -1), indices.reshape(1, -1, 1))
    starts = node.reduce("ReduceSum", node("Where", earlier, node("Unsqueeze", weights, [1]), 0.0), 2, keepdims=False)
    reached = node("LessOrEqual", starts, node("Mul", draw, node.reduce("ReduceSum", weights, 1)))
    candidates = node("Where", node("And", reached, node("Greater", weights, 0.0)), indices.astype(float), 0.0)
    return node("Cast", node.reduce("ReduceMax", candidates, 1), to=int(DT.INT64))


def sampler_examples(vocabulary_size: int, batch: int) -> list[dict[str, np.ndarray]]:
    """Returns inputs on which to verify the sampler: each of its controls alone, and all of them together."""
    rng, shape = np.random.default_rng(0), (batch, vocabulary_size)
    settings = [(0, 1, 1, 1.5), (1, vocabulary_size, 1, 1), (1.5, 5, 1, 1), (1, vocabulary_size, 0.5, 1)]
    return [
        {
            LOGITS: 4 * rng.standard_normal(shape, np.float32),
            names.SUPPRESSED: (rng.random(shape) < 0.3) & (np.arange(vocabulary_size) > 0),
            names.SEEN: rng.random(shape) < 0.3,
            names.CONTROLS: np.hstack([np.tile(setting, (batch, 1)), rng.random((batch, 2))]).astype(np.float32),
        }
        for setting in [*settings, (0.7, 20, 0.8, 1.1)] * 2
    ]
