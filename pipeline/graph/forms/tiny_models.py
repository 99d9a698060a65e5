"""Cuts a site and its neighbours out of a model, at one set of shapes.

Alone, a layer would be timed with changes of layout that it does not have in its model, and without the nodes that it
fuses with. So the cut goes through the previous and the next convolution, product or pool.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Sequence

import onnx_ir as ir

from pipeline.graph.analysis.static_shapes import StaticTensors
from pipeline.graph.edit import MULTIPLY_ADD_OPS, SHAPE_OPS, is_float, prune, subgraphs

_MOST_NEIGHBOURS = 10  # on each side
# These run as kernels of their own, which fix the layout, so nothing beyond them bears on the site.
_ENDS = MULTIPLY_ADD_OPS | {"MaxPool", "AveragePool", "GridSample", "RoiAlign"}
_MOST_ENDS = 3  # on each side


class ModelCutter:
    """Makes tiny models from the main graph of one model, whose tensors are known at the timed shapes."""

    def __init__(self, model: ir.Model, tensors: StaticTensors) -> None:
        self._model, self._tensors = model, tensors
        self._order = {node: index for index, node in enumerate(model.graph)}
        self._data = {value for value in model.graph.inputs if value not in tensors or tensors[value].value is None}
        for node in model.graph:
            reads_data = node.op_type not in SHAPE_OPS and self._data.intersection(node.inputs)
            if reads_data or subgraphs(node) or not all(value in tensors for value in node.outputs):
                self._data.update(node.outputs)

    def can_cut(self, nodes: Iterable[ir.Node]) -> bool:
        """Tells whether these nodes work on data, and all their shapes are known."""
        values = [value for node in nodes for value in (*node.inputs, *node.outputs) if value is not None]
        return all(value in self._tensors for value in values) and bool(self._data.intersection(values))

    def neighbours(self, site: Sequence[ir.Node]) -> tuple[list[ir.Node], list[ir.Node]]:
        """Returns the nodes that a tiny model holds before the site, and after it, the nearest first."""
        before = self._spread(site, lambda node: (value.producer() for value in node.inputs if value in self._data))
        return before, self._spread([*site], ir.Node.successors, taken=before)

    def _spread(
        self,
        site: Sequence[ir.Node],
        next_to: Callable[[ir.Node], Iterable[ir.Node | None]],
        taken: Sequence[ir.Node] = (),
    ) -> list[ir.Node]:
        seen, pending, reached = {*site, *taken}, deque(site), list[ir.Node]()
        while pending:
            for node in next_to(pending.popleft()):
                if len(reached) == _MOST_NEIGHBOURS or sum(other.op_type in _ENDS for other in reached) == _MOST_ENDS:
                    return reached
                if node is not None and node not in seen and self._may_join(node):
                    seen.add(node)
                    reached.append(node)
                    if node.op_type not in _ENDS:
                        pending.append(node)
        return reached

    def _may_join(self, node: ir.Node) -> bool:
        """Tells whether a node can run on random data: indices and conditions could not be made up."""
        if node not in self._order or subgraphs(node) or not self.can_cut([node]):
            return False
        return all(is_float(value) for value in node.inputs if value in self._data) and all(map(is_float, node.outputs))

    def cut(self, site: Sequence[ir.Node]) -> ir.Model:
        """Returns a model of the site and its neighbours. Nodes and tensors keep their names."""
        before, after = self.neighbours(site)
        nodes = {*before, *site, *after}
        graph = ir.Graph([], [], nodes=[], opset_imports=dict(self._model.opset_imports), name="site")
        copies: dict[ir.Value, ir.Value] = {}
        for node in sorted(nodes, key=self._order.__getitem__):
            self._copy_node(node, graph, copies)
        for node in sorted({*site, *after}, key=self._order.__getitem__):
            for value in node.outputs:
                if value in self._data and (value.is_graph_output() or not copies[value].uses()):
                    # A site is read differently where its result is an output, so a copy is.
                    tensor, name = self._tensors[value], f"{value.name}/output"
                    output = ir.val(name, tensor.dtype, ir.Shape(tensor.shape))
                    graph.append(ir.node("Identity", [copies[value]], outputs=[output], name=name))
                    graph.outputs.append(output)
        model = ir.Model(graph, ir_version=self._model.ir_version)
        prune(model)
        return model

    def _copy_node(self, node: ir.Node, graph: ir.Graph, copies: dict[ir.Value, ir.Value]) -> None:
        inputs = [value and self._copy_value(value, graph, copies) for value in node.inputs]
        outputs = [ir.val(str(value.name), self._tensors[value].dtype) for value in node.outputs]
        copies.update(zip(node.outputs, outputs, strict=True))
        attributes, marks = list(node.attributes.values()), dict(node.metadata_props)
        graph.append(
            ir.Node(
                node.domain, node.op_type, inputs, attributes, outputs=outputs, name=node.name, metadata_props=marks
            )
        )

    def _copy_value(self, value: ir.Value, graph: ir.Graph, copies: dict[ir.Value, ir.Value]) -> ir.Value:
        if value in copies:
            return copies[value]
        tensor, name, producer = self._tensors[value], str(value.name), value.producer()
        if value in self._data:
            copies[value] = ir.val(name, tensor.dtype, ir.Shape(tensor.shape))
            graph.inputs.append(copies[value])
        elif producer is None or tensor.value is not None:
            data = value.const_value or ir.tensor(tensor.value.astype(tensor.dtype.numpy()))  # type: ignore[union-attr]
            copies[value] = ir.val(name, tensor.dtype, ir.Shape(tensor.shape), const_value=data)
            graph.register_initializer(copies[value])
        else:
            self._copy_node(producer, graph, copies)
        return copies[value]
