"""Tells which tensors each node of a main graph needs, and cuts out the model that some nodes form."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence

import onnx_ir as ir

from pipeline.graph.edit import SHAPE_OPS, all_nodes, is_random, subgraphs, with_inner
from pipeline.graph.interface.output_selection import is_numeric

_PICKING_OPS = frozenset({"Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Unsqueeze"})
_SMALL_ELEMENTS = 16


def reads(node: ir.Node) -> list[ir.Value]:
    """Lists the values of the node's own graph that it reads, from inside its subgraphs too."""
    members = with_inner(node)
    operands = [value for member in members for value in member.inputs]
    operands += [value for member in members for graph in subgraphs(member) for value in graph.outputs]
    return list(dict.fromkeys(value for value in operands if value is not None and value.graph is node.graph))


def _is_small(value: ir.Value) -> bool:
    shape = value.shape if is_numeric(value) else None
    return shape is not None and shape.is_static() and math.prod(shape.numpy()) <= _SMALL_ELEMENTS


class Dataflow:
    """Separates the nodes that compute on data from those that follow from constants and shapes alone.

    The latter are repeated in each step that needs them. An engine then works out its own shapes, and no weights
    are copied between steps. So are the nodes that pick from a small input, which no engine should round on its way.
    """

    def __init__(self, model: ir.Model, never_repeated: Collection[ir.Node] = ()) -> None:
        self.model = model
        self.repeated: set[ir.Node] = set()
        # For each node, the inputs and the results of data nodes that it needs, directly or through repeated nodes.
        self.needs: dict[ir.Node, list[ir.Value]] = {}
        self._data = set(model.graph.inputs)
        small = set(filter(_is_small, model.graph.inputs))
        for node in model.graph:
            operands = [value for value in reads(node) if not value.is_initializer()]
            self.needs[node] = list(dict.fromkeys(source for value in operands for source in self._sources(value)))
            draws = any(map(is_random, with_inner(node)))
            is_output = any(value.is_graph_output() for value in node.outputs)
            from_shapes = node.op_type in SHAPE_OPS or self._data.isdisjoint(operands)
            only_picks = node.op_type in _PICKING_OPS and operands == [node.inputs[0]] and operands[0] in small
            if (from_shapes or only_picks) and not (draws or is_output or node in never_repeated):
                self.repeated.add(node)
                small.update(node.outputs if only_picks else ())
            if not (from_shapes and node in self.repeated):
                self._data.update(node.outputs)
        self.data_nodes = [node for node in model.graph if node not in self.repeated]

    def holds_data(self, value: ir.Value | None) -> bool:
        """Tells whether a value depends on more than constants and shapes."""
        return value in self._data

    def _sources(self, value: ir.Value) -> list[ir.Value]:
        producer = value.producer()
        return self.needs[producer] if producer is not None and producer in self.repeated else [value]

    def borders(self, nodes: Collection[ir.Node]) -> tuple[list[ir.Value], list[ir.Value]]:
        """Returns the values that these data nodes take from outside, and those that they give to the outside."""
        inside = set(nodes)
        inputs = (value for node in nodes for value in self.needs[node] if value.producer() not in inside)
        wanted = {value for node in self.data_nodes if node not in inside for value in self.needs[node]}
        outputs = [value for node in nodes for value in node.outputs if value in wanted or value.is_graph_output()]
        return list(dict.fromkeys(inputs)), outputs

    def with_repeated(self, nodes: Iterable[ir.Node]) -> list[ir.Node]:
        """Lists these data nodes and the repeated nodes that they need, in running order."""
        members = set(nodes)
        for node in reversed(self.model.graph):
            if node in members:
                members.update(self.repeated.intersection(value.producer() for value in reads(node)))
        return [node for node in self.model.graph if node in members]

    def piece(self, nodes: Sequence[ir.Node]) -> ir.Model:
        """Returns these data nodes as a model, whose inputs and outputs keep their names."""
        return as_model(self.model, self.with_repeated(nodes), *self.borders(nodes))


def as_model(
    model: ir.Model, nodes: Sequence[ir.Node], inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]
) -> ir.Model:
    """Returns a copy of some nodes of the main graph as a model. It shares its weights with the whole."""
    weights = dict.fromkeys(value for node in nodes for value in reads(node) if value.is_initializer())
    graph = ir.GraphView(inputs, outputs, nodes=nodes, initializers=list(weights), name="step").clone()
    domains = {"", *(node.domain for node in all_nodes(graph))}
    graph.opset_imports.update({domain: opset for domain, opset in model.opset_imports.items() if domain in domains})
    return ir.Model(graph, ir_version=model.ir_version)
