"""Provides small operations on onnx-ir graphs that every pass needs."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

DT = ir.DataType
FLOATS = (DT.FLOAT, DT.FLOAT16, DT.BFLOAT16, DT.DOUBLE)
PRODUCT_OPS = frozenset({"Conv", "ConvTranspose", "MatMul", "Gemm"})  # data first, weights second
MULTIPLY_ADD_OPS = PRODUCT_OPS | {"Einsum", "LSTM", "GRU", "RNN", "Attention"}
# These copy or pick elements, so they round nothing.
MOVEMENT_OPS = frozenset(
    """Concat DepthToSpace Expand Flatten Gather GatherElements GatherND Identity Pad Reshape Slice SpaceToDepth Split
    Squeeze Tile Transpose Unsqueeze Where""".split()  # noqa: SIM905
)
SHAPE_OPS = frozenset({"Shape", "Size"})
SMALL_BYTES = 1024
KEEP_FP32 = "keep_fp32"  # a key of a node's metadata; its value is the reason
NOISE_NAME = "noise_name"  # likewise; its value names the random node or the loop that this node came from
STANDS_FOR = "stands_for"  # another such key; its value lists the name and operator of each node that this replaces


def identities(node: ir.Node) -> list[tuple[str, str]]:
    """Returns the name and operator of a node, and of each node that it was written in place of."""
    return [(str(node.name), node.op_type), *map(tuple, json.loads(node.metadata_props.get(STANDS_FOR, "[]")))]


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    """Returns the graphs in a node's attributes."""
    return [attr.value for attr in node.attributes.values() if attr.type == ir.AttributeType.GRAPH]


def all_graphs(graph: ir.Graph) -> list[ir.Graph]:
    """Returns the graph and all its subgraphs."""
    return [graph, *graph.subgraphs()]


def all_nodes(graph: ir.Graph) -> Iterator[ir.Node]:
    """Yields nodes in running order, those of a subgraph before the node that owns it."""
    for node in graph:
        for inner in subgraphs(node):
            yield from all_nodes(inner)
        yield node


def with_inner(node: ir.Node) -> list[ir.Node]:
    """Lists a node and all the nodes in its subgraphs."""
    return [node, *(inner for graph in subgraphs(node) for inner in all_nodes(graph))]


def all_values(graph: ir.Graph) -> Iterator[ir.Value]:
    """Yields every input, initializer and node output of the graph and its subgraphs."""
    for inner in all_graphs(graph):
        yield from (value for value in inner.inputs if not value.is_initializer())
        yield from inner.initializers.values()
        for node in inner:
            yield from node.outputs


def is_float(value: ir.Value | None) -> bool:
    """Returns whether the value is a tensor of a float type."""
    return value is not None and isinstance(value.type, ir.TensorType) and value.dtype in FLOATS


def floats(values: Iterable[ir.Value | None]) -> list[ir.Value]:
    """Returns the float tensors among these values."""
    return [value for value in values if value is not None and is_float(value)]


def is_op(node: ir.Node | None, *ops: str) -> bool:
    """Returns whether the node is one of these standard operators."""
    return node is not None and not node.domain and node.op_type in ops


def made_by(value: ir.Value | None, *ops: str) -> ir.Node | None:
    """Returns the node that makes a value, if it is one of these standard operators."""
    node = value.producer() if value is not None else None
    return node if is_op(node, *ops) else None


def operand(node: ir.Node, index: int) -> ir.Value | None:
    """Returns a node's input at this index, or None if it is left out."""
    return node.inputs[index] if index < len(node.inputs) else None


def constant(value: ir.Value | None) -> np.ndarray | None:
    """Returns the data of a constant, or None for any other value."""
    return None if value is None or value.const_value is None else value.const_value.numpy()


def magnitudes(tensor: ir.TensorProtocol) -> Iterator[np.ndarray]:
    """Yields a constant's absolute values, a million at a time, so that large weights are never copied whole."""
    data, wide = tensor.numpy().reshape(-1), np.float64 if tensor.dtype == DT.DOUBLE else np.float32
    for start in range(0, data.size, 1 << 20):
        yield np.abs(data[start : start + (1 << 20)].astype(wide, copy=False))


def weights_of(value: ir.Value | None) -> np.ndarray | None:
    """Returns a constant, also from behind the Transposes and Identities that exporters leave on weights."""
    if (node := made_by(value, "Transpose", "Identity")) is None:
        return constant(value)
    inner = weights_of(node.inputs[0])
    return inner if inner is None or node.op_type == "Identity" else inner.transpose(attribute(node, "perm"))


def is_random(node: ir.Node) -> bool:
    """Returns whether the node draws random numbers."""
    if node.domain:
        return False
    if node.op_type == "Dropout":
        return (training := constant(operand(node, 2))) is not None and bool(training.any())
    return node.op_type.startswith("Random") or node.op_type in ("Bernoulli", "Multinomial")


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    """Returns the value of a node's attribute, with any sequence as a list."""
    attr = node.attributes.get(name)
    if attr is None:
        return default
    return list(attr.value) if isinstance(attr.value, tuple | list) else attr.value


def set_attribute(node: ir.Node, name: str, value: Any) -> None:
    """Sets a node's attribute from a plain value."""
    node.attributes[name] = ir.convenience.convert_attribute(name, value)


def only_consumer(value: ir.Value) -> ir.Node | None:
    """Returns the one node that reads a value, or None if it has other uses or is a graph output."""
    uses = list(value.uses())
    return uses[0].node if len(uses) == 1 and not value.is_graph_output() else None


