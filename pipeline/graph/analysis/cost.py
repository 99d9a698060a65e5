"""Estimates the arithmetic, memory traffic and alignment of each node, from shapes alone."""

from __future__ import annotations

import math
from dataclasses import dataclass

import onnx_ir as ir

from pipeline.core.signature.info import Shape
from pipeline.graph.analysis import control_flow
from pipeline.graph.analysis.static_shapes import StaticTensors
from pipeline.graph.edit import DT, MULTIPLY_ADD_OPS, PRODUCT_OPS, attribute, floats, only_consumer

_PRECISIONS = {
    DT.FLOAT: "fp32",
    DT.DOUBLE: "fp32",
    DT.FLOAT16: "fp16",
    DT.BFLOAT16: "bf16",
    DT.INT8: "int8",
    DT.FLOAT8E4M3FN: "fp8",
}
# Channel counts that fill a tensor core's 16-byte loads.
_ALIGNMENT = {"fp32": 4, "fp16": 8, "bf16": 8, "int8": 16, "fp8": 16}


@dataclass(frozen=True)
class NodeCost:
    """Holds one node's arithmetic and memory traffic."""

    name: str
    op: str
    precision: str
    flops: int
    weight_bytes: int
    reads: dict[str, int]  # bytes by tensor, so that what a fused layer keeps to itself can be left out
    writes: dict[str, int]
    channels: tuple[int, int] | None  # in and out, for dense convolutions and matrix products
    alignment: int
    feeds_output: bool


def multiply_adds(node: ir.Node, tensors: StaticTensors) -> int:
    """Counts a node's multiply-adds. Where sizes depend on the data, each weight is taken to be used once."""
    if node.op_type not in MULTIPLY_ADD_OPS:
        return 0
    shapes = [tensors[value].shape for value in node.inputs if value in tensors]
    result = next((value for value in node.outputs if value in tensors), None)
    if result is None or len(shapes) < 2:
        return max(map(math.prod, shapes), default=1)
    produced = tensors[result].size
    if node.op_type == "Conv":
        return produced * math.prod(shapes[1][1:])
    if node.op_type == "ConvTranspose":
        return math.prod(shapes[0]) * math.prod(shapes[1][1:])
    if node.op_type == "MatMul":
        return produced * shapes[0][-1]
    if node.op_type == "Gemm":
        return produced * shapes[0][0 if attribute(node, "transA") else 1]
    if node.op_type == "Einsum":
        return _einsum_steps(attribute(node, "equation"), shapes)
    if node.op_type in ("LSTM", "GRU", "RNN"):
        return math.prod(shapes[0][:2]) * (math.prod(shapes[1]) + math.prod(shapes[2]))
    return 2 * produced * shapes[1][-2]  # Attention


def _einsum_steps(equation: str, shapes: list[Shape]) -> int:
    sizes: dict[str | int, int] = {}
    for term, shape in zip(equation.replace(" ", "").split("->")[0].split(","), shapes, strict=False):
        before, _, after = term.partition("...")
        labels = [*before, *range(len(before) + len(after) - len(shape), 0), *after]
        sizes |= {label: max(size, sizes.get(label, 0)) for label, size in zip(labels, shape, strict=False)}
    return math.prod(sizes.values())


def _precision(node: ir.Node) -> str:
    sources = [value.producer() if value else None for value in node.inputs[:2]]
    if len(sources) == 2 and all(source and source.op_type == "DequantizeLinear" for source in sources):
        stored = sources[0].inputs[0] if sources[0] else None
        return _PRECISIONS.get(stored.dtype, "int8") if stored and stored.dtype else "int8"
    values = floats(node.outputs) or floats(node.inputs)
    return _PRECISIONS[values[0].dtype] if values and values[0].dtype else "other"


def _channels(node: ir.Node, tensors: StaticTensors) -> tuple[int, int] | None:
    if node.op_type not in PRODUCT_OPS or attribute(node, "group", 1) != 1:
        return None
    weights = tensors.get(node.inputs[1]) if node.inputs[1] else None
    if weights is None or len(weights.shape) < 2:
        return None
    first, second = weights.shape[-2:] if node.op_type == "MatMul" else weights.shape[:2]
    return (second, first) if node.op_type == "Conv" or attribute(node, "transB") else (first, second)


def _feeds_output(value: ir.Value) -> bool:
    user = only_consumer(value)
    return value.is_graph_output() or (user is not None and user.op_type == "Cast" and _feeds_output(user.outputs[0]))


def node_costs(model: ir.Model, tensors: StaticTensors) -> list[NodeCost]:
    """Returns the cost of each node that touches data, in subgraphs too. Arithmetic on shapes is left out."""
    costs, tensors = [], dict(tensors)
    for node, times in control_flow.node_run_counts(model.graph, tensors, model.opset_imports):
        work = round(times * multiply_adds(node, tensors))
        outputs = [value for value in node.outputs if value in tensors and tensors[value].value is None]
        if outputs or work:
            inputs = [value for value in node.inputs if value is not None and value in tensors]
            costs.append(
                NodeCost(
                    name=str(node.name),
                    op=node.op_type,
                    precision=_precision(node),
                    flops=2 * work,
                    weight_bytes=sum(tensors[value].size_bytes for value in inputs if value.is_initializer()),
                    reads={
                        str(value.name): tensors[value].size_bytes for value in inputs if not value.is_initializer()
                    },
                    writes={str(value.name): tensors[value].size_bytes for value in outputs},
                    channels=_channels(node, tensors),
                    alignment=_ALIGNMENT.get(_precision(node), 1),
                    feeds_output=any(_feeds_output(value) for value in outputs),
                )
            )
    return costs


def flop_shares(costs: list[NodeCost]) -> dict[str, float]:
    """Returns the share of multiply-adds in each precision."""
    total = sum(cost.flops for cost in costs)
    precisions = sorted({cost.precision for cost in costs if cost.flops})
    return {name: sum(cost.flops for cost in costs if cost.precision == name) / total for name in precisions}


def peak_bytes(model: ir.Model, tensors: StaticTensors) -> int:
    """Returns the most activation memory alive at once when nodes run in order."""
    last_use = {value: node for node in model.graph for value in node.inputs if value and not value.is_initializer()}
    alive = peak = sum(tensors[value].size_bytes for value in model.graph.inputs if value in tensors)
    for node in model.graph:
        alive += sum(tensors[value].size_bytes for value in node.outputs if value in tensors)
        peak = max(peak, alive)
        for value in set(node.inputs):
            if value in tensors and last_use.get(value) is node and not value.is_graph_output():
                alive -= tensors[value].size_bytes
    return peak
