"""Converts a graph to fp16 or bf16, except for the nodes that have a reason to stay in fp32."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from pipeline.core import wildcards
from pipeline.core.errors import InputError, choices
from pipeline.graph.edit import DT, MOVEMENT_OPS, SHAPE_OPS, all_nodes, floats, identities, magnitudes, subgraphs
from pipeline.graph.precision.hazards import FloatLimits, Reasons
from pipeline.graph.precision.retype import own_type, retype, supports
from pipeline.graph.precision.weight_only import is_block_dequantizer

# Exact in any precision, so between fp32 neighbours they are not worth two casts.
_FOLLOWERS = MOVEMENT_OPS | {"Cast", "ConstantOfShape", "Relu", "MaxPool"}
# ONNX allows these, but TensorRT-RTX 1.7 does not build them. Found by building ONNX's own operator tests.
_TENSORRT_LACKS = {
    DT.FLOAT16: frozenset({"Celu"}),
    DT.BFLOAT16: frozenset({"Celu", "ConvTranspose", "GRU", "HardSwish", "LpNormalization", "LpPool", "Mish"}),
}
_QDQ = ("QuantizeLinear", "DequantizeLinear")


@dataclass(frozen=True)
class Fp32Node:
    """Names a node that stays in fp32, and the reason."""

    node: str
    op: str
    reason: str


def named(model: ir.Model, patterns: Sequence[str], setting: str) -> list[ir.Node]:
    """Finds the nodes that match these patterns, or that stand for one that does, and refuses an idle pattern."""
    by_name: dict[str, list[ir.Node]] = {}
    for node in all_nodes(model.graph):
        for name, _ in identities(node):
            by_name.setdefault(name, []).append(node)
    nodes: list[ir.Node] = []
    for pattern in patterns:
        names = [pattern] if pattern in by_name else wildcards.matching(pattern, by_name)
        if not names:
            examples = ", ".join(list(by_name)[:5])
            raise InputError(f"{setting}: no node matches '{pattern}'.", f"node names look like: {examples}.")
        nodes += dict.fromkeys(node for name in names for node in by_name[name])
    return nodes


def pinned(model: ir.Model, patterns: Sequence[str], ops: Sequence[str]) -> Reasons:
    """Finds the nodes that the user keeps in fp32."""
    nodes = list(all_nodes(model.graph))
    reasons = dict.fromkeys(named(model, patterns, "casting.keep_nodes"), "pinned by casting.keep_nodes")
    for op in ops:
        matching = [node for node in nodes if any(op_type.lower() == op.lower() for _, op_type in identities(node))]
        if not matching:
            present = sorted({node.op_type for node in nodes})
            raise InputError(f"casting.keep_ops: the model has no {op} node.", choices(op, present))
        reasons |= dict.fromkeys(matching, "pinned by casting.keep_ops")
    return reasons


def already_quantized(model: ir.Model) -> Reasons:
    """Finds the model's own Q/DQ nodes and their readers. Their scales stay, and no Cast may come between them.

    Weights in blocks are left out: their product runs in floats, of whichever type their scales have.
    """
    reasons: Reasons = {}
    for node in all_nodes(model.graph):
        if node.op_type in _QDQ and own_type(node) == DT.FLOAT and not is_block_dequantizer(node):
            users = node.outputs[0].consumers() if node.op_type == "DequantizeLinear" else ()
            reasons |= dict.fromkeys([node, *users], "part of the model's own quantization")
    return reasons


def narrow(model: ir.Model, dtype: ir.DataType, reasons: Reasons, io: ir.DataType | None = None) -> list[Fp32Node]:
    """Converts the model in place, and returns the nodes left in fp32."""
    nodes = [node for node in all_nodes(model.graph) if own_type(node) and not subgraphs(node)]
    kept = {node: reasons[node] for node in nodes if node in reasons}
    name = FloatLimits.of(dtype).name
    for node in nodes:
        if own_type(node) != dtype and not supports(model, node, dtype):
            kept.setdefault(node, f"ONNX has no {name} form of it, or its types are unknown")
        elif node.op_type in _TENSORRT_LACKS[dtype]:
            kept.setdefault(node, f"TensorRT has no {name} form of it")
    kept |= dict.fromkeys(_followers(nodes, kept, io), "only moves data between fp32 neighbours")
    chosen = {node: DT.FLOAT if node in kept else dtype for node in nodes}
    retype(model, chosen.get, io=io)
    return [
        Fp32Node(str(node.name), node.op_type, kept[node]) for node in nodes if node in kept and node.graph is not None
    ]


def _followers(nodes: list[ir.Node], kept: Reasons, io: ir.DataType | None) -> list[ir.Node]:
    """Finds the exact nodes whose group has only fp32 on both sides."""
    converted = set(nodes) - set(kept)
    free = {node for node in converted if node.op_type in _FOLLOWERS}

    def neighbours(node: ir.Node) -> list[ir.Node]:
        sources = [value.producer() for value in floats(node.inputs)]
        users = [user for value in floats(node.outputs) for user in value.consumers() if user.op_type not in SHAPE_OPS]
        return [other for other in (*sources, *users) if other in converted]

    def at_low_border(node: ir.Node) -> bool:
        borders = [v for v in floats([*node.inputs, *node.outputs]) if v.is_graph_input() or v.is_graph_output()]
        return any((io or value.dtype) not in (DT.FLOAT, DT.DOUBLE) for value in borders)

    pending = [node for node in converted if node not in free or at_low_border(node)]
    free -= set(pending)
    while pending:
        reached = free.intersection(neighbours(pending.pop()))
        free -= reached
        pending.extend(reached)
    return [node for node in nodes if node in free]


def vanishing_constants(model: ir.Model, dtype: ir.DataType, reasons: Reasons) -> int:
    """Counts the constant elements that conversion turns into zero."""
    used = {
        value: value.const_value
        for node in all_nodes(model.graph)
        if node not in reasons
        for value in floats(node.inputs)
        if value.const_value is not None and value.dtype != dtype
    }
    kind = FloatLimits.of(dtype).dtype.type
    vanishes = float(np.nextafter(kind(0), kind(1))) / 2
    chunks = (sizes for tensor in used.values() for sizes in magnitudes(tensor))
    return sum(int(np.count_nonzero((sizes > 0) & (sizes <= vanishes))) for sizes in chunks)