def skeleton(model: ir.Model) -> onnx.ModelProto:
    """Returns the model with its large weights as inputs: enough for onnx's tools, and quick at any size."""
    copy = model.clone()
    graph = copy.graph
    listed = set(graph.inputs)
    for name, value in list(graph.initializers.items()):
        tensor = value.const_value
        assert tensor is not None
        if tensor.nbytes > SMALL_BYTES:
            del graph.initializers[name]
            value.const_value = None
            value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
            if value not in listed:
                graph.inputs.append(value)
    return ir.serde.serialize_model(ir.external_data.load_to_model(copy))


def prune(model: ir.Model) -> None:
    """Drops nodes and weights that no output needs.

    onnx-ir's pass also edits the nodes that stay, and keeps whatever a dropped subgraph had read.
    """
    for node in reversed(list(all_nodes(model.graph))):
        if not any(value.uses() or value.is_graph_output() for value in node.outputs):
            for inner in (nested for graph in subgraphs(node) for nested in all_nodes(graph)):
                inner.resize_inputs(0)
            assert node.graph is not None
            node.graph.remove(node, safe=True)
    for graph in all_graphs(model.graph):
        for name, value in list(graph.initializers.items()):
            if not value.uses() and not value.is_graph_output():
                del graph.initializers[name]


class Editor:
    """Adds nodes and constants to a model under names that nothing else has."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self._taken = {value.name for value in all_values(model.graph)} | {node.name for node in all_nodes(model.graph)}
        self._counts: dict[str, int] = {}

    def name(self, stem: str) -> str:
        """Reserves and returns an unused name that starts with `stem`."""
        name = stem
        while name in self._taken:
            self._counts[stem] = self._counts.get(stem, 0) + 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name

    def constant(self, data: np.ndarray | ir.TensorProtocol, name: str) -> ir.Value:
        """Adds an initializer."""
        tensor = ir.tensor(np.asarray(data, order="C")) if isinstance(data, np.ndarray | np.generic) else data
        value = ir.val(self.name(name), tensor.dtype, ir.Shape(tensor.shape.numpy()), const_value=tensor)
        self.model.graph.register_initializer(value)
        return value

    def integers(self, values: Sequence[int], name: str) -> ir.Value:
        """Adds an int64 initializer."""
        return self.constant(np.array(values, np.int64), name)

    def axes(self, op: str, axes: Sequence[int], name: str) -> tuple[list[ir.Value], dict[str, Any]]:
        """Returns the further inputs and the attributes that give an operator its axes in the model's opset."""
        if "axes" in onnx.defs.get_schema(op, self.model.opset_imports[""]).attributes:
            return [], {"axes": list(axes)}
        return [self.integers(axes, name)], {}

    def add(
        self,
        op: str,
        inputs: Sequence[ir.Value | None],
        place: ir.Node | ir.Value | ir.Graph,
        *,
        name: str = "",
        dtype: ir.DataType | None = None,
        **attributes: Any,
    ) -> ir.Value:
        """Adds a node before a node, right after a value is made, or at a graph's end.

        Returns its output.
        """
        first = inputs[0] if inputs else None
        name = self.name(name or f"{first.name if first else 'new'}/{op}")
        output = ir.val(self.name(f"{name}_out"), dtype or (first.dtype if first else None))
        node = ir.node(op, inputs, attributes, outputs=[output], name=name)
        if isinstance(place, ir.Graph):
            place.append(node)
        elif isinstance(place, ir.Node):
            place.prepend(node)
        elif producer := place.producer():
            producer.append(node)
        else:
            assert place.graph is not None
            graph = place.graph
            graph.insert_before(graph[0], node) if len(graph) else graph.append(node)
        return output

    def repeat(self, node: ir.Node, inputs: Sequence[ir.Value | None], place: ir.Node | ir.Value) -> ir.Value:
        """Adds a node with the same operator and attributes on other inputs."""
        attributes = {name: attr.value for name, attr in node.attributes.items()}
        return self.add(node.op_type, inputs, place, name=str(node.name), **attributes)

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        """Adds a Cast right after the value."""
        return self.add(
            "Cast", [value], value, name=f"{value.name}/to_{dtype.short_name()}", dtype=dtype, to=int(dtype)
        )

    def take_output(self, old: ir.Value, new: ir.Value) -> None:
        """Makes `new` the graph output that `old` was, under the same name and shape."""
        graph = old.graph
        assert graph is not None
        if not old.is_graph_input():
            name = old.name
            old.name = self.name(f"{name}_inner")
            new.name = name
        new.shape = old.shape
        for index, value in enumerate(graph.outputs):
            if value is old:
                graph.outputs[index] = new

    def replace(self, old: ir.Value, new: ir.Value, *, keep: ir.Node | None = None) -> None:
        """Lets every user of `old` but `keep` read `new`."""
        for user, index in list(old.uses()):
            if user is not keep:
                user.replace_input_with(index, new)
        if old.is_graph_output():
            if new.producer() is None or new.is_graph_output() or new.graph is not old.graph:
                assert old.graph is not None
                new = self.add("Identity", [new], old.graph)
            self.take_output(old, new)


def expose(model: ir.Model, names: Sequence[str]) -> ir.Model:
    """Returns a copy whose outputs are these main-graph tensors, without the nodes that they do not need."""
    copy = model.clone()
    values = ir.convenience.create_value_mapping(copy.graph, include_subgraphs=False)
    copy.graph.outputs.clear()
    copy.graph.outputs.extend(values[name] for name in names)
    prune(copy)
    return copy
