"""Replaces a GRU by a layer for each direction, by the arithmetic of its steps, or by a wider one."""

from __future__ import annotations

import onnx_ir as ir

from pipeline.graph.edit import DT
from pipeline.graph.faults.patterns import LEAST_GRU_UNITS
from pipeline.graph.lowering.context import DeclinedError, LoweringContext, Results
from pipeline.graph.lowering.rule import LoweringRule
from pipeline.graph.lowering.rules.branches import MOST_TURNS

_ONE_FOR_EACH_DIRECTION = (1, 2, 3, 5)  # the inputs W, R, B and initial_h


def _by_direction(site: LoweringContext) -> Results:
    activations, layers = site.attribute("activations"), []
    if site.attribute("activation_alpha") or site.attribute("activation_beta"):
        raise DeclinedError("its replacement does not cover activation_alpha or activation_beta")
    for side, direction in enumerate(("forward", "reverse")):
        inputs = [
            site.slice(value, 0, side, side + 1) if value and index in _ONE_FOR_EACH_DIRECTION else value
            for index, value in enumerate(site.node.inputs)
        ]
        own = activations and activations[2 * side : 2 * side + 2]
        layers.append(site.again(inputs, 2, direction=direction, activations=own))
    (forward_steps, forward_last), (reverse_steps, reverse_last) = layers
    return site.op.Concat(forward_steps, reverse_steps, axis=1), site.op.Concat(forward_last, reverse_last, axis=0)


def _next_state(site: LoweringContext, projected: ir.Value, state: ir.Value, size: int) -> ir.Value:
    """Run one step, given that step's input after its weights and bias. The gates are in ONNX's order: z, r, h."""
    op, weights, bias = site.op, site.op.Transpose(site.op.Gather(site.input(2), 0)), site.optional(3)

    def recurrent(source: ir.Value, start: int, end: int) -> ir.Value:
        product = op.MatMul(source, site.slice(weights, 1, start, end))
        return op.Add(product, site.slice(bias, 1, 3 * size + start, 3 * size + end)) if bias else product

    gates = op.Sigmoid(op.Add(site.slice(projected, 1, 0, 2 * size), recurrent(state, 0, 2 * size)))
    update, reset = site.slice(gates, 1, 0, size), site.slice(gates, 1, size)
    if site.attribute("linear_before_reset"):
        carried = op.Mul(reset, recurrent(state, 2 * size, 3 * size))
    else:
        carried = recurrent(op.Mul(reset, state), 2 * size, 3 * size)
    candidate = op.Tanh(op.Add(site.slice(projected, 1, 2 * size), carried))
    return op.Add(op.Mul(op.Sub(1, update), candidate), op.Mul(update, state))


def _unrolled(site: LoweringContext) -> Results:
    op, x, size = site.op, site.input(0), site.size(site.input(2), 2)
    if site.attribute("clip") or site.attribute("activations", ["Sigmoid", "Tanh"]) != ["Sigmoid", "Tanh"]:
        raise DeclinedError("its replacement does not cover clip or other activations")
    if (steps := site.size(x, 0)) > MOST_TURNS:
        raise DeclinedError(f"it has more than {MOST_TURNS} steps, which is too many to write out")
    projected = op.MatMul(x, op.Transpose(op.Gather(site.input(1), 0)))
    if bias := site.optional(3):
        projected = op.Add(projected, site.slice(bias, 1, 0, 3 * size))
    if initial := site.optional(5):
        state = op.Gather(initial, 0)
    else:
        state = op.Expand(site.constant(0, site.dtype(x)), op.Concat(site.dims(x, 1, 2), [size], axis=0))
    results = {}
    for step in range(steps)[:: -1 if site.attribute("direction") == "reverse" else 1]:
        result = _next_state(site, op.Gather(projected, step), state, size)
        if lengths := site.optional(4):  # past its length, a sequence keeps its state and gives zeros
            is_real = op.Unsqueeze(op.Greater(site.cast(lengths, DT.INT64), step), axes=[1])
            state, result = op.Where(is_real, result, state), op.Where(is_real, result, 0)
        else:
            state = result
        results[step] = op.Unsqueeze(result, axes=[0, 1])
    return op.Concat(*(results[step] for step in range(steps)), axis=0), op.Unsqueeze(state, axes=[0])


def _gru(site: LoweringContext) -> Results:
    if site.attribute("layout"):
        return None
    return _by_direction(site) if site.attribute("direction") == "bidirectional" else _unrolled(site)


def _widened(site: LoweringContext) -> Results:
    """Add hidden units whose weights are all zero, and cut them from the results."""
    op, size = site.op, site.attribute("hidden_size")
    extra = LEAST_GRU_UNITS - size

    def padded_gates(weights: ir.Value, gates: int, further: int) -> ir.Value:
        by_gate = op.Pad(site.reshape(weights, [0, gates, size, -1]), [0, 0, 0, 0, 0, 0, extra, further])
        return site.reshape(by_gate, [0, gates * LEAST_GRU_UNITS, -1])

    weights = [padded_gates(site.input(1), 3, 0), padded_gates(site.input(2), 3, extra)]
    bias, initial = site.optional(3), site.optional(5)
    bias = bias and site.reshape(padded_gates(bias, 6, 0), [0, -1])
    initial = initial and op.Pad(initial, [0, 0, 0, 0, 0, extra])
    results = site.again([site.input(0), *weights, bias, site.optional(4), initial], hidden_size=LEAST_GRU_UNITS)
    return [site.slice(result, -1, 0, size) for result in results]


WIDER = LoweringRule("wider_gru", f"a GRU padded to {LEAST_GRU_UNITS} hidden units", {"GRU": _widened})
RULE = LoweringRule("gru", "a layer for each direction, or the arithmetic of each step", {"GRU": _gru})
