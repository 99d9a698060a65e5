"""Finds every tensor that a model holds. Checksums, size limits and saving all rely on this one walk.

onnx-ir has no sparse tensors and no map types, so `deserialize` also rewrites those before it reads a model.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import Message

from pipeline.graph.analysis.type_inference import holds_map

_SPARSE = "sparse_tensors"  # a key of a model's `meta`
# The parts of a model that can hold a sparse tensor or a declared type.
_CONTAINERS = {
    onnx.ModelProto: ("graph", "functions"),
    onnx.GraphProto: ("node", "input", "output", "value_info"),
    onnx.FunctionProto: ("node", "attribute_proto", "value_info"),
    onnx.NodeProto: ("attribute",),
    onnx.AttributeProto: ("g", "graphs"),
}


@dataclass(frozen=True)
class _SparseTensor:
    """Holds a sparse tensor's stored parts, and the dense tensor that takes its place in the model."""

    values: ir.TensorProtocol
    indices: ir.TensorProtocol
    dense: onnx.TensorProto


def all_tensors(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    """Yields the initializers and tensor attributes of the graph, its subgraphs and its local functions."""
    yield from _in_graph(model.graph)
    for function in model.functions.values():
        yield from _in_attributes(function.attributes.values())  # the defaults
        yield from _in_graph(function.graph)


def external_tensors(model: ir.Model) -> list[ir.ExternalTensor]:
    """Returns the tensors whose data is in another file, with the parts of sparse ones."""
    sparse_parts = (part for sparse in model.meta.get(_SPARSE, ()) for part in (sparse.values, sparse.indices))
    return [tensor for tensor in (*all_tensors(model), *sparse_parts) if isinstance(tensor, ir.ExternalTensor)]


def _in_graph(graph: ir.Graph) -> Iterator[ir.TensorProtocol]:
    yield from (value.const_value for value in graph.initializers.values() if value.const_value is not None)
    for node in graph:
        yield from _in_attributes(node.attributes.values())


def _in_attributes(attributes: Iterable[ir.Attr]) -> Iterator[ir.TensorProtocol]:
    for attribute in attributes:
        if attribute.value is None:  # it refers to an attribute of the function around it
            continue
        if attribute.type == ir.AttributeType.TENSOR:
            yield attribute.value
        elif attribute.type == ir.AttributeType.TENSORS:
            yield from attribute.value
        elif attribute.type == ir.AttributeType.GRAPH:
            yield from _in_graph(attribute.value)
        elif attribute.type == ir.AttributeType.GRAPHS:
            for graph in attribute.value:
                yield from _in_graph(graph)


def deserialize(proto: onnx.ModelProto, folder: Path) -> ir.Model:
    """Converts a model whose external files are in `folder`, without opening them. `proto` is edited.

    Sparse tensors become dense ones, which have no data until `fill_sparse`. Values that hold maps lose their type.
    """
    sparse: list[_SparseTensor] = []
    for message in _messages(proto):
        if isinstance(message, onnx.GraphProto):
            sparse += [_make_dense(tensor, message.initializer.add()) for tensor in message.sparse_initializer]
        elif isinstance(message, onnx.AttributeProto) and message.type == message.SPARSE_TENSOR:
            message.type = message.TENSOR
            if message.HasField("sparse_tensor"):
                sparse.append(_make_dense(message.sparse_tensor, message.t))
        elif isinstance(message, onnx.ValueInfoProto) and holds_map(message.type):
            message.ClearField("type")
        elif isinstance(message, onnx.NodeProto) and message.op_type == "Constant":
            for attribute in message.attribute:
                attribute.name = attribute.name.removeprefix("sparse_")
    model = ir.serde.deserialize_model(proto)
    model.meta[_SPARSE] = sparse
    for tensor in external_tensors(model):
        tensor.base_dir = folder
    return model


def fill_sparse(model: ir.Model) -> None:
    """Gives the dense forms of the model's sparse tensors their data. Bad indices raise IndexError or ValueError."""
    for sparse in model.meta.get(_SPARSE, ()):
        values, indices, shape = sparse.values.numpy(), sparse.indices.numpy(), tuple(sparse.dense.dims)
        data = np.zeros(math.prod(shape), values.dtype)
        data[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), shape)] = values
        sparse.dense.raw_data = ir.tensor(data).tobytes()


def _messages(message: Message) -> Iterator[Message]:
    yield message
    for name in _CONTAINERS.get(type(message), ()):
        field = getattr(message, name)
        if not isinstance(field, Message):
            for inner in field:
                yield from _messages(inner)
        elif message.HasField(name):
            yield from _messages(field)


def _make_dense(sparse: onnx.SparseTensorProto, dense: onnx.TensorProto) -> _SparseTensor:
    dense.name, dense.data_type = sparse.values.name, sparse.values.data_type
    dense.dims.extend(sparse.dims)
    values, indices = map(ir.serde.deserialize_tensor, (sparse.values, sparse.indices))
    return _SparseTensor(values, indices, dense)
