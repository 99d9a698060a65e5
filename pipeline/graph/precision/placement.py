"""Places Q/DQ pairs so that TensorRT can keep activations in 8 bits from one kernel to the next.

A pair before each product is enough for the product itself. But a tensor that one reader takes in floating point has
to be written in floating point, and that splits the kernel which makes it. So three more kinds of reader get a pair,
where their own result is read in 8 bits:

- The shortcut of a residual Add. The convolution on the other side has none, and so fuses with the Add.
- Average pooling of what a quantized convolution made.
- Concat, MaxPool and nearest Resize. TensorRT moves a Q backwards through these by itself, so they need a pair only on
  a tensor that has other readers too. All the pairs around them share one range, or it would have to rescale.
"""

from __future__ import annotations

from collections.abc import Collection, Container, Iterable, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from pipeline.graph.edit import SHAPE_OPS, attribute

Edge = tuple[ir.Node, int]  # a node, and the index of one of its inputs
_MOST_WIDENING = 2  # a reader gives up one bit to share a range, and no more
_AVERAGES = ("AveragePool", "GlobalAveragePool")
_RESHAPES = ("Flatten", "Reshape", "Squeeze", "Unsqueeze", "Identity")
_POINTWISE = frozenset(
    "Add BatchNormalization Clip Div HardSigmoid HardSwish LeakyRelu Mul PRelu Relu Sigmoid Sub Tanh".split()  # noqa: SIM905
)


@dataclass(frozen=True)
class Placement:
    """Lists the inputs that get a Q/DQ pair, and the tensors that share a range."""

    edges: dict[Edge, ir.Value]  # in running order
    groups: list[list[ir.Value]]  # of tensors that share a range

    def ranges(self, calibrated: Mapping[str, float]) -> dict[Edge, float]:
        shared: dict[ir.Value, float] = {}
        for group in self.groups:
            shared |= dict.fromkeys(group, max(calibrated.get(str(value.name), 0.0) for value in group))
        by_edge = {}
        for (node, index), value in self.edges.items():
            tensor_range = calibrated.get(str(value.name), shared[value])
            by_edge[node, index] = (
                shared[value] if _carries(node) or tensor_range * _MOST_WIDENING >= shared[value] else tensor_range
            )
        return by_edge


def place(
    graph: ir.Graph,
    products: Collection[ir.Node],
    precision: str,
    calibrated: Container[str] | None = None,
    wide: Container[ir.Node] = (),
) -> Placement:
    """Places the pairs for these products. Nodes in `wide` get none, and nor do tensors that are not `calibrated`."""
    chosen, positions = set(products), {node: index for index, node in enumerate(graph)}
    kernels, shortcuts = _kernels(graph, chosen, wide)
    edges = {(node, 0): data for node in products if (data := node.inputs[0])}
    narrow = set(edges)  # what is read in 8 bits, with or without a pair of its own
    feeding: set[ir.Node] = set()  # nodes that a kernel can run on the way to such reads
    links = []
    for node in reversed(graph):
        result, readers = node.outputs[0], _readers(node.outputs[0])
        if node in chosen or node in wide or node.domain or not readers or result.is_graph_output():
            continue
        if not all(edge in narrow or edge[0] in feeding for edge in readers):
            continue
        if precision == "int8" and _carries(node) and narrow.issuperset(readers):
            for index, value in _operands(node)[: None if node.op_type == "Concat" else 1]:
                narrow.add((node, index))
                links.append((value, result))
                if len(_readers(value)) > 1:
                    edges[node, index] = value
        elif node in shortcuts or (precision == "int8" and node.op_type in _AVERAGES and node.inputs[0] in kernels):
            index, value = _operands(node)[shortcuts.get(node, 0)]
            if calibrated is None or value.name in calibrated:
                narrow.add((node, index))
                edges[node, index] = value
        elif node.op_type in _RESHAPES or result in kernels:
            feeding.add(node)
    edges = dict(sorted(edges.items(), key=lambda entry: (positions[entry[0][0]], entry[0][1])))
    return Placement(edges, _groups(edges.values(), links))


def _readers(value: ir.Value) -> list[Edge]:
    return [(node, index) for node, index in value.uses() if node.op_type not in SHAPE_OPS]


def _operands(node: ir.Node) -> list[tuple[int, ir.Value]]:
    return [(index, value) for index, value in enumerate(node.inputs) if value and value.const_value is None]


def _carries(node: ir.Node) -> bool:
    """Says whether rounding a node's inputs and rounding its result come to the same."""
    if node.op_type == "Resize":
        return attribute(node, "mode", "nearest") == "nearest" and not attribute(node, "extrapolation_value")
    return node.op_type in ("Concat", "MaxPool") and len(node.outputs) == 1


def _kernels(
    graph: ir.Graph, chosen: Container[ir.Node], wide: Container[ir.Node]
) -> tuple[dict[ir.Value, ir.Node], dict[ir.Node, int]]:
    """Finds the quantized convolution whose kernel makes each tensor, and which operand of an Add is its shortcut."""
    kernels: dict[ir.Value, ir.Node] = {}
    shortcuts: dict[ir.Node, int] = {}
    depths: dict[ir.Value, int] = {}
    summed: set[ir.Node] = set()  # a kernel has room for one shortcut
    for node in graph:
        operands = [value for _, value in _operands(node)]
        depth = max((depths.get(value, 0) for value in operands), default=0)
        depths |= dict.fromkeys(node.outputs, depth + (node.op_type in ("Conv", "ConvTranspose")))
        sources = {kernels.get(value) for value in operands}
        if node in chosen and node.op_type == "Conv":
            kernels[node.outputs[0]] = node
        elif node in wide or node.domain or node.op_type not in _POINTWISE:
            continue
        elif len(sources) == 1 and (source := sources.pop()):
            kernels[node.outputs[0]] = source
        elif node.op_type == "Add" and len(operands) == 2:
            main = max(operands, key=lambda value: depths.get(value, 0))
            if main in kernels and kernels[main] not in summed and len(_readers(main)) == 1:
                summed.add(kernels[main])
                kernels[node.outputs[0]], shortcuts[node] = kernels[main], 1 - operands.index(main)
    return kernels, shortcuts


def _groups(values: Iterable[ir.Value], links: list[tuple[ir.Value, ir.Value]]) -> list[list[ir.Value]]:
    neighbours: dict[ir.Value, list[ir.Value]] = {}
    for one, other in links:
        neighbours.setdefault(one, []).append(other)
        neighbours.setdefault(other, []).append(one)
    groups, seen = [], set()
    for value in values:
        if value not in seen:
            seen.add(value)
            groups.append(group := [value])
            for member in group:
                fresh = [other for other in dict.fromkeys(neighbours.get(member, ())) if other not in seen]
                seen.update(fresh)
                group += fresh
    return groups
