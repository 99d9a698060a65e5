"""Replaces a recurrent layer by one with time first, one for each direction, a wider one, or its steps."""

from __future__ import annotations

import onnx_ir as ir

from pipeline.graph.edit import DT
from pipeline.graph.faults.patterns import LEAST_GRU_UNITS
from pipeline.graph.lowering.rule import DeclinedError, LoweringContext, LoweringRule, Results
from pipeline.graph.lowering.rules.branches import MOST_TURNS

_SEQUENCE_AND_STATES = (0, 5, 6)  # the inputs X, initial_h and initial_c
_ONE_FOR_EACH_DIRECTION = (1, 2, 3, 5)  # the inputs W, R, B and initial_h


def _time_first(ctx: LoweringContext) -> Results:
    """Write a layer that has the batch first as one that has time first, between Transposes."""
    if ctx.attribute("layout") != 1:
        return None
    op = ctx.op
    inputs = [
        op.Transpose(value, perm=[1, 0, 2]) if value and index in _SEQUENCE_AND_STATES else value
        for index, value in enumerate(ctx.node.inputs)
    ]
    steps, *states = ctx.again(inputs, layout=None)
    return op.Transpose(steps, perm=[2, 0, 1, 3]), *(op.Transpose(state, perm=[1, 0, 2]) for state in states)


def _by_direction(ctx: LoweringContext) -> Results:
    activations, layers = ctx.attribute("activations"), []
    if ctx.attribute("activation_alpha") or ctx.attribute("activation_beta"):
        raise DeclinedError("its replacement does not cover activation_alpha or activation_beta")
    for side, direction in enumerate(("forward", "reverse")):
        inputs = [
            ctx.slice(value, 0, side, side + 1) if value and index in _ONE_FOR_EACH_DIRECTION else value
            for index, value in enumerate(ctx.node.inputs)
        ]
        of_side = activations and activations[2 * side : 2 * side + 2]
        layers.append(ctx.again(inputs, 2, direction=direction, activations=of_side))
    (forward_steps, forward_last), (reverse_steps, reverse_last) = layers
    return ctx.op.Concat(forward_steps, reverse_steps, axis=1), ctx.op.Concat(forward_last, reverse_last, axis=0)


def _next_state(ctx: LoweringContext, projected: ir.Value, state: ir.Value, size: int) -> ir.Value:
    """Run one step, given that step's input after its weights and bias. The gates are in ONNX's order: z, r, h."""
    op, weights, bias = ctx.op, ctx.op.Transpose(ctx.op.Gather(ctx.input(2), 0)), ctx.optional(3)

    def recurrent(source: ir.Value, start: int, end: int) -> ir.Value:
        product = op.MatMul(source, ctx.slice(weights, 1, start, end))
        return op.Add(product, ctx.slice(bias, 1, 3 * size + start, 3 * size + end)) if bias else product

    gates = op.Sigmoid(op.Add(ctx.slice(projected, 1, 0, 2 * size), recurrent(state, 0, 2 * size)))
    update, reset = ctx.slice(gates, 1, 0, size), ctx.slice(gates, 1, size)
    if ctx.attribute("linear_before_reset"):
        carried = op.Mul(reset, recurrent(state, 2 * size, 3 * size))
    else:
        carried = recurrent(op.Mul(reset, state), 2 * size, 3 * size)
    candidate = op.Tanh(op.Add(ctx.slice(projected, 1, 2 * size), carried))
    return op.Add(op.Mul(op.Sub(1, update), candidate), op.Mul(update, state))


def _unrolled(ctx: LoweringContext) -> Results:
    op, x, size = ctx.op, ctx.input(0), ctx.size(ctx.input(2), 2)
    if ctx.attribute("clip") or ctx.attribute("activations", ["Sigmoid", "Tanh"]) != ["Sigmoid", "Tanh"]:
        raise DeclinedError("its replacement does not cover clip or other activations")
    if (steps := ctx.size(x, 0)) > MOST_TURNS:
        raise DeclinedError(f"it has more than {MOST_TURNS} steps, which is too many to write out")
    projected = op.MatMul(x, op.Transpose(op.Gather(ctx.input(1), 0)))
    if bias := ctx.optional(3):
        projected = op.Add(projected, ctx.slice(bias, 1, 0, 3 * size))
    if initial := ctx.optional(5):
        state = op.Gather(initial, 0)
    else:
        state = op.Expand(ctx.constant(0, ctx.dtype(x)), op.Concat(ctx.dims(x, 1, 2), [size], axis=0))
    results = {}
    for step in range(steps)[:: -1 if ctx.attribute("direction") == "reverse" else 1]:
        result = _next_state(ctx, op.Gather(projected, step), state, size)
        if lengths := ctx.optional(4):  # past its length, a sequence keeps its state and gives zeros
            is_real = op.Unsqueeze(op.Greater(ctx.cast(lengths, DT.INT64), step), axes=[1])
            state, result = op.Where(is_real, result, state), op.Where(is_real, result, 0)
        else:
            state = result
        results[step] = op.Unsqueeze(result, axes=[0, 1])
    return op.Concat(*(results[step] for step in range(steps)), axis=0), op.Unsqueeze(state, axes=[0])


def _gru(ctx: LoweringContext) -> Results:
    if ctx.attribute("layout"):
        return None
    return _by_direction(ctx) if ctx.attribute("direction") == "bidirectional" else _unrolled(ctx)


def _widened(ctx: LoweringContext) -> Results:
    """Add hidden units whose weights are all zero, and cut them from the results."""
    op, size = ctx.op, ctx.attribute("hidden_size")
    extra = LEAST_GRU_UNITS - size

    def padded_gates(weights: ir.Value, gates: int, further: int) -> ir.Value:
        by_gate = op.Pad(ctx.reshape(weights, [0, gates, size, -1]), [0, 0, 0, 0, 0, 0, extra, further])
        return ctx.reshape(by_gate, [0, gates * LEAST_GRU_UNITS, -1])

    weights = [padded_gates(ctx.input(1), 3, 0), padded_gates(ctx.input(2), 3, extra)]
    bias, initial = ctx.optional(3), ctx.optional(5)
    bias = bias and ctx.reshape(padded_gates(bias, 6, 0), [0, -1])
    initial = initial and op.Pad(initial, [0, 0, 0, 0, 0, extra])
    results = ctx.again([ctx.input(0), *weights, bias, ctx.optional(4), initial], hidden_size=LEAST_GRU_UNITS)
    return [ctx.slice(result, -1, 0, size) for result in results]


BATCH_FIRST = LoweringRule(
    "batch_first",
    "the same layer with time first, between Transposes",
    dict.fromkeys(("RNN", "GRU", "LSTM"), _time_first),
)
WIDER_GRU = LoweringRule("wider_gru", f"a GRU padded to {LEAST_GRU_UNITS} hidden units", {"GRU": _widened})
GRU = LoweringRule("gru", "a layer for each direction, or the arithmetic of each step", {"GRU": _gru})
