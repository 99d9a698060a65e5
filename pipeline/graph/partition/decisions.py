"""Finds the nodes whose output sizes depend on the data, and the roundings and thresholds that decide those sizes.

A value within rounding error of a threshold may fall on either side of it, and every later tensor then has another
size. So decisions stay on onnxruntime, where a check can give them the reference's results.
"""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir

from pipeline.graph.edit import MULTIPLY_ADD_OPS, is_float, operand
from pipeline.graph.partition.dataflow import Dataflow, reads

# The inputs whose values give an output's size.
_SIZE_OPERANDS = {
    "ConstantOfShape": (0,),
    "Expand": (1,),
    "OneHot": (1,),
    "Pad": (1,),
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Resize": (2, 3),
    "Slice": (1, 2, 3, 4),
    "Split": (1,),
    "Tile": (1,),
    "TopK": (1,),
    "Upsample": (1,),
}
# Likewise, for operators that may still be built or lowered.
_SELECTING_OPERANDS = {
    "Compress": (1,),
    "If": (0,),
    "Loop": (0, 1),
    "NonMaxSuppression": (0, 1),
    "NonZero": (0,),
    "Unique": (0,),
}
_ROUNDINGS = frozenset({"Ceil", "Floor", "Round", "Sign"})


def whole_results(node: ir.Node) -> list[ir.Value]:
    """Lists the outputs of a node that are whole numbers or booleans whatever its inputs are."""
    return [value for value in node.outputs if value.name and (node.op_type in _ROUNDINGS or not is_float(value))]


def sized_by_values(flow: Dataflow) -> set[ir.Node]:
    """Returns the nodes that take a size from computed data, which no engine can."""
    return {
        node
        for node in flow.data_nodes
        if any(flow.holds_data(operand(node, index)) for index in _SIZE_OPERANDS.get(node.op_type, ()))
    }


def sized_by_data(model: ir.Model) -> set[str]:
    """Names the tensors of the main graph that follow a node whose output's size the data decides."""
    flow, following = Dataflow(model), set[ir.Value]()
    for node in model.graph:
        selects = node.op_type not in ("If", "Loop") and deciding_operands(node, flow)
        if selects or not following.isdisjoint(reads(node)):
            following.update(node.outputs)
    return {str(value.name) for value in following}


def deciding_operands(node: ir.Node, flow: Dataflow) -> list[ir.Value]:
    """Lists the inputs of a node through which the data decides the size of its output."""
    slots = _SIZE_OPERANDS.get(node.op_type) or _SELECTING_OPERANDS.get(node.op_type, ())
    return [value for index in slots if (value := operand(node, index)) is not None and flow.holds_data(value)]


def leading_to(sized: Collection[ir.Node], flow: Dataflow) -> tuple[list[ir.Node], set[ir.Node]]:
    """Returns the decisions behind the sizes of these nodes' outputs, and all the nodes from there to these.

    A decision is a node that makes whole numbers or booleans from other numbers.
    """
    whole: set[ir.Value] = set()  # values that a small error upstream either leaves as they are or changes by a step
    is_decision: dict[ir.Node, bool] = {}
    for node in flow.data_nodes:
        continuous = any(flow.holds_data(value) and is_float(value) and value not in whole for value in node.inputs)
        keeps_whole = not continuous and node.op_type not in MULTIPLY_ADD_OPS and not node.op_type.startswith("Random")
        results = node.outputs if keeps_whole else whole_results(node)
        whole.update(results)
        is_decision[node] = continuous and bool(results) and node.op_type not in ("If", "Loop", "Scan")
    selecting = [node for node in sized if is_decision[node] and node.op_type in _SELECTING_OPERANDS]
    between = set(selecting)
    pending = [value for node in sized if node not in between for value in deciding_operands(node, flow)]
    while pending:
        producer = (value := pending.pop()).producer()
        if producer is not None and value in whole and producer not in between:
            between.add(producer)
            pending += [] if is_decision[producer] else filter(flow.holds_data, filter(None, producer.inputs))
    return [node for node in flow.data_nodes if node in between and is_decision[node]], between
