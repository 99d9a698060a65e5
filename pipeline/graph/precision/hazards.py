"""Finds the nodes that low precision would break, and says why."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import (
    DT,
    KEEP_FP32,
    MOVEMENT_OPS,
    MULTIPLY_ADD_OPS,
    SHAPE_OPS,
    all_nodes,
    attribute,
    floats,
    is_float,
    magnitudes,
    subgraphs,
)
from pipeline.graph.precision import residual_streams

Reasons = dict[ir.Node, str]
_INDEX_TYPES = (DT.INT32, DT.INT64)
# Float inputs that are coordinates, counts or scales.
_COORDINATES = {
    "Resize": (1, 2),
    "Upsample": (1,),
    "Range": (0, 1, 2),
    "GridSample": (1,),
    "RoiAlign": (1,),
    "OneHot": (0, 1),
}
# Here one tiny element matters, however large the others are.
_DIVIDES = frozenset({"Div", "Reciprocal", "Sqrt", "Log", "Pow", "BatchNormalization"})
_CARRIES_HUGE = MOVEMENT_OPS | {"Add", "Sub", "Mul", "Neg", "Cast", "ConstantOfShape", "Trilu"}
_CARRIES_TINY = (MOVEMENT_OPS - {"Gather"}) | {"Sqrt", "Reciprocal", "Pow", "Cast"}
_FLOORS = frozenset({"Add", "Max", "Clip"})
# Their results can be far larger than their inputs.
_GROWS = frozenset({"Pow", "Exp", "Sinh", "Cosh", "CumSum", "ReduceSum", "ReduceSumSquare", "ReduceProd", "ReduceL1"})
_CARRIES_GROWN = _CARRIES_HUGE | _GROWS | {"ReduceMean", "ReduceMax", "ReduceMin", "Max", "Min", "Clip", "Abs", "Relu"}
_CARRIES_GROWN |= {"Sqrt", "Reciprocal"}
_SQUARES_INSIDE = frozenset({"ReduceL2", "LpNormalization"})


@dataclass(frozen=True)
class FloatLimits:
    """Describes the numbers that a narrow float type can hold."""

    name: str
    dtype: np.dtype
    largest: float
    smallest: float  # below this, digits are lost
    exact_integers: int

    @staticmethod
    def of(dtype: ir.DataType) -> FloatLimits:
        info = ml_dtypes.finfo(dtype.numpy())
        name = "fp16" if dtype == DT.FLOAT16 else "bf16"
        return FloatLimits(name, dtype.numpy(), float(info.max), float(info.smallest_normal), 2 ** (info.nmant + 1))


def find(model: ir.Model, dtype: ir.DataType, ranges: Mapping[str, float] | None, headroom: float) -> Reasons:
    """Gives each node that must stay in fp32 its reason. `ranges` is None where they could not be measured."""
    limits = FloatLimits.of(dtype)
    unknown: Iterable[tuple[ir.Node, str]] = ()
    if dtype == DT.FLOAT16:  # bf16 has fp32's range
        unknown = _may_overflow(model) if ranges is None else _unreached(model, ranges)
    activations = _activations(model, limits, ranges or {}, headroom)
    streams = _overflowing_streams(model, limits, ranges or {})
    return _first_reasons(
        marked(model).items(), unknown, _constants(model, limits), activations, _indices(model), streams
    )


def too_large_constants(model: ir.Model, dtype: ir.DataType) -> Reasons:
    """Finds the nodes that cannot be converted at all, since a constant that they use would become infinite."""
    return _first_reasons(_constants(model, FloatLimits.of(dtype), tiny_too=False))


def _first_reasons(*sources: Iterable[tuple[ir.Node, str]]) -> Reasons:
    reasons: Reasons = {}
    for node, reason in itertools.chain(*sources):
        reasons.setdefault(node, reason)
    return reasons


def marked(model: ir.Model) -> Reasons:
    """Finds the nodes that an earlier pass made, and that are only right in fp32."""
    return {node: reason for node in all_nodes(model.graph) if (reason := node.metadata_props.get(KEEP_FP32))}


def _may_overflow(model: ir.Model) -> Iterator[tuple[ir.Node, str]]:
    """Yields the squares, exponentials and sums, and the nodes that carry their results to where they are used up."""
    seen: set[ir.Node] = set()
    for node in all_nodes(model.graph):
        squares = node.op_type in _SQUARES_INSIDE or (node.op_type == "Mul" and node.inputs[0] is node.inputs[1])
        if (squares or node.op_type in _GROWS) and floats(node.outputs):
            reason = f"the range of '{node.outputs[0].name}' could not be measured, and it can be large"
            yield node, reason
            yield from _downstream(node, _CARRIES_GROWN, reason, seen)


def _unreached(model: ir.Model, ranges: Mapping[str, float]) -> Iterator[tuple[ir.Node, str]]:
    """Yields the nodes of each branch or loop that no input reached, and every node that its results flow into.

    Those later nodes were measured only on what the other branch gave them.
    """
    if not ranges:
        return
    seen: set[ir.Node] = set()
    owners = {body: node for node in all_nodes(model.graph) for body in subgraphs(node)}
    for body, owner in owners.items():
        results = [value for node in body for value in floats(node.outputs) if value.dtype != DT.DOUBLE]
        if not results or any(value.name in ranges for value in results):
            continue
        place = f"{owner.op_type} '{owner.name}'"
        yield from ((node, f"no input reached this part of {place}") for node in all_nodes(body))
        if any(floats(node.outputs) and node.op_type not in MOVEMENT_OPS | {"Cast"} for node in all_nodes(body)):
            reason = f"it follows a part of {place} that no input reached"
            yield from ((node, reason) for node in _fed_by(owner, owners, seen))


def _fed_by(start: ir.Node, owners: Mapping[ir.Graph, ir.Node], seen: set[ir.Node]) -> Iterator[ir.Node]:
    """Yields every node that the float results of `start` flow into, through subgraphs too."""
    pending = [start]
    while pending:
        for value in floats(pending.pop().outputs):
            users = [user for user in value.consumers() if user.op_type not in SHAPE_OPS]
            users += [inner for user in users for body in subgraphs(user) for inner in all_nodes(body)]
            if value.is_graph_output() and value.graph is not None and value.graph in owners:
                users.append(owners[value.graph])
            fresh = [user for user in dict.fromkeys(users) if user not in seen]
            seen.update(fresh)
            pending += fresh
            yield from fresh


def _constants_of(node: ir.Node) -> Iterator[tuple[int, str, ir.TensorProtocol]]:
    for index, value in enumerate(node.inputs):
        if value is not None and is_float(value) and value.const_value is not None:
            yield index, str(value.name), value.const_value
    fill = attribute(node, "value") if node.op_type == "ConstantOfShape" else None
    if fill is not None and is_float(node.outputs[0]):
        yield 0, "value", fill


def _extremes(tensor: ir.TensorProtocol, limits: FloatLimits) -> tuple[float, float]:
    """Finds the largest finite magnitude, and the smallest one that rounding would damage (0 if none)."""
    largest, damaged = 0.0, np.inf
    for sizes in magnitudes(tensor):
        largest = max(largest, float(sizes.max(initial=0, where=np.isfinite(sizes))))
        tiny = sizes[sizes < limits.smallest]
        damaged = min(damaged, float(tiny.min(initial=np.inf, where=tiny.astype(limits.dtype) != tiny)))
    return largest, 0.0 if damaged == np.inf else damaged


def _constants(model: ir.Model, limits: FloatLimits, *, tiny_too: bool = True) -> Iterator[tuple[ir.Node, str]]:
    huge: set[ir.Node] = set()
    tiny: set[ir.Node] = set()
    extremes: dict[int, tuple[float, float]] = {}  # weights may be shared by thousands of nodes
    for node in all_nodes(model.graph):
        for index, name, tensor in _constants_of(node):
            if id(tensor) not in extremes:
                extremes[id(tensor)] = _extremes(tensor, limits)
            largest, damaged = extremes[id(tensor)]
            is_bias = node.op_type in MULTIPLY_ADD_OPS and index > 1
            if largest > limits.largest:
                reason = f"constant '{name}' holds {largest:.3g}, beyond {limits.name}"
                yield node, reason
                if node.op_type in _CARRIES_HUGE:
                    yield from _downstream(node, _CARRIES_HUGE, f"{reason} upstream", huge)
            elif tiny_too and damaged and not is_bias and (largest < limits.smallest or _divides_by(node, index)):
                reason = f"constant '{name}' holds {damaged:.3g}, too small for {limits.name}"
                yield node, reason
                if node.op_type in _FLOORS and tensor.size == 1:
                    yield from _downstream(node, _CARRIES_TINY, f"{reason} upstream", tiny)


def _divides_by(node: ir.Node, index: int) -> bool:
    return node.op_type in _DIVIDES and index == {"Div": 1, "BatchNormalization": 4}.get(node.op_type, 0)


def _downstream(
    start: ir.Node, through: frozenset[str], reason: str, seen: set[ir.Node]
) -> Iterator[tuple[ir.Node, str]]:
    """Follows a value to where it is used up, since a mask or an epsilon matters on unmeasured inputs too."""
    pending = [start]
    while pending:
        for user in (user for value in floats(pending.pop().outputs) for user in value.consumers()):
            if user not in seen and user.op_type not in MULTIPLY_ADD_OPS | SHAPE_OPS:
                seen.add(user)
                yield user, reason
                if user.op_type in through:
                    pending.append(user)


def _activations(
    model: ir.Model, limits: FloatLimits, ranges: Mapping[str, float], headroom: float
) -> Iterator[tuple[ir.Node, str]]:
    def too(word: str, size: float) -> str:
        fits = limits.smallest <= size <= limits.largest
        return f"{size:.3g}, too {word} for {limits.name}" + (f" with casting.headroom={headroom:g}" if fits else "")

    for node in all_nodes(model.graph):
        for value in floats([*node.outputs, *node.inputs]):
            size = ranges.get(str(value.name), 0.0)
            if size * headroom > limits.largest:
                yield node, f"'{value.name}' reaches {too('large', size)}"
            elif 0 < size < limits.smallest * headroom:
                yield node, f"'{value.name}' stays under {too('small', size)}"
            elif node.op_type in _SQUARES_INSIDE and size * size * headroom > limits.largest:
                yield node, f"squares of '{value.name}' reach {too('large', size * size)}"
            elif size > limits.exact_integers and _from_integers(value) and node.op_type not in MULTIPLY_ADD_OPS:
                yield node, f"'{value.name}' counts up to {size:.0f}, which {limits.name} cannot hold exactly"


def _overflowing_streams(
    model: ir.Model, limits: FloatLimits, ranges: Mapping[str, float]
) -> Iterator[tuple[ir.Node, str]]:
    """Yields all of a residual stream that overflows anywhere, and in every layer the kind of product that does.

    Such a model puts a huge value into the stream for a few tokens, and the input decides in which layer. Flan-T5 does
    so in its seventh on most sentences, and in its third on some, where no headroom would have allowed for it.
    """

    def overflows(node: ir.Node) -> bool:
        return ranges.get(str(node.outputs[0].name), 0.0) > limits.largest

    seen: set[ir.Node] = set()
    for stream in residual_streams.find(model):
        if first := next((step.add for step in stream if overflows(step.add)), None):
            reason = f"the residual stream overflows at '{first.name}', and on other inputs it may do so earlier"
            shapes = {step.weight_shape for step in stream if overflows(step.contribution[0])}
            for step in stream:
                yield from ((node, reason) for node in step.contribution if step.weight_shape in shapes)
                yield step.add, reason
                yield from _downstream(step.add, _CARRIES_GROWN, reason, seen)


def _from_integers(value: ir.Value) -> bool:
    producer = value.producer()
    source = producer.inputs[0] if producer and producer.op_type == "Cast" else None
    return source is not None and source.dtype in _INDEX_TYPES


def _indices(model: ir.Model) -> Iterator[tuple[ir.Node, str]]:
    seen: set[ir.Node] = set()
    for node in all_nodes(model.graph):
        if node.op_type == "Cast" and node.outputs[0].dtype in _INDEX_TYPES:
            deciding = floats(node.inputs)
        else:
            slots = _COORDINATES.get(node.op_type, ())
            deciding = floats(value for index, value in enumerate(node.inputs) if index in slots)
        if deciding and node.op_type not in ("Cast", "Resize", "Upsample"):
            yield node, "works on coordinates"
        for source in _upstream(deciding, _ends_index_arithmetic, seen):
            yield source, f"decides a shape or index at '{node.name}'"


def _ends_index_arithmetic(node: ir.Node) -> bool:
    return node.op_type in MULTIPLY_ADD_OPS or bool(subgraphs(node))


def _upstream(values: list[ir.Value], stop: Callable[[ir.Node], bool], seen: set[ir.Node]) -> Iterator[ir.Node]:
    pending = list(values)
    while pending:
        node = pending.pop().producer()
        if node is not None and node not in seen and not stop(node):
            seen.add(node)
            yield node
            pending.extend(floats(node.inputs))
