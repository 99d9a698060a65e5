"""Works out shapes and the values of small tensors from one set of input shapes, without running the model.

onnx's whole-graph inference loses track wherever a graph computes a shape, as transformers do in every layer.
To ask what holds for all the shapes of the profiles, use `ShapeAnalysis`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir

from pipeline.core.errors import InputError
from pipeline.core.signature.info import Shape
from pipeline.core.signature.shapes import Point
from pipeline.core.units import format_shape
from pipeline.graph.analysis.type_inference import output_types
from pipeline.graph.edit import SHAPE_OPS, attribute, subgraphs

SMALL_ELEMENTS = 256
_NOT_FOLDED = ("Random", "Bernoulli", "Multinomial", "Dropout", "QuantizeLinear", "DequantizeLinear")


@dataclass(frozen=True)
class StaticTensor:
    """Holds a tensor's type and shape, and its data if that is small and known."""

    dtype: ir.DataType
    shape: Shape
    value: np.ndarray | None = None

    @staticmethod
    def of_constant(tensor: ir.TensorProtocol) -> StaticTensor:
        data = tensor.numpy() if tensor.size <= SMALL_ELEMENTS else None
        return StaticTensor(tensor.dtype, tuple(tensor.shape.numpy()), data)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def size_bytes(self) -> int:
        return math.ceil(self.size * (1 if self.dtype == ir.DataType.STRING else self.dtype.itemsize))


StaticTensors = dict[ir.Value, StaticTensor]


class ReshapeError(InputError):
    """A Reshape would change the number of elements at these shapes."""

    def __init__(self, node: str, source: Shape, result: Shape) -> None:
        super().__init__(
            f"Reshape '{node}' would turn {format_shape(source)} into {format_shape(result)}.", "check the shapes."
        )
        self.node, self.source, self.result = node, source, result


def inputs_at(model: ir.Model, point: Point, shape_tensors: frozenset[str]) -> StaticTensors:
    """Returns the graph's inputs at these shapes. One that `point` leaves out has its declared shape, if static."""
    tensors = {}
    for value in model.graph.inputs:
        if not isinstance(value.type, ir.TensorType):
            continue
        if value.name in shape_tensors and value.name in point:
            data = np.array(point[value.name], value.type.dtype.numpy()).reshape([-1] * len(value.shape or ()))
            tensors[value] = StaticTensor(value.type.dtype, data.shape, data)
        elif value.name in point:
            tensors[value] = StaticTensor(value.type.dtype, tuple(point[value.name]))
        elif value.shape is not None and value.shape.is_static():
            tensors[value] = StaticTensor(value.type.dtype, value.shape.numpy())
    return tensors


def propagate(model: ir.Model, point: Point, shape_tensors: frozenset[str] = frozenset()) -> StaticTensors:
    """Returns what is certain about the main graph's values. Those that depend on data or on subgraphs are left out."""
    tensors = {
        value: StaticTensor.of_constant(value.const_value)
        for value in model.graph.initializers.values()
        if value.const_value is not None
    } | inputs_at(model, point, shape_tensors)
    for node in model.graph:
        if not subgraphs(node) and all(value is None or value in tensors for value in node.inputs):
            tensors.update(step(node, tensors, model.opset_imports))
    return tensors


def step(node: ir.Node, tensors: StaticTensors, opsets: dict[str, int]) -> StaticTensors:
    """Returns what follows for one node's outputs from `tensors`, which has all its inputs."""
    inputs = {str(value.name): tensors[value] for value in node.inputs if value is not None}
    if node.op_type in SHAPE_OPS:
        (source,) = inputs.values()
        sizes = source.shape[attribute(node, "start") : attribute(node, "end")]
        data = np.array(sizes if node.op_type == "Shape" else source.size, np.int64)
        return {node.outputs[0]: StaticTensor(ir.DataType.INT64, data.shape, data)}
    results = _infer(node, inputs, opsets)
    if node.op_type == "Reshape" and results:
        _check_volume(node, next(iter(inputs.values())), results[node.outputs[0]])
    data_of = {name: tensor.value for name, tensor in inputs.items() if tensor.value is not None}
    if len(data_of) == len(inputs) and all(tensor.size <= SMALL_ELEMENTS for tensor in results.values()):
        for value, data in zip(node.outputs, evaluate(node, data_of, opsets), strict=False):
            if value in results:
                results[value] = StaticTensor(results[value].dtype, data.shape, data)
    return results


def _infer(node: ir.Node, inputs: dict[str, StaticTensor], opsets: dict[str, int]) -> StaticTensors:
    types, data = {}, {}
    for name, tensor in inputs.items():
        types[name] = onnx.helper.make_tensor_type_proto(int(tensor.dtype), tensor.shape)
        if tensor.value is not None:
            data[name] = onnx.numpy_helper.from_array(tensor.value)
    inferred, results = output_types(node, types, data, opsets), {}
    for value in node.outputs:
        declared = inferred[str(value.name)].tensor_type if value.name in inferred else None
        if declared and declared.HasField("shape") and all(size.HasField("dim_value") for size in declared.shape.dim):
            shape = tuple(size.dim_value for size in declared.shape.dim)
            results[value] = StaticTensor(ir.DataType(declared.elem_type), shape)
    return results


def _check_volume(node: ir.Node, source: StaticTensor, result: StaticTensor) -> None:
    if source.size != result.size:
        raise ReshapeError(str(node.name), source.shape, result.shape)


def can_evaluate(node: ir.Node) -> bool:
    """Tells whether `evaluate` tries to compute this node."""
    return not (node.domain or node.op_type.startswith(_NOT_FOLDED) or subgraphs(node))


def evaluate(node: ir.Node, inputs: dict[str, np.ndarray], opsets: dict[str, int]) -> list[np.ndarray]:
    """Computes the node's outputs from constants; none if it is random, quantizes, or cannot be computed here."""
    if not can_evaluate(node):
        return []
    from onnx.reference import ReferenceEvaluator  # slow to import, and most graphs never need it

    outputs = [onnx.ValueInfoProto(name=value.name) for value in node.outputs]
    declared = [onnx.ValueInfoProto(name=name) for name in inputs]
    graph = onnx.helper.make_graph([ir.serde.serialize_node(node)], "fold", declared, outputs)
    try:
        with np.errstate(all="ignore"):
            return [np.asarray(result) for result in ReferenceEvaluator(graph, opsets=dict(opsets)).run(None, inputs)]
    except Exception:  # the evaluator raises whatever numpy does; the node then simply stays in the graph
        return []
