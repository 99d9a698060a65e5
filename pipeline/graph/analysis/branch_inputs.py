"""Finds the inputs that pick a branch of an If, and values for them that reach each branch."""

from __future__ import annotations

import itertools
from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from pipeline.graph.analysis import static_shapes
from pipeline.graph.edit import DT, SHAPE_OPS, all_nodes, constant

Setting = dict[str, float]  # a value for each input that picks a branch
_MOST_SETTINGS = 16


def settings(model: ir.Model, shape_tensors: Collection[str] = ()) -> list[Setting]:
    """Returns the combinations of values to try, or none if no single-number input decides an If.

    Shape tensors are left out, since the profile gives their values.
    """
    conditions = [node.inputs[0] for node in all_nodes(model.graph) if node.op_type == "If" and node.inputs[0]]
    origins = {condition: _origins(condition) for condition in conditions}
    values = {}
    for value in model.graph.inputs:
        decided = {condition: sources for condition, sources in origins.items() if value in sources}
        if decided and value.name not in shape_tensors and all(size == 1 for size in value.shape or ()):
            distinct = [0.0, 1.0] if value.dtype == DT.BOOL else _distinct_values(model, value, decided)
            if len(distinct) > 1:
                values[str(value.name)] = distinct
    return [dict(zip(values, row, strict=True)) for row in _combinations(list(values.values()))] if values else []


def decided_ifs(model: ir.Model, switches: Collection[str]) -> list[ir.Node]:
    """Lists the Ifs, at any depth, whose conditions are computed from these inputs."""
    inputs = {value for value in model.graph.inputs if value.name in switches}
    ifs = (node for node in all_nodes(model.graph) if node.op_type == "If")
    return [node for node in ifs if node.inputs[0] and inputs & _origins(node.inputs[0])]


def _combinations(columns: list[list[float]]) -> list[tuple[float, ...]]:
    """Returns every combination, or where those are too many, each value among the others' first and last ones."""
    rows = list(itertools.islice(itertools.product(*columns), _MOST_SETTINGS + 1))
    if len(rows) <= _MOST_SETTINGS:
        return rows
    bases = [tuple(column[end] for column in columns) for end in (0, -1)]
    varied = (
        (*base[:index], number, *base[index + 1 :])
        for base in bases
        for index, column in enumerate(columns)
        for number in column
    )
    return list(dict.fromkeys(varied))


def _origins(condition: ir.Value) -> set[ir.Value]:
    """Returns the values that a condition is computed from. One that only lends its shape is not among them."""
    pending, seen = [condition], set()
    while pending:
        if (value := pending.pop()) not in seen:
            seen.add(value)
            if (producer := value.producer()) and producer.op_type not in SHAPE_OPS:
                pending.extend(operand for operand in producer.inputs if operand is not None)
    return seen


def _distinct_values(model: ir.Model, switch: ir.Value, origins: dict[ir.Value, set[ir.Value]]) -> list[float]:
    """Returns one number for each outcome of the conditions, from among those that they compare the input with."""
    assert switch.dtype
    sources = set().union(*origins.values())
    nodes = [node for node in all_nodes(model.graph) if not sources.isdisjoint(node.outputs)]
    small = {
        source: constant(source)
        for source in sources
        if source.const_value is not None and source.const_value.size <= _MOST_SETTINGS
    }
    constants = {value: array for value, array in small.items() if array is not None and array.dtype != object}
    numbers = sorted({float(element) for array in constants.values() for element in array.flat if abs(element) < 2**31})
    by_outcome: dict[tuple[bool, ...], float] = {}
    for number in (*numbers, *(base + 1 for base in numbers), *(base - 1 for base in numbers), 0.0, 1.0):
        known = constants | {switch: np.full([1] * len(switch.shape or ()), number).astype(switch.dtype.numpy())}
        for node in nodes:
            if all(value is None or value in known for value in node.inputs):
                operands = {str(value.name): known[value] for value in node.inputs if value is not None}
                known.update(
                    zip(node.outputs, static_shapes.evaluate(node, operands, model.opset_imports), strict=False)
                )
        by_outcome.setdefault(
            tuple(bool(known[condition].all()) for condition in origins if condition in known),
            float(known[switch].item()),
        )
    return list(by_outcome.values())


def applied(setting: Setting, feeds: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Returns the feeds with these values in the inputs that pick branches."""
    return feeds | {name: np.full_like(feeds[name], number) for name, number in setting.items()}
