"""Works out which values an input may take, by following it to the nodes that use it."""

from __future__ import annotations

import dataclasses
import re

import onnx_ir as ir

from pipeline.core.signature.info import TensorInfo
from pipeline.graph.edit import DT, MOVEMENT_OPS, attribute

_KEEPS_VALUES = MOVEMENT_OPS | {"Cast"}
_KEEPS_SIGN = _KEEPS_VALUES | {"Add", "Mul", "Sum", "ReduceSum", "ReduceMean"}
_NEEDS_POSITIVE = {"Log": 0, "Sqrt": 0, "Reciprocal": 0, "Div": 1, "Mod": 1}
_FACTORS = re.compile(r"(^|[._/])(scales?|speed|temperature)$")


def _uses(value: ir.Value, through: frozenset[str]) -> list[tuple[ir.Node, int]]:
    uses, pending, seen = [], [value], set()
    while pending:
        for node, index in pending.pop().uses():
            uses.append((node, index))
            carries = index == 0 or node.op_type in ("Concat", "Where", "Add", "Mul", "Sum")
            if node.op_type in through and carries and node not in seen:
                seen.add(node)
                pending.extend(node.outputs)
    return uses


def _index_limit(node: ir.Node) -> int:
    """Returns how many entries the node picks from, or 1 if that is not known, since index 0 is always valid."""
    data = node.inputs[0]
    if data is None or data.shape is None:
        return 1
    sizes = list(data.shape) if node.op_type.endswith("ND") else [data.shape[attribute(node, "axis", 0)]]
    return min(size if isinstance(size, int) else 1 for size in sizes)


def _is_lengths(model: ir.Model, value: ir.Value) -> bool:
    """Tells whether an input holds the length of each padded sequence, from which the graph makes a mask."""
    has_sequences = any(len(other.shape or ()) > 1 for other in model.graph.inputs)
    is_vector = len(value.shape or ()) == 1 and value.dtype in (DT.INT32, DT.INT64)
    is_named = re.search(r"(^|[._/])len(gth)?s?$", str(value.name).lower())
    is_compared = any(node.op_type.startswith(("Less", "Greater")) for node, _ in _uses(value, _KEEPS_VALUES))
    return bool(has_sequences and is_vector and is_named and is_compared)


def with_domain(model: ir.Model, tensor: TensorInfo) -> TensorInfo:
    """Returns the input with the kind of values that the graph accepts for it."""
    value = next(candidate for candidate in model.graph.inputs if candidate.name == tensor.name)
    limits = [
        _index_limit(node)
        for node, index in _uses(value, _KEEPS_VALUES)
        if index == 1 and node.op_type.startswith(("Gather", "Scatter"))
    ]
    name = tensor.name.lower()
    if "mask" in name or tensor.dtype == "bool":
        domain = "mask"
    elif limits:
        return dataclasses.replace(tensor, domain="index", limit=min(limits))
    elif _is_lengths(model, value):
        domain = "lengths"
    elif "float" in tensor.dtype and len(tensor.shape) < 2 and _FACTORS.search(name):
        domain = "factor"
    elif any(_NEEDS_POSITIVE.get(node.op_type) == index for node, index in _uses(value, _KEEPS_SIGN)):
        domain = "positive"
    else:
        domain = "mask" if tensor.dtype in ("int32", "int64") else "any"  # 0 and 1 suit most other uses of integers
    return dataclasses.replace(tensor, domain=domain)
